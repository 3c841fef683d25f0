from types import SimpleNamespace

import pytest
import torch

from medosjepa.compute.rng import BatchRNG
from medosjepa.finetuning.data.augmentation import Augmentation
from medosjepa.finetuning.data.stretches import draw_stretches
from medosjepa.finetuning.loss import box_cover
from medosjepa.mcjepa.frame_features import (
    KEPT_PATCHES,
    FrameFeatures,
    _kept_patches,
    split_patches,
)
from medosjepa.medos.memory import LeakyMemory

CPU = torch.device("cpu")


def features_of(values):
    return FrameFeatures(values, values, values)


def one_video(count):
    rows = torch.arange(count)
    return SimpleNamespace(first_rows=0 * rows, video_lengths=0 * rows + count, times=rows / 2)


def test_the_memory_keeps_the_first_sample_in_constant_space(device):
    values = torch.zeros(3000, 50, device=device)
    values[0] = 3000
    times = torch.arange(3000.0, device=device)
    memory = LeakyMemory(1, device)
    sizes = set()
    for rows in torch.arange(3000, device=device).split(500):
        recall = memory.add(features_of(values[rows]), times[rows])
        sizes.add(sum(each.numel() for each in memory.state.values()))
    assert len(sizes) == 1
    assert recall.mean_appearance[-1].tolist() == pytest.approx([1, 1], rel=1e-3)
    assert recall.ages[-1, -1].item() == pytest.approx(1499.5, rel=1e-3)
    assert recall.visual[-1, :3].abs().max() < 1e-6


def test_trainings_estimate_of_the_memory_is_the_exact_one_on_average():
    data = one_video(900)
    values = torch.stack([(data.times / period).sin() for period in range(1, 51)], 1)
    exact = LeakyMemory(2, CPU).add(features_of(values), data.times)
    rows = torch.full((2000,), 899)
    drawn = draw_stretches(data, rows, BatchRNG(CPU, 0))
    recall = LeakyMemory(2, CPU).estimate(
        values[rows], values[drawn.rows], drawn.ages, drawn.counts
    )
    whole = drawn.rows.amin(1) < 220
    torch.testing.assert_close(recall.visual[whole].mean(0), exact.visual[-1], atol=0.08, rtol=0)
    torch.testing.assert_close(recall.ages[whole].mean(0), exact.ages[-1], atol=0.05, rtol=0.1)


def test_stretches_begin_anywhere_in_their_own_video():
    data = one_video(1000)
    data.first_rows[400:] = 400
    drawn = draw_stretches(data, torch.full((2000,), 999), BatchRNG(CPU, 0))
    assert (drawn.rows.min(), drawn.rows.max()) == (400, 999)
    lengths = 1000 - drawn.rows.amin(1)
    for low, high in ((1, 1), (2, 20), (21, 200), (201, 600)):
        assert ((lengths >= low) & (lengths <= high)).float().mean() > 0.04
    assert (lengths[drawn.is_single] == 1).all()


def test_the_kept_patches_are_the_most_salient_with_their_places():
    tokens = torch.rand(1, 8, 8, 4)
    salience = torch.rand(1, 8, 8)
    salience[0, 1, 6] = 2
    kept, places, log_attention = split_patches(_kept_patches(tokens, salience))
    assert kept.shape == (1, KEPT_PATCHES, 4) and log_attention.argmax() == 0
    assert torch.equal(kept[0, 0], tokens[0, 1, 6])
    assert places[0, 0].tolist() == [6.5 / 8 - 0.5, 1.5 / 8 - 0.5]


def test_a_crop_moves_boxes_as_it_moves_the_picture(device):
    boxes = torch.tensor([[[0.1, 0.4, 0.3, 0.2]]], device=device).expand(8, -1, -1)
    crops = Augmentation.draw(BatchRNG(device, 0), 8)
    before = box_cover(boxes, 64, 64)
    after = box_cover(crops.boxes(boxes), 64, 64)
    assert (crops.maps(before) - after).abs().mean() < 0.3 * (before - after).abs().mean()
