"""The model of a run that was cut short is used only by those who ask for it."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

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


@pytest.mark.parametrize(
    ("settings", "is_whole"),
    [
        ({"steps": 6}, True),
        ({"steps": 9}, False),
        ({"steps": None, "max_minutes": 1e-6}, True),
        ({"steps": None, "max_minutes": 600}, False),
        ({"steps": 9, "max_minutes": 1, "checkpoint_every": 4}, True),  # it paused
        ({"steps": 9, "max_minutes": 1, "checkpoint_every": 3}, False),
    ],
)
def test_a_card_that_does_not_say_is_judged_by_its_runs_record(settings, is_whole, run):
    old = shutil.copytree(run, Path("old"))
    with safe_open(run / "model.safetensors", "pt") as file:
        card = json.loads(file.metadata()["medosjepa"])
    card.pop("unfinished", None)
    header = {"medosjepa": json.dumps(card)}
    save_file(load_file(run / "model.safetensors"), old / "model.safetensors", header)
    record = json.loads((old / "medosjepa-run.json").read_text())
    record["settings"] |= settings
    (old / "medosjepa-run.json").write_text(json.dumps(record))
    if is_whole:
        assert isinstance(medosjepa.load(old), medosjepa.MCJEPA)
    else:
        with pytest.raises(medosjepa.UserError, match="at step 6"):
            medosjepa.load(old)
