"""Learning the course of operations, scoring it on held-out ones, and choosing the model by it."""

import math
from functools import partial
from pathlib import Path

import pytest
import torch

import medosjepa
from medosjepa.evaluation.embedding_metrics import order_accuracy
from medosjepa.pretraining.data.shuffle_buffer import Moments
from medosjepa.pretraining.objectives.course import course_terms
from medosjepa.pretraining.ordering import FrameOrder
from medosjepa.weights.store import read_card

from ..samples import AtStep, Killed, Notes, kill, log_rows, same_weights, save_operation

pytestmark = pytest.mark.filterwarnings("ignore:.*apart")
COURSE = {"loss.order": 1, "loss.progress": 1, "loss.flow": 0, "model.flow_width": 0}


@pytest.fixture
def pretrain(operations, micro_preset):
    return partial(medosjepa.pretrain, operations, preset=micro_preset, device="cpu")


def terms_of(lateness, timelines, seconds, progress, stage=0):
    outputs = torch.zeros(len(lateness), 11)
    outputs[:, 0] = torch.tensor(lateness)
    outputs[:, 1 + stage] = 3
    moments = Moments(*map(torch.tensor, (timelines, seconds, progress)))
    return course_terms(lambda tokens: tokens, outputs, moments)


def test_order_is_asked_only_of_frames_of_one_timeline_a_minute_apart():
    unknown = [-1.0, -1.0]
    assert terms_of([0, 2], [0, 0], [0, 60], unknown)["order"] == pytest.approx(
        math.log1p(math.e**-2)
    )
    assert terms_of([2, 0], [0, 0], [0, 60], unknown)["order"] == pytest.approx(
        math.log1p(math.e**2)
    )
    assert terms_of([2, 0], [0, 0], [0, 59], unknown) == {"order": 0, "progress": 0}
    assert terms_of([2, 0], [0, 1], [0, 600], unknown)["order"] == 0


def test_progress_wants_the_right_tenth_and_forgives_a_neighbour_more_than_a_far_one():
    errors = [terms_of([0, 0], [0, 1], [0, 0], [0.35, -1], n)["progress"] for n in (3, 4, 8)]
    assert errors[0] < errors[1] < errors[2]


def test_the_order_score_counts_pairs_a_minute_apart_and_a_tie_as_half():
    seconds = torch.tensor([0.0, 10, 100])
    scores = [[1, 0, 2], [2, 1, 0], [0, 2, 1], [0, 0, 0]]
    assert [order_accuracy(torch.tensor(s).float(), seconds, 60) for s in scores] == [
        100,
        0,
        50,
        50,
    ]


def test_a_run_learns_the_order_of_an_operation_that_it_never_saw(pretrain, device):
    notes = Notes()
    settings = COURSE | {"learning_rate": 2e-3, "data.content_frames_per_pair": 8}
    result = pretrain(steps=60, settings=settings, observer=notes, device=str(device))
    assert "Training on 3 patients, with 3 whole operations. Held out: " in notes.text
    assert result.metrics["frame_order"] > 90 and "frame_order" in result.baselines["untrained"]
    first, last = (log_rows(result.out)[index] for index in (1, -1))
    assert last["order"] < 0.6 * first["order"] and last["progress"] < 0.9 * first["progress"]
    report = result.report.read_text()
    assert "held-out operations" in report and "embedding_spread" not in report


def test_the_order_is_scored_on_the_held_out_operation_alone(micro_preset):
    for seed in (0, 1):
        save_operation(Path(f"in/{seed}.mp4"), seed)
    save_operation(Path("in/backwards.mp4"), 2, shares=(1, 0), frames=40)  # the shortest
    result = medosjepa.pretrain(
        medosjepa.prepare("in").out, preset=micro_preset, steps=0, device="cpu"
    )
    assert result.metrics["frame_order"] < 10


def test_the_closing_table_shows_the_order_and_no_score_that_falls_in_a_good_run(
    command, operations, micro_preset
):
    shown = command("pretrain", operations, "--preset", micro_preset, "--steps", 1).stdout
    assert "frame_order" in shown and "epe" in shown
    assert "embedding_spread" not in shown and "effective_rank" not in shown


def test_the_model_is_the_latest_that_is_not_clearly_worse_even_across_a_restart(
    pretrain, monkeypatch
):
    def run(out, orders, **options):
        scripted = iter(orders)
        monkeypatch.setattr(FrameOrder, "__call__", lambda *_: next(scripted))
        settings = COURSE | {"evaluate_every": 1, "checkpoint_every": 1}
        return pretrain(out=out, steps=4, settings=settings, **options)

    # Step 0 is never kept, step 2 is within the noise of step 1, and the last two are not.
    with pytest.raises(Killed):
        run("cut", [99, 80, 77], observer=AtStep(2, kill))
    with pytest.raises(Killed):
        run("run", [99, 80, 77, 50], observer=AtStep(3, kill))
    result = run("run", [64])
    assert (result.steps, result.kept_step, result.metrics["frame_order"]) == (4, 2, 77)
    assert same_weights(result.model, "cut/model.safetensors") and read_card("run").steps == 2
    assert "The model is that of step 2" in result.report.read_text()
    assert run("run", []) == result
    assert run("cut", [50, 66]).kept_step == 4


def test_the_scoring_at_a_pause_does_not_choose_the_model(pretrain, monkeypatch):
    orders = iter([50, 90, 70])
    monkeypatch.setattr(FrameOrder, "__call__", lambda *_: next(orders))
    assert pretrain(out="run", steps=2, max_minutes=1e-6, settings=COURSE).steps == 1
    assert pretrain(out="run", steps=2, max_minutes=10, settings=COURSE).kept_step == 2


def test_a_score_on_a_video_whose_timeline_was_learned_is_not_called_online(
    episodes, run, micro_preset
):
    options = {"preset": micro_preset, "steps": 1, "device": "cpu"}
    adapted = medosjepa.pretrain(episodes / "op2.mp4", init=run, out="adapted", **options).out
    student = medosjepa.pretrain(episodes / "op0.mp4", teacher=adapted, **options).out
    assert read_card(student).knows_timelines and not read_card(run).knows_timelines
    with pytest.warns(match="op2, so the scores may be too good.*no score on them is an online"):
        medosjepa.finetune(episodes, model=adapted, test="op2", out="tuned", steps=1, device="cpu")
    for name in ("scores.json", "scores.csv", "report.html"):
        assert "no score on them is an online one" in Path("tuned", name).read_text("utf-8")
