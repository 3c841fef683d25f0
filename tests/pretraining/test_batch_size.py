"""Fitting the batch to a GPU's memory, and running out of it."""

from types import SimpleNamespace

import pytest
import torch
import yaml

import medosjepa
from medosjepa.compute.devices import release_memory
from medosjepa.core.settings.loading import build_config
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.pretraining.batch_size import fit_to_gpu
from medosjepa.pretraining.trial import Trial
from medosjepa.weights.store import read_card

from ..pretend_gpu import pretend_gpu, why_no_pretend_gpu
from ..samples import MICRO, AtStep

GPU = torch.device("cuda:0")
needs_pretend_gpu = pytest.mark.skipif(bool(why_no_pretend_gpu()), reason=str(why_no_pretend_gpu()))


def fit(monkeypatch, free_gb, user_keys=(), resuming=False):
    """A batch of 32 on a card where a pair takes 1 GB, or half of that with recompute."""

    def peak_bytes(config, world_size):
        needed = config.batch_size * (0.5e9 if config.recompute else 1e9)
        return needed if needed <= 1e9 * free_gb else None

    trial = SimpleNamespace(available_bytes=1e9 * free_gb, peak_bytes=peak_bytes)
    monkeypatch.setattr("medosjepa.pretraining.batch_size.Trial", lambda *_: trial)
    monkeypatch.setattr("medosjepa.pretraining.batch_size.release_memory", lambda: None)
    notes = []
    config = fit_to_gpu(PretrainConfig(batch_size=32), GPU, user_keys, resuming, notes.append)
    assert len(notes) == (config != PretrainConfig(batch_size=32))
    return config.batch_size, config.recompute


@pytest.mark.parametrize(
    ("free_gb", "options", "expected"),
    [
        (40, {}, (32, False)),
        (33, {}, (32, True)),  # it would fit, but with nothing to spare
        (12, {}, (16, True)),
        (3, {}, (5, True)),
        (12, {"user_keys": {"recompute"}}, (8, False)),
        (33, {"user_keys": {"batch_size"}}, (32, False)),
        (17, {"resuming": True}, (32, True)),
    ],
)
def test_recompute_comes_first_and_then_a_smaller_batch(monkeypatch, free_gb, options, expected):
    assert fit(monkeypatch, free_gb, **options) == expected


@pytest.mark.parametrize(
    ("free_gb", "options", "remedy"),
    [
        (20, {"user_keys": {"batch_size"}}, "--batch-size 16 should fit. With --set recompute"),
        (1.5, {"user_keys": {"batch_size"}}, "With --set recompute=true, --batch-size 2 fits"),
        (12, {"resuming": True}, "A run keeps its batch size"),
        (0.5, {}, "smaller --preset"),
    ],
)
def test_a_batch_that_may_not_change_is_refused_with_a_remedy(
    monkeypatch, free_gb, options, remedy
):
    with pytest.raises(medosjepa.UserError, match=f"A batch of 32 does not fit.*{remedy}"):
        fit(monkeypatch, free_gb, **options)


# Most of this run's memory is for the ViT's backward pass, which starts when the ViT thaws.
THAWING = {key: value for key, value in MICRO.items() if key != "batch_size"} | {
    "model.depth": 4,
    "model.mlp_ratio": 16,
    "adapt.frozen_share": 0.5,
    "data.content_frames_per_pair": 8,
    "data.reads_per_pair": 2,
    "refiner.finest_stride": 8,
    "cuda_graph": False,  # the pretend GPU's graph keeps every tensor, so it would not fit
}


@needs_pretend_gpu
def test_a_run_whose_vit_thaws_is_fitted_for_its_largest_step(prepared, tmp_path, monkeypatch):
    monkeypatch.setattr("medosjepa.pretraining.trial._STEPS_TO_PEAK", 1)
    thawed = build_config(PretrainConfig, THAWING, {"adapt.frozen_share": 0})
    with pretend_gpu():
        peak = Trial(thawed, GPU).peak_bytes(thawed)
    with pretend_gpu(memory=0.8 * peak):
        options = {"out": "run", "preset": "tiny", "settings": THAWING, "device": "cuda"}
        assert medosjepa.pretrain(prepared, steps=2, **options).finished
    stored = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (stored["batch_size"], stored["recompute"]) == (8, True)


@needs_pretend_gpu
def test_a_users_batch_is_refused_before_any_video_is_read(command, micro_preset, tmp_path):
    (tmp_path / "unreadable.mp4").write_text("not a video")
    with pretend_gpu(memory=1e5):
        refusal = command.refusal("pretrain", "unreadable.mp4", "--preset", micro_preset)
        # A mistyped path does not wait for the trial.
        assert "does not exist" in command.refusal("pretrain", "missing", "--preset", micro_preset)
    assert "A batch of 4 does not fit" in refusal
    assert not list(tmp_path.glob("runs/[!.]*"))


def test_out_of_memory_names_a_smaller_batch_and_loses_nothing(prepared, micro_preset, device):
    def run_out():
        raise torch.OutOfMemoryError

    options = {"out": "run", "preset": micro_preset, "steps": 4, "device": str(device)}
    with pytest.raises(
        medosjepa.TrainingError, match=r"memory at batch size 8\. --batch-size [46] "
    ):
        medosjepa.pretrain(prepared, batch_size=8, observer=AtStep(1, run_out), **options)
    assert read_card("run").steps == 0
    assert medosjepa.pretrain(prepared, batch_size=4, **options).finished


@pytest.mark.real_gpu("train `tiny` at this size in reasonable time")
def test_the_batch_that_is_named_does_fit(prepared, device):
    """The run gets 2 GB, whatever else is on the card."""
    if device.type != "cuda":
        pytest.skip("only a GPU's memory can be limited")
    release_memory()
    free, total = torch.cuda.mem_get_info(device)
    if free < 5e9:
        pytest.skip("other jobs leave too little of the card's memory for a steady limit")
    options = {"out": "run", "preset": "tiny", "steps": 2, "workers": 0, "device": str(device)}
    limit = torch.cuda.memory_reserved(device) + 2e9
    torch.cuda.set_per_process_memory_fraction(limit / total, device)
    try:
        with pytest.raises(medosjepa.TrainingError, match="should fit") as refusal:
            medosjepa.pretrain(prepared, batch_size=64, **options)
        named = int(str(refusal.value).split("--batch-size ")[1].split()[0])
        assert medosjepa.pretrain(prepared, batch_size=named, **options).finished
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
