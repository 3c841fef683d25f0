"""What users stored with each format version opens whole, and gives the answers that it gave."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import medosjepa
from medosjepa.core.settings.loading import flatten

from .samples import log_rows, same_weights
from .stored import FINETUNING, PRETRAINING, answers, first_frames


@pytest.fixture(params=[1, 2], autouse=True)
def _unpacked(request, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(f"format-{request.param}.zip"), tmp_path)


def optimiser_steps(run, step):
    """The most updates that any parameter has had, which restarts at 0 if its state is lost."""
    state = torch.load(f"{run}/checkpoints/step-{step:09d}.pt")["optimiser"]["state"]
    return max(int(each["step"]) for each in state.values())


def test_stored_weights_and_copies_give_what_they_gave():
    stored = load_file("answers.safetensors")
    frames = stored.pop("frames")
    assert (first_frames().float() - frames).abs().mean() < 2  # decoders round colours differently
    torch.testing.assert_close(
        answers(frames[..., 48:80, 64:96] / 255), stored, atol=1e-3, rtol=1e-3
    )


def test_a_stored_copy_is_found_again_from_its_source():
    assert medosjepa.prepare("episodes/case0.mp4", out="prepared").videos[0].cached


def test_a_stored_pretraining_resumes_with_its_own_config():
    before = log_rows(Path("pretrained"))
    result = medosjepa.pretrain(
        "prepared", out="pretrained", preset="pretrained/config.yaml", steps=8
    )
    assert result.steps == 8 and not result.warnings
    assert log_rows(result.out)[:-1] == before
    assert optimiser_steps("pretrained", 8) == 8


def test_a_stored_pretraining_keeps_its_recipe_under_todays_defaults():
    stored = json.loads(Path("pretrained/medosjepa-run.json").read_text())
    shutil.copytree("pretrained", "by-config")
    pretrain = partial(medosjepa.pretrain, "prepared", device="cpu")  # where the run began
    pretrain(out="by-config", preset="by-config/config.yaml", steps=8)
    # These are the first command's own settings, which leave most to the preset.
    result = pretrain(out="pretrained", settings=PRETRAINING, steps=8)
    assert same_weights(result.model, "by-config/model.safetensors")
    assert ("salience" in log_rows(result.out)[-1]) == (stored["format_version"] > 1)
    now = flatten(json.loads(Path("pretrained/medosjepa-run.json").read_text())["settings"])
    assert now.items() >= (flatten(stored["settings"]) | {"steps": 8, "cuda_graph": True}).items()
    assert pretrain(out="pretrained", settings=PRETRAINING).steps == 8


def test_a_stored_fine_tune_resumes_with_its_own_config():
    before = log_rows(Path("tuned"))
    medosjepa.finetune(
        "episodes",
        model="pretrained",
        out="tuned",
        test="case2",
        preset="tuned/config.yaml",
        steps=8,
    )
    after = log_rows(Path("tuned"))
    assert after[:-1] == before and after[-1]["step"] == 8
    assert optimiser_steps("tuned", 8) == 8


@pytest.mark.parametrize("_unpacked", [1], indirect=True)
def test_a_fine_tune_of_format_1_keeps_its_design_under_todays_defaults(monkeypatch):
    monkeypatch.setattr("medosjepa.workflows.finetune.default_preset", lambda _: "base")  # a GPU's
    medosjepa.finetune(
        "episodes", model="pretrained", out="tuned", test="case2", settings=FINETUNING, steps=8
    )
    heads = medosjepa.load("tuned").config.heads
    assert (heads.design, heads.dropout, heads.direct_share, heads.step_memory) == (
        1,
        0.3,
        0.8,
        0.6,
    )
    assert optimiser_steps("tuned", 8) == 8


def test_a_stored_fine_tune_predicts_the_video_as_it_did():
    options = {"model": "tuned", "episode": "episodes/case2.csv", "device": "cpu"}
    is_design_1 = medosjepa.load("tuned").is_design_1
    out = medosjepa.predict(
        "episodes/case2.mp4", starts_at=None if is_design_1 else 0, **options
    ).out
    now, stored = (
        np.genfromtxt(path, delimiter=",", names=True, encoding="utf-8-sig")
        for path in (out, "tuned/predictions/case2.csv")
    )
    assert now.dtype.names == tuple(name for name in stored.dtype.names if "true_" not in name)
    if not is_design_1:  # its release let the last step end before the operation did
        is_last = np.array(["(END)" in line for line in out.read_text("utf-8").splitlines()[1:]])
        stored["step_change_minutes"][is_last] = stored["remaining_minutes"][is_last]
    for name in now.dtype.names:
        # The peak of an almost untrained heatmap is a tie. Names are read as NaN.
        if not name.startswith("heatmap"):
            np.testing.assert_allclose(now[name], stored[name], atol=5e-3, err_msg=name)
    if is_design_1:
        for flag in ({"offline": True}, {"starts_at": 60}):
            with pytest.raises(medosjepa.UserError, match="earlier release"):
                medosjepa.predict("episodes/case2.mp4", **flag, **options)


def test_a_stored_fine_tune_goes_into_a_table():
    saved = json.loads(Path("tuned/scores.json").read_text())
    (row,) = medosjepa.table("tuned", out="table.md").rows
    assert row.metrics["step_accuracy"] == saved["metrics"]["step_accuracy"]
    assert row.best_baseline("step_accuracy") == saved["baselines"]["clock"]["step_accuracy"]
    assert f"| {row.metrics['step_accuracy']:.1f} |" in Path("table.md").read_text("utf-8")


def test_a_run_from_a_newer_release_asks_to_upgrade():
    marker = Path("pretrained/medosjepa-run.json")
    marker.write_text(json.dumps({"format_version": 999}))
    with pytest.raises(medosjepa.UserError, match=r"format version 999.*Upgrade medosjepa"):
        medosjepa.pretrain("prepared", out="pretrained")
