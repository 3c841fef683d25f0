"""`table`, on runs whose scores are made up, so that its statistics can be checked."""

import csv
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import medosjepa
from medosjepa.core.settings.finetuning import FinetuneConfig
from medosjepa.datasets.episode import Episode, Signals
from medosjepa.datasets.splits import Fold, draw_training_videos
from medosjepa.training.run_record import FORMAT_VERSION, RunRecord

KEY = "step_accuracy"
NAME = "=a_b & [50%] $\\x$ <i>|#--"


def made_up(folder, scores, backbone="one", train=2, prefix="v", old=False, **settings):
    """A run with these (seeds, videos) accuracies. An `old` one has format 1's keys alone."""
    test = [f"{prefix}{number}" for number in range(len(scores[0]))]
    folds = []
    for seed, row in enumerate(scores):
        fold = {"train": list("abcdefgh"[:train]), "val": [], "test": test, "finished": True}
        videos = {name: {KEY: float(value)} for name, value in zip(test, row, strict=True)}
        newer = {} if old else {"seed": seed, "videos": videos}
        folds.append(fold | newer | {"metrics": {KEY: np.mean(row)}})
    saved = {"metrics": {KEY: np.mean(scores)}, "folds": folds, "warnings": []}
    saved["baselines"] = {"majority": {KEY: 20}, "clock": {KEY: 35}}
    record = RunRecord(
        command="finetune",
        settings=FinetuneConfig(**settings).model_dump(mode="json"),
        inputs=[f"model:{backbone.encode().hex()}", *(f"test:{name}" for name in test)],
    )
    Path(folder).mkdir()
    Path(folder, "medosjepa-run.json").write_text(record.model_dump_json())
    Path(folder, "scores.json").write_text(
        json.dumps(saved | ({} if old else {"backbone": backbone}))
    )
    return folder


def interval(first, second):
    runs = [made_up("a", first), made_up("b", second, "two")]
    difference = medosjepa.table(runs, out="t.csv").rows[1].differences[KEY]
    assert difference.value == pytest.approx(np.mean(second) - np.mean(first))
    return pytest.approx((difference.low, difference.high)), difference.over


@pytest.mark.parametrize(("shape", "over"), [((1, 5), "5 videos"), ((5, 1), "5 seeds")])
def test_over_videos_or_over_seeds_the_interval_is_the_paired_t_tests(shape, over):
    first, second = np.random.default_rng(0).uniform(40, 90, (2, *shape))
    expected = stats.ttest_rel(second.ravel(), first.ravel()).confidence_interval()
    assert interval(first, second) == (tuple(expected), over)


def test_seeds_that_do_not_pair_up_get_welchs_interval():
    first, second = [[50], [54], [61]], [[60], [75], [66], [71]]
    expected = stats.ttest_ind(np.ravel(second), np.ravel(first), equal_var=False)
    assert interval(first, second) == (tuple(expected.confidence_interval()), "4 seeds and 3 seeds")


def test_the_noise_of_videos_and_that_of_seeds_add_up():
    by_video = np.array([1.0, 4, 2, 9])
    by_seed = np.array([0.0, 6, 3])
    # Two independent means add their errors, which is what Welch's test of a difference assumes.
    expected = stats.ttest_ind(by_video, -by_seed, equal_var=False).confidence_interval()
    first = np.random.default_rng(0).uniform(40, 80, (3, 4))
    second = first + by_video + by_seed[:, None]
    assert interval(first, second) == (tuple(expected), "4 videos and 3 seeds")


def test_parts_of_one_case_count_as_one_patient_in_a_tables_interval():
    whole = [made_up("a", [[50, 60, 70]]), made_up("b", [[51, 66, 79]], "two")]
    parts = [made_up("c", [[50, 60, 70] * 2]), made_up("d", [[51, 66, 79] * 2], "two")]
    saved = json.loads(Path("d/scores.json").read_text())
    saved["patients"] = {f"v{number}": number % 3 for number in range(6)}
    Path("d/scores.json").write_text(json.dumps(saved))
    one, other = (medosjepa.table(runs).rows[1].differences[KEY] for runs in (whole, parts))
    assert (other.low, other.high) == pytest.approx((one.low, one.high))


def test_the_spread_is_over_what_is_asked_for():
    run = made_up("a", [[10, 30], [20, 80]])
    for spread, expected in ((None, [20, 50]), ("videos", [15, 55])):
        (row,) = medosjepa.table(run, out="t.csv", spread=spread).rows
        assert row.spread[KEY] == pytest.approx(np.std(expected, ddof=1))


