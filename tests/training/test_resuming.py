"""What a resumed run keeps, and what the clock of `--max-minutes` counts."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import medosjepa
from medosjepa.pretraining.adaptation import Adaptation
from medosjepa.training import clock

from ..samples import AtStep, Killed, kill, log_rows

pytestmark = pytest.mark.usefixtures("shared_features")

SMALL_HEADS = {"heads.fast_width": 8, "heads.slow_width": 8, "heads.world_width": 8}


def scored_steps(run, key):
    return [row["step"] for row in log_rows(run) if key in row]


def stored(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_a_resumed_pretraining_keeps_its_intervals_until_others_are_given(prepared, micro_preset):
    options = {"preset": micro_preset, "out": "run", "device": "cpu"}
    medosjepa.pretrain(prepared, steps=1, settings={"evaluate_every": 2}, **options)
    run = medosjepa.pretrain(prepared, steps=3, **options).out
    assert scored_steps(run, "epe") == [0, 1, 2, 3]
    medosjepa.pretrain(prepared, steps=5, settings={"evaluate_every": 9}, **options)
    assert scored_steps(run, "epe") == [0, 1, 2, 3, 5]


def test_a_resumed_fine_tune_keeps_the_schedule_that_it_derived(episodes, run, monkeypatch):
    monkeypatch.setattr("medosjepa.core.settings.finetuning._MAX_STEPS", 4000)
    monkeypatch.setattr("medosjepa.core.settings.finetuning._MIN_STEPS", 4000)
    monkeypatch.setattr("medosjepa.finetuning.task.fit_on_inner_folds", lambda *_: False)  # slow
    options = {"model": run, "test": "op4", "out": "run", "device": "cpu"}
    options["settings"] = SMALL_HEADS | {"checkpoint_every": 1}
    schedules = []
    for step in (1, 2):
        with pytest.raises(Killed):
            medosjepa.finetune(episodes, observer=AtStep(step, kill), **options)
        schedules.append([stored(Path("run"))[key] for key in ("steps", "evaluate_every")])
    assert schedules == [[4000, 200]] * 2


def test_a_resumed_cross_validation_gives_later_folds_the_length_it_began_with(episodes, run):
    options = {"model": run, "split": "loo", "device": "cpu"}
    options["settings"] = SMALL_HEADS | {"checkpoint_every": 1}
    with pytest.raises(Killed):
        medosjepa.finetune(episodes, steps=2, observer=AtStep(1, kill), **options)
    assert [fold.steps for fold in medosjepa.finetune(episodes, **options).folds] == [2] * 5


def test_compiling_a_new_phase_does_not_move_the_schedule(prepared, micro_preset, monkeypatch):
    """A step takes a second, and the first of each phase takes ten minutes more."""
    now = SimpleNamespace(seconds=0, phase=None)
    begin_step = Adaptation.begin_step

    def slow_when_new(adaptation, progress):
        phase = (progress >= 0.25, progress >= 0.5)
        now.seconds += 1 if phase == now.phase else 601
        now.phase = phase
        begin_step(adaptation, progress)

    monkeypatch.setattr(Adaptation, "begin_step", slow_when_new)
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: now.seconds))
    settings = {"adapt.frozen_share": 0.25, "log_every": 1}
    result = medosjepa.pretrain(
        prepared, preset=micro_preset, max_minutes=0.2, settings=settings, device="cpu"
    )
    assert [row["seconds"] for row in log_rows(result.out)] == [0, 2, 3, 5, 6, 8, 9, 10, 11, 12]


def test_the_wait_for_a_slower_ranks_compiler_is_not_training_time(monkeypatch):
    now = SimpleNamespace(seconds=0)

    def wait_for_the_other_rank():
        now.seconds = max(now.seconds, 600)

    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: now.seconds))
    training_clock = clock.TrainingClock(SimpleNamespace(barrier=wait_for_the_other_rank), 30)
    with training_clock.step("first phase"):
        now.seconds += 1
    wait_for_the_other_rank()  # as the trainer does after every step
    assert training_clock.elapsed() == 600
    assert training_clock.training_seconds() == 30 + 2
