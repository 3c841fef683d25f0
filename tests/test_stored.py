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
from medosjepa.core.settings.loading import REMOVED_SETTINGS, flatten
from medosjepa.formats.runs import record_to_resume
from medosjepa.training.run_folder import RunFolder

from .samples import log_rows
from .stored import FINETUNING, PRETRAINING, answers, first_frames

pretrain = partial(medosjepa.pretrain, "prepared", device="cpu")  # where the runs began
finetune = partial(medosjepa.finetune, "episodes", model="pretrained", test="case2", device="cpu")
only_format_1 = pytest.mark.parametrize("version", [1], indirect=True)
only_format_2 = pytest.mark.parametrize("version", [2], indirect=True)
since_format_2 = pytest.mark.parametrize("version", [2, 3], indirect=True)
since_format_3 = pytest.mark.parametrize("version", [3], indirect=True)
before_format_3 = pytest.mark.parametrize("version", [1, 2], indirect=True)


@pytest.fixture(params=[1, 2, 3], autouse=True)
def version(request, tmp_path):
    """Unpacks what was stored in a format, and gives that format's number."""
    shutil.unpack_archive(Path(__file__).with_name(f"format-{request.param}.zip"), tmp_path)
    return request.param


def record_of(run):
    return json.loads(Path(run, "medosjepa-run.json").read_text())


def rewrite_record(run, change):
    record = record_of(run)
    change(record)
    Path(run, "medosjepa-run.json").write_text(json.dumps(record))


def files_of(run):
    return {path: path.read_bytes() for path in Path(run).rglob("[!.]*") if path.is_file()}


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


@only_format_2
def test_a_finished_pretraining_is_reported_by_its_command_or_its_config_but_not_extended():
    before = files_of("pretrained")
    scores = record_of("pretrained")["standing"]["scores"]
    for flags in ({"settings": PRETRAINING}, {"preset": "pretrained/config.yaml"}):
        assert pretrain(out="pretrained", **flags).metrics["epe"] == scores["epe"]
        with pytest.raises(medosjepa.UserError, match=r"earlier release.*--init pretrained"):
            pretrain(out="pretrained", steps=8, **flags)
    with pytest.raises(medosjepa.UserError, match=r"earlier release.*--init pretrained"):
        pretrain(out="pretrained", settings=PRETRAINING | {"loss.content": 0.7})
    assert files_of("pretrained") == before


def test_a_stored_config_is_a_preset_that_keeps_its_recipe(version):
    stored = flatten(record_of("pretrained")["settings"])
    result = pretrain(out="again", preset="pretrained/config.yaml", steps=1)
    assert ("salience" in log_rows(result.out)[-1]) == (version > 1)
    kept = {key: value for key, value in stored.items() if key not in REMOVED_SETTINGS}
    assert flatten(record_of("again")["settings"]).items() >= (kept | {"steps": 1}).items()

    finetune(out="tuned-again", preset="tuned/config.yaml", steps=1)
    dropout = record_of("tuned")["settings"]["heads"]["dropout"]
    assert medosjepa.load("tuned-again").config.heads.dropout == dropout


@only_format_1
@pytest.mark.parametrize("length", [{}, {"steps": 8}])
def test_a_run_of_format_1_is_left_as_it_is(length):
    before = files_of("pretrained") | files_of("tuned")
    with pytest.raises(medosjepa.UserError, match=r"earlier release.*--init pretrained"):
        pretrain(out="pretrained", settings=PRETRAINING, **length)
    with pytest.raises(medosjepa.UserError, match=r"earlier release.*new --out"):
        finetune(out="tuned", settings=FINETUNING, **length)
    assert files_of("pretrained") | files_of("tuned") == before


@before_format_3
def test_a_half_finished_older_run_can_start_a_new_one():
    def with_anchor_and_steps_left(record):
        record["settings"]["adapt"]["anchor"] = 10
        record["settings"]["steps"] = 12

    rewrite_record("pretrained", with_anchor_and_steps_left)
    with pytest.raises(medosjepa.UserError, match="--init unfinished:pretrained if"):
        pretrain(out="pretrained", settings=PRETRAINING)
    settings = {key: value for key, value in PRETRAINING.items() if key != "model"}
    assert pretrain(out="new", init="unfinished:pretrained", settings=settings, steps=1).finished


@only_format_2
def test_a_finished_fine_tune_of_format_2_is_scored_again_but_not_extended(monkeypatch):
    monkeypatch.setattr("medosjepa.workflows.finetune.default_preset", lambda _: "base")  # a GPU's
    names = ("model.safetensors", "config.yaml", "medosjepa-run.json", "metrics.jsonl")
    before = [Path("tuned", name).read_bytes() for name in names]
    saved = json.loads(Path("tuned/scores.json").read_text())["metrics"]
    result = finetune(out="tuned", settings=FINETUNING)
    assert result.metrics["step_accuracy"] == pytest.approx(saved["step_accuracy"])
    with pytest.raises(medosjepa.UserError, match=r"earlier release.*new --out"):
        finetune(out="tuned", settings=FINETUNING, steps=8)
    assert [Path("tuned", name).read_bytes() for name in names] == before


@only_format_2
def test_an_older_cross_validation_gets_no_fold_of_todays_design():
    rewrite_record("tuned", lambda record: record.update(command="cross-validation"))
    run = RunFolder(Path("tuned"), "cross-validation", record_to_resume)
    with pytest.raises(medosjepa.UserError, match="earlier release"):
        run.subfolder("folds/not-begun", "finetune")


def test_a_stored_fine_tune_predicts_the_video_as_it_did(version):
    options = {"model": "tuned", "episode": "episodes/case2.csv", "device": "cpu"}
    is_design_1 = version == 1
    out = medosjepa.predict(
        "episodes/case2.mp4", starts_at=None if is_design_1 else 0, **options
    ).out
    now, stored = (
        np.genfromtxt(path, delimiter=",", names=True, encoding="utf-8-sig")
        for path in (out, "tuned/predictions/case2.csv")
    )
    assert now.dtype.names == tuple(name for name in stored.dtype.names if "true_" not in name)
    if version == 2:  # its release let the last step end before the operation did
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


@since_format_3
def test_stored_embeddings_are_searched_and_reused():
    options = {"model": "pretrained", "device": "cpu"}
    assert medosjepa.search("episodes/case2.mp4@2.5", "embeddings.npz", top=2, **options).matches
    encoded = medosjepa.encode("episodes", out="embeddings.npz", fps=1, **options)
    assert (encoded.reused, encoded.encoded) == (3, 0)


@since_format_3
def test_a_stored_fine_tune_resumes_with_its_own_config():
    before = log_rows(Path("tuned"))
    finetune(out="tuned", preset="tuned/config.yaml", steps=8)
    assert log_rows(Path("tuned"))[:-1] == before and optimiser_steps("tuned", 8) == 8


def test_a_run_from_a_newer_release_asks_to_upgrade():
    marker = Path("pretrained/medosjepa-run.json")
    marker.write_text(json.dumps({"format_version": 999}))
    with pytest.raises(medosjepa.UserError, match=r"format version 999.*Upgrade medosjepa"):
        medosjepa.pretrain("prepared", out="pretrained")