def test_backbones_are_compared_at_each_number_of_videos_and_names_stay_text(command):
    runs = [
        made_up(f"{number}-{train}", [[score, score + 10], [score + 2, score + 12]], name, train)
        for number, (name, start) in enumerate((("_one", 40), (NAME, 45)))
        for train, score in ((1, start), (8, 2 * start - 10))
    ]
    shown = command("table", *runs)
    assert not shown.stderr and "46.0 ± 1.4" in shown.stdout and "[50%]" in shown.stdout
    out = Path("runs/table")
    rows = list(csv.DictReader((out / "table.csv").read_text("utf-8-sig").splitlines()))
    assert [row["backbone"] for row in rows] == ["_one", f"'{NAME}"] * 2
    assert [row["against"] for row in rows] == ["", "0-1", "", "0-8"]
    assert [row[f"{KEY}_difference"] for row in rows] == ["", "5.0", "", "10.0"]
    markdown = (out / "table.md").read_text("utf-8")
    assert r"| =a_b \& \[50%\] \$\\x\$ \<i\>\|#-- | 8 | \_one | +10.0 [10.0, 10.0] |" in markdown
    assert "| best trivial answer | 8 | 35.0 |" in markdown and "2 videos and 2 seeds." in markdown
    latex = (out / "table.tex").read_text("utf-8")
    name = r"=a\_b \& {[}50\%] \$\textbackslash{}x\$ \textless{}i\textgreater{}\textbar{}\#-{}-"
    assert rf"{name} & 1 & $51.0 \pm 1.4$ \\" in latex and r"$+5.0\ [5.0, 5.0]$" in latex
    assert (out / "label-efficiency.png").read_bytes().startswith(b"\x89PNG")
    command.json("table", runs[0], made_up("single", [[1, 2, 3]], train=1), "--out", out)
    assert "| one (other test videos) | 1 | 3 videos | 2.0 ± 1.0 |" in (out / "table.md").read_text(
        "utf-8"
    )
    assert not list(out.glob("label-efficiency.*"))  # they showed other runs


def test_other_splits_are_warned_of_and_other_settings_are_named(command):
    runs = [made_up("a", [[1, 2]]), made_up("b", [[3, 4]], prefix="w", freeze=False)]
    result = command.json("table", *runs)
    assert "The splits differ: b and a were tested on other videos" in result["warnings"][0]
    assert [row["name"] for row in result["rows"]] == ["one, freeze=True", "one, freeze=False"]
    assert not result["rows"][1]["differences"]
    saved = Path(made_up("c", [[3, 4]], "two"), "scores.json")
    saved.write_text(saved.read_text().replace('["a", "b"]', '["a", "c"]'))
    assert "other training or validation videos" in command.json("table", "a", "c")["warnings"][0]


def test_an_older_run_takes_its_backbones_name_and_gets_no_made_up_interval(command):
    runs = [made_up("a", [[1, 2]]), made_up("b", [[3, 6]], old=True)]
    result = command.json("table", *runs, made_up("c", [[5, 6]], "two", old=True))
    assert [row["name"] for row in result["rows"]] == ["one in a", "one in b", "unnamed 74776f"]
    assert result["rows"][1]["differences"][KEY] == {
        "value": 3,
        "low": None,
        "high": None,
        "over": "",
    }
    assert "b has no scores for each video" in result["warnings"][0]


def test_an_older_runs_step_ece_and_format_are_marked(command):
    runs = [made_up("a", [[1, 2]]), made_up("b", [[3, 6]])]
    for path, old, new in (
        (Path("b/scores.json"), KEY, "step_ece"),
        (Path("b/medosjepa-run.json"), f'"format_version":{FORMAT_VERSION}', '"format_version":2'),
    ):
        path.write_text(path.read_text().replace(old, new))
    result = command.json("table", *runs, "--scores", f"{KEY},step_ece")
    assert [row["name"] for row in result["rows"]] == [
        f"one, format={FORMAT_VERSION}",
        "one, format=2",
    ]
    assert [row["caveats"] for row in result["rows"]] == [[], ["step_ece not pooled"]]


def test_an_edited_table_is_kept_and_mistakes_are_named(command, run):
    made_up("a", [[1, 2]])
    for _ in range(2):
        command.json("table", "a", "--out", "paper.tex")
    Path("paper.tex").write_text("mine")
    assert "paper.tex was edited" in command.refusal("table", "a", "--out", "paper.tex")
    assert Path("paper.tex").read_text() == "mine"
    assert "pretrain run" in command.refusal("table", run)
    assert "Use any of step_accuracy" in command.refusal("table", "a", "--scores", "acc")
    assert "Name a folder, or a .csv" in command.refusal("table", "a", "--out", "t.xlsx")
    for damaged in ("[]", '{"folds": []}', "{"):
        Path("a/scores.json").write_text(damaged)
        assert "is damaged" in command.refusal("table", "a")


def test_draws_of_training_videos_are_nested_and_leave_out_unlabelled_ones():
    episodes = [Episode(name, None, Signals(), step=name != "h") for name in "abcdefgh"]
    fold = Fold("split", list("cdefgh"), ["b"], ["a"])
    firsts = set()
    for seed in range(30):
        drawn = [
            draw_training_videos(
                SimpleNamespace(episodes=episodes, kind="episodes"), fold, count, seed
            )
            for count in (1, 3, 5)
        ]
        assert set(drawn[0].train) < set(drawn[1].train) < set(drawn[2].train) == set("cdefg")
        assert (drawn[0].val, drawn[0].test) == (["b"], ["a"])
        firsts.update(drawn[0].train)
    assert firsts == set("cdefg")
