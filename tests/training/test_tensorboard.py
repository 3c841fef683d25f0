import pytest

import medosjepa
from medosjepa.training import tensorboard

from ..samples import AtStep, Killed, kill, log_rows

events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")


def read(run):
    return events.EventAccumulator(str(run / "tensorboard"), {"images": 0}).Reload()


def test_a_run_that_began_without_it_and_was_killed_has_each_row_once(
    prepared, micro_preset, tmp_path, monkeypatch
):
    def pretrain(steps, **options):
        settings = {"log_every": 1, "checkpoint_every": 3}
        options |= {"preset": micro_preset, "settings": settings, "steps": steps, "device": "cpu"}
        return medosjepa.pretrain(prepared, out=tmp_path / "run", **options).out

    assert not (pretrain(1) / "tensorboard").exists()
    monkeypatch.setattr(tensorboard, "INSTALLED", True)
    with pytest.raises(Killed):
        pretrain(3, observer=AtStep(2, kill))  # step 2 is logged, and not saved
    run = pretrain(3)
    logged = read(run)
    losses = logged.Scalars("loss")
    assert [each.step for each in losses] == [1, 2, 3]
    assert [each.value for each in losses] == pytest.approx([r["loss"] for r in log_rows(run)[1:]])
    assert [each.step for each in logged.Images("previews/flow")] == [0, 1, 3]


@pytest.mark.usefixtures("shared_features")
def test_a_fine_tune_adds_its_test_scores_and_steps_over_time(episodes, run, monkeypatch):
    monkeypatch.setattr(tensorboard, "INSTALLED", True)
    result = medosjepa.finetune(episodes, model=run, steps=2, test="op4", device="cpu")
    logged = read(result.out)
    (score,) = logged.Scalars("test/phase_f1")
    assert (score.step, score.value) == (2, pytest.approx(result.metrics["phase_f1"]))
    assert logged.Scalars("loss") and logged.Tags()["images"] == ["test/steps_1"]
