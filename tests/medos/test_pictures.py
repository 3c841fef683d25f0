"""The pictures that a program hands to a model."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import medosjepa

from ..samples import as_tensor, panning
from ..stored import FINETUNING


@pytest.fixture(autouse=True)
def _unpacked(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "format-2.zip", tmp_path)


def test_pictures_on_another_scale_are_refused_at_every_entry_point():
    model = medosjepa.load("tuned")
    good = as_tensor(panning(1, 32, 32)[0], "cpu")
    backbone = model.backbone
    calls = [
        backbone.encode,
        backbone.salience,
        lambda bad: backbone.flow(good, bad),
        lambda bad: backbone.estimate_flow(bad, good),
        model,
        model.belief_state,
        lambda bad: model.plan(good, bad),
        model.stream(),
    ]
    channels_last = good.permute(0, 2, 3, 1)
    for bad in (255 * good, (255 * good).byte(), (good - 0.5) / 0.2, good / 0, channels_last):
        for call in calls:
            with pytest.raises(medosjepa.UserError):
                call(bad)
    assert backbone.encode(1.1 * good / good.max()).isfinite().all()  # as a bicubic resize leaves


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_stream_gives_predicts_answers_on_a_videos_frames():
    options = {"test": "case2", "settings": FINETUNING, "steps": 6, "device": "cpu"}
    tuned = medosjepa.finetune("episodes", model="pretrained", **options).model
    model = medosjepa.load(tuned)
    out = medosjepa.predict("episodes/case2.mp4", model=tuned, starts_at=0, device="cpu").out
    rows = np.genfromtxt(out, delimiter=",", names=True, deletechars="", encoding="utf-8-sig")[:6]
    predicted = np.stack([rows[f"step:{name}"] for name in model.config.vocabulary.steps], 1)
    video = medosjepa.open_video("episodes/case2.mp4")
    for convert in (np.asarray, lambda pixels: as_tensor(pixels, torch.device("cpu"))[0]):
        stream = model.stream(starts_at=0)
        steps = [stream(convert(video[int(n)]), n / video.fps).step for n in rows["frame"]]
        np.testing.assert_allclose(steps, predicted, atol=2e-5)
