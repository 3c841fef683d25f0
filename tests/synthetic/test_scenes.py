import numpy as np
import pytest
import torch

import medosjepa
from medosjepa.compute.ops import in_bounds_mask, magnitude, warp
from medosjepa.compute.rng import BatchRNG
from medosjepa.mcjepa.flow.own_motion import own_motion
from medosjepa.synthetic.layered_pairs import scene_pairs, stacked_layers
from medosjepa.synthetic.long_gaps import LongGaps
from medosjepa.synthetic.textures import random_texture
from medosjepa.video.tensors import to_tensor
from medosjepa.weights.store import read_card

COUNT = 24
SIZE = 64


@pytest.fixture
def draw(device):
    textures = to_tensor(
        [random_texture(np.random.default_rng(n), 96) for n in range(COUNT)], device
    )

    def call(maker, jump_share=0):
        orders = (textures.roll(shift, 0) for shift in range(COUNT))
        return maker(BatchRNG(device, 0), lambda: next(orders), COUNT, SIZE, 0.3, jump_share)

    return call


def mismatch(pairs, flow, mask):
    errors = (pairs.first - warp(pairs.second, flow)).abs().mean(1, keepdim=True)
    return errors[mask > 0].mean()


def test_the_flow_is_exact_where_visible_and_only_there(draw):
    pairs = draw(stacked_layers)
    error = mismatch(pairs, pairs.flow, pairs.visible)
    for offset in ([0.5, 0], [-0.5, 0], [0, 0.5], [0, -0.5]):
        wrong = pairs.flow + pairs.flow.new_tensor(offset).view(2, 1, 1)
        assert error < 0.7 * mismatch(pairs, wrong, pairs.visible)
    assert mismatch(pairs, pairs.flow, in_bounds_mask(pairs.flow) - pairs.visible) > 8 * error


def test_motion_runs_from_next_to_none_to_a_jump(draw):
    sizes = magnitude(draw(stacked_layers).flow).mean((1, 2, 3))
    assert sizes.min() < 0.2 and sizes.max() > 10


def test_over_a_long_gap_instruments_jump_and_their_flow_stays_exact(draw, monkeypatch):
    monkeypatch.setattr(LongGaps, "changed", lambda self, colours, max_change: colours)
    short, long = (draw(stacked_layers, share) for share in (0, 1))
    jumps = [own_motion(pairs.flow, pairs.mask) > SIZE / 5 for pairs in (short, long)]
    assert jumps[1].sum() > 4 * jumps[0].sum()
    moved = jumps[1] * long.visible
    # The shine slides across a shaft that turns, so even the true flow leaves a difference.
    for offset in ([1, 0], [-1, 0], [0, 1], [0, -1]):
        wrong = long.flow + long.flow.new_tensor(offset).view(2, 1, 1)
        assert mismatch(long, long.flow, moved) < 0.95 * mismatch(long, wrong, moved)


def test_degradations_change_the_images_and_not_the_flow(draw):
    clean = draw(stacked_layers)
    degraded = draw(scene_pairs)
    assert torch.equal(clean.flow, degraded.flow)
    assert degraded.first.min() >= 0 and degraded.first.max() <= 1
    error = mismatch(degraded, degraded.flow, degraded.visible)
    assert mismatch(clean, clean.flow, clean.visible) < error
    assert error < 0.8 * mismatch(degraded, 0 * degraded.flow, degraded.visible)


def test_generated_scenes_train_with_no_file(command, micro_preset, videos, device):
    options = ["--preset", micro_preset, "--set", "data.generated=true", "--device", device]
    result = command.json("pretrain", *options, "--steps", 2)
    assert result["videos"] == 0 and result["metrics"]["epe"] > 0
    assert read_card(result["out"]).video_hashes == []
    assert "would not use the videos" in command.refusal("pretrain", videos, *options)
    with pytest.raises(medosjepa.UserError, match="No video was given"):
        medosjepa.pretrain()
