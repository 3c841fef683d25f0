"""The model of a run that was cut short is used only by those who ask for it."""

from pathlib import Path

import pytest

import medosjepa

from ..samples import AtStep, Killed, kill, save_image, texture


def test_a_killed_pretraining_run_is_refused_until_it_is_asked_for_or_resumed(
    command, prepared, micro_preset, episodes
):
    options = {"out": "killed", "preset": micro_preset, "steps": 3, "device": "cpu"}
    options["settings"] = {"checkpoint_every": 2}
    with pytest.raises(Killed):
        medosjepa.pretrain(prepared, **options, observer=AtStep(2, kill))
    image = save_image(Path("a.png"), texture(32, 32))
    for arguments in (
        ("encode", image, "--model", "killed"),
        ("encode", image, "--model", "killed/model.safetensors"),
        ("flow", image, image, "--model", "killed"),
        ("probe", episodes, "--model", "killed"),
        ("finetune", episodes, "--model", "killed"),
        ("pretrain", prepared, "--init", "killed"),
        ("export", "killed"),
    ):
        message = " ".join(command.refusal(*arguments).split())
        assert "at step 2" in message and "unfinished:killed" in message
    with pytest.raises(medosjepa.UserError, match="resumes"):
        medosjepa.load("killed")
    assert "only to resume" in command.refusal("export", next(Path("killed/checkpoints").iterdir()))
    assert command.json("encode", image, "--model", "unfinished:killed")["rows"] == 1
    medosjepa.pretrain(prepared, **options)
    assert isinstance(medosjepa.load("killed"), medosjepa.MCJEPA)


@pytest.mark.usefixtures("shared_features")
@pytest.mark.parametrize("val", [(), "op3"])
def test_a_killed_fine_tune_is_refused_until_it_is_resumed(val, episodes, run):
    options = {"model": run, "out": "tuned", "steps": 3, "test": "op4", "val": val}
    with pytest.raises(Killed):
        medosjepa.finetune(episodes, **options, observer=AtStep(1, kill))
    with pytest.raises(medosjepa.UserError, match="unfinished:tuned"):
        medosjepa.predict(episodes / "op4.mp4", model="tuned")
    medosjepa.finetune(episodes, **options)
    assert isinstance(medosjepa.load("tuned"), medosjepa.MedOS)
