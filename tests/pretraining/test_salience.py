import numpy as np
import pytest
import torch

import medosjepa
from medosjepa.compute.ops import resize, sample_at
from medosjepa.compute.rng import BatchRNG
from medosjepa.core.settings.loading import build_config
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.mcjepa.salience import SalienceHead
from medosjepa.pretraining.data.shuffle_buffer import FramePairs, Moments
from medosjepa.pretraining.data.views import Scenes, own_motion_side, salient_crops, whole_frames
from medosjepa.pretraining.objectives.salience import salience_target

from ..samples import MICRO, as_tensor, save_image, save_video, texture

CONFIG = build_config(PretrainConfig, MICRO, {"data.jitter": 0})


def scene(seed, pan, top, left, side=64):
    """Red tissue under a panning camera, and a grey square a quarter as wide."""
    tissue = texture(side, 2 * side, seed)[:, pan : pan + side] * (1, 0.5, 0.45)
    square = side // 4
    tissue[top : top + square, left : left + square] = texture(square, square, seed)[..., :1]
    return tissue.astype(np.uint8)


def frames_of(first, second):
    """The content batch of these (N, 3, S, S) frames, and those after them."""
    images = resize(first, [CONFIG.model.image_size] * 2)
    small = [resize(each, [own_motion_side(CONFIG)] * 2) for each in (first, second)]
    pairs = FramePairs(*small, torch.ones_like(small[0][:, :1]))
    scenes = Scenes(images, pairs, Moments(*images.new_zeros(3, len(images))))
    return whole_frames(BatchRNG(first.device, 0), scenes, CONFIG)


def test_the_target_is_where_the_frame_shows_what_moves_by_itself(device):
    pair = [as_tensor(each, device) for each in (scene(0, 0, 16, 0), scene(0, 3, 20, 2))]
    frames = frames_of(*(torch.cat([each, each.flip(3)]) for each in pair))
    target = salience_target(MCJEPA(CONFIG.model).to(device), frames.pairs, frames.masks, 4)
    greenness = torch.nn.functional.avg_pool2d(frames.images[:, 1] / frames.images[:, 0], 8)
    peaks = target.values.flatten(1).argmax(1).tolist()
    assert peaks == greenness.flatten(1).argmax(1).tolist()
    assert set(peaks) == {4, 7}
    assert target.weights.min() > 0.9


def test_a_frame_in_which_nothing_moves_counts_for_little(device):
    frames = frames_of(*[as_tensor(scene(0, 0, 16, 0), device)] * 2)
    target = salience_target(MCJEPA(CONFIG.model).to(device), frames.pairs, frames.masks, 4)
    assert target.weights.item() < 0.1


def test_crops_go_where_the_attention_is(device):
    image = torch.zeros(40, 3, 32, 32, device=device)
    image[..., 8:16, 24:] = 1
    frames = frames_of(image, image)
    attention = torch.nn.functional.avg_pool2d(frames.images[:, 0], 8)
    salient, random = (
        sample_at(frames.images, salient_crops(frames, each, 32).positions())
        for each in (attention, None)
    )
    assert salient.mean((1, 2, 3)).min() > 0.24 and random.mean() < 0.15


def test_a_step_that_is_not_finite_leaves_the_heads_statistics(device):
    head = SalienceHead(4).to(device)
    head(torch.full((2, 3, 3, 4), 5.0, device=device))
    mean = head.mean.clone()
    head(torch.full((2, 3, 3, 4), torch.nan, device=device))
    assert mean.min() > 0 and torch.equal(head.mean, mean) and head.variance.isfinite().all()


def test_pretraining_finds_in_a_new_still_what_moved_in_the_videos(
    tmp_path, micro_preset, command, device
):
    for seed in range(3):
        turns = np.arange(60) / 6 + seed
        places = (24 + 24 * np.stack([np.sin(turns), np.cos(1.3 * turns)], 1)).astype(int)
        frames = [scene(seed, number, *place) for number, place in enumerate(places)]
        save_video(tmp_path / f"videos/{seed}.mp4", frames)
    options = {"preset": micro_preset, "steps": 30, "device": str(device)}
    medosjepa.pretrain("videos", out="run", settings={"head_learning_rate": 0.02}, **options)
    patches = [(0, 3), (2, 1), (1, 2), (3, 0)]
    for number, (row, column) in enumerate(patches):
        save_image(tmp_path / f"stills/{'abcd'[number]}.png", scene(9, 0, 16 * row, 16 * column))
    flags = ("--model", "run", "--features", "salience", "--out", "maps.npz")
    assert command.json("encode", "stills", *flags)["grid"] == [4, 4]
    maps = np.load("maps.npz")["embedding"]
    assert [np.unravel_index(each.argmax(), (4, 4)) for each in maps] == patches
    assert "<h2>Salience</h2>" in (tmp_path / "run/report.html").read_text()


@pytest.mark.filterwarnings("ignore")
def test_salience_is_refused_without_a_trained_head(prepared, videos, micro_preset, tmp_path):
    untrained = medosjepa.pretrain(prepared, out="run", preset=micro_preset, steps=0)
    assert "<h2>Salience</h2>" not in untrained.report.read_text()
    for model in ("starter", "run"):
        with pytest.raises(medosjepa.UserError, match="no trained salience head"):
            medosjepa.encode(videos, model=model, features="salience")
