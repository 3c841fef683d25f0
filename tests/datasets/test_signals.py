from pathlib import Path

import numpy as np
import pytest

import medosjepa
from medosjepa.core.settings.finetuning import FinetuneConfig
from medosjepa.core.settings.reading import ReadingConfig
from medosjepa.datasets.inputs import signals_at
from medosjepa.datasets.labels import labels_at, make_vocabulary
from medosjepa.datasets.readers.detect import read_dataset
from medosjepa.evaluation.anticipation_metrics import (
    risk_counts,
    risk_scores,
    wait_counts,
    wait_scores,
)
from medosjepa.evaluation.scoring import average

TIERS = """start,end,kind,label
0,200,phase,first
200,400,phase,second
10,100,step,Cut
150,300,step,sew
"""


def read(files, signals, times, **flags):
    """The dataset, its vocabulary, and each episode's labels and signals at these times."""
    Path("data").mkdir(exist_ok=True)
    for name, text in files.items():
        Path("data", name).write_text(text)
    data = read_dataset(Path("data"), lambda _: None, ReadingConfig(signals=signals, **flags))
    clock = np.array(times, float)
    labels = [labels_at(each, data, clock, clock > 0) for each in data.episodes]
    vocabulary = make_vocabulary(data, data.episodes, labels, FinetuneConfig())
    return (
        data,
        vocabulary,
        labels,
        [signals_at(e.signals, vocabulary, clock)[-1] for e in data.episodes],
    )


def test_a_tier_is_a_signal_and_unmarked_events_are_unknown():
    files = {
        "a.csv": TIERS + "90,95,event,bleed\n120,120,event,bleed\n",
        "b.csv": TIERS,
        "c.csv": TIERS + "0,400,event,none\n",
    }
    data, vocabulary, labels, signals = read(files, "step", [0, 29, 30, 100, 119, 120, 250])
    assert [each.source.seconds for each in data.episodes] == [400] * 3
    assert vocabulary.steps == ("first", "second") and vocabulary.signals == {
        "step": ("cut", "sew", "none")
    }
    assert signals[0].T.tolist() == [
        [0, 1, 1, 0, 0, 0, 0],
        [0, 0, 0, 0, 0, 0, 1],
        [1, 0, 0, 1, 1, 1, 0],
    ]
    assert labels[0].risk.tolist() == [0, 0, 1, 1, 1, 0, 0]
    assert np.isnan(labels[1].risk).all() and not labels[2].risk.any()


def test_one_table_holds_several_operations_and_a_signal_is_no_target():
    rows = [
        f"{case};{t};p{t // 2};{'x' * (t % 2)};{t // 3};{t},5" for case in "AB" for t in range(6)
    ]
    text = "\n".join(["Case;Time;Phase;Hook;Bag;Flow (l/min)", *rows])
    data, vocabulary, labels, signals = read({"all.csv": text}, "hook, FLOW", range(6))
    assert [each.name for each in data.episodes] == ["A", "B"]
    assert vocabulary.switches == ("hook",) and "Hook" not in vocabulary.actions
    assert signals[1].T.tolist() == [[0, 1] * 3, [0.5, 1.5, 2.5, 3.5, 4.5, 5.5]]
    assert labels[0].step.tolist() == ["p0", "p0", "p1", "p1", "p2", "p2"]


def test_a_log_joins_its_labels_and_a_listed_instrument_leaves_the_actions():
    files = {
        "case1_phases.csv": "time,step,action\n0,a,hook | bag\n5,b,bag\n",
        "Case_01_log.csv": "time,pressure\n0,12\n3,15\n",
    }
    data, vocabulary, labels, (signals,) = read(files, "pressure,hook", [0, 4, 5])
    assert data.action_classes == ["bag"] and labels[0].action.tolist() == [[1]] * 3
    assert dict(zip(vocabulary.signals, signals.T.tolist(), strict=True)) == {
        "pressure": [12, 15, 15],
        "hook": [1, 1, 0],
    }


@pytest.mark.parametrize("flag", [None, "a", "Signal_A"])
def test_our_own_heading_needs_no_flag_and_without_video_a_time_wins_over_a_frame(flag):
    text = "frame,time,step,signal_a\n0,0,x,7\n50,2,y,9\n"
    _, vocabulary, labels, signals = read({"case.csv": text}, flag, [1, 2])
    assert list(vocabulary.signals) == ["a"] and signals[0].tolist() == [[7], [9]]
    assert labels[0].step.tolist() == ["x", "y"]


@pytest.mark.parametrize("word", ["No event", "no complications", "n/a", "-", "uneventful"])
def test_a_word_for_no_event_is_none(word):
    text = f"time,step,a,complication\n0,x,1,{word}\n100,x,0,nodal bleed\n200,y,1,{word}\n"
    assert read({"case.csv": text}, "a", [0, 50, 150])[2][0].risk.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("time,step,a\n0,x,1\n", {"signals": "b"}, "--signals names b"),
        ("time,step,a\n0,x,1\n", {"signals": "a", "columns": "action=A"}, "would give away"),
        ("time,step,a\n0,x,1\n", {"signals": None}, "with --signals"),
        ("frame,step,a\n0,x,1\n", {"signals": "a"}, "--label-fps"),
        ("time,step,a\n1700000000,x,1\n", {"signals": "a"}, "the limit is 48"),
        ("time,step,a\n9:00:00,x,1\n9:03:00,y,0\n", {"signals": "a"}, "the time of day"),
        ("time,step,Hook\n0,x,1\n", {"signals": "Hok"}, "What was read: time, step"),
        ("time,risk,iae,a\n0,0.5,cut,1\n", {"signals": "a"}, "both a risk and adverse events"),
    ],
)
def test_what_is_ambiguous_is_refused(text, flags, cause):
    with pytest.raises(medosjepa.UserError, match=cause):
        read({"case.csv": text}, times=[0], **flags)


def test_anticipation_scores_pool_the_videos_and_leave_out_what_is_never_waited_for():
    truth = np.array([[0, 9], [9, 4], [9, 0.2], [9, 0]])
    predicted = np.array([[0, 4.0], [1, 5], [1, 1.2], [1, 3]])
    parts = [wait_counts(predicted[rows], truth[rows], "ab") for rows in (slice(2), slice(2, 4))]
    scores = average([wait_scores("x", each) for each in parts])
    expected = {"x_inmae_5": 1, "x_wmae_5": 1, "x_emae_5": 1, "x_inmae_2": 1, "x_wmae_2": 0.5}
    assert {key: scores[key] for key in expected} == pytest.approx(expected)
    assert "x_emae_2" not in scores


def test_false_alarms_are_minutes_at_the_threshold_that_catches_half_of_the_events():
    truth = np.zeros(60)
    truth[[10, 20]] = 1
    risks = np.full(60, 0.01)
    risks[[10, 20, 30, 31, 40]] = 0.8, 0.1, 0.9, 0.85, 0.5
    scores = risk_scores(risk_counts(risks, truth, 60.0 * np.arange(60)))
    assert scores["risk_false_alarms"] == 2
    assert scores["risk_auroc"] == pytest.approx(1 - 5 / 116)
    assert scores["risk_ap"] == pytest.approx((1 / 3 + 2 / 5) / 2)
