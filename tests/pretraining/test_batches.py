import numpy as np
import pytest
import torch

from medosjepa.archive.store import FRAME_TABLE, PreparedCopy, open_prepared_folder
from medosjepa.compute.augment import Frames
from medosjepa.compute.ops import in_bounds_mask, warp
from medosjepa.compute.rng import BatchRNG
from medosjepa.core.settings.loading import build_config
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.pretraining.data.batches import draw_batch
from medosjepa.pretraining.data.loader import read_clips
from medosjepa.pretraining.data.sampler import ClipSampler, clip_rows
from medosjepa.pretraining.data.shuffle_buffer import Clips, ShuffleBuffer
from medosjepa.pretraining.data.timelines import Timelines
from medosjepa.pretraining.data.views import content_views
from medosjepa.pretraining.loss import pretraining_losses
from medosjepa.synthetic.scenes import Scene
from medosjepa.synthetic.warped_pairs import known_pairs

from ..samples import MICRO, as_tensor, texture

CONFIG = build_config(PretrainConfig, MICRO)


def table(times, shots):
    rows = np.zeros(len(times), FRAME_TABLE)
    rows["time"] = times
    rows["shot"] = shots
    return rows


def typical_error(first, second, flow, mask):
    return (first - warp(second, flow)).abs().mean(1, keepdim=True)[mask > 0].quantile(0.75)


@pytest.mark.parametrize(("fps", "rows"), [(25, [2, 5, 6]), (50, [2, 8, 10]), (1, [2, 3, 4])])
def test_gaps_are_chosen_in_seconds(fps, rows):
    assert clip_rows(table(np.arange(20) / fps, 0), 2, [0.12, 0.04], fps) == rows


def test_a_clip_stops_at_a_cut_and_at_a_pause():
    assert clip_rows(table(np.arange(6) / 25, [0, 0, 0, 1, 1, 1]), 1, [0.2] * 3, 25) == [1, 2]
    assert clip_rows(table([0, 0.04, 5, 5.04], 0), 0, [0.04] * 3, 25) == [0, 1]


def test_held_out_frames_are_never_trained_on(prepared, monkeypatch):
    sampler = ClipSampler(Timelines.of(open_prepared_folder(prepared), {}), CONFIG)
    read = PreparedCopy.read
    offsets_read = []

    def recording(copy, part, offsets):
        offsets_read.extend(offsets)
        return read(copy, part, offsets)

    monkeypatch.setattr(PreparedCopy, "read", recording)
    for number in range(20):
        sampler[number]
    assert max(offsets_read) == 56
    offsets_read.clear()
    sampler.held_out(96)
    assert set(offsets_read) == {57, 58, 59}


def test_workers_serve_the_same_clips_as_the_main_process(prepared):
    sampler = ClipSampler(Timelines.of(open_prepared_folder(prepared), {}), CONFIG)
    alone, from_workers = (list(read_clips(sampler.__getitem__, [5, 6, 7], n)) for n in (0, 2))
    torch.testing.assert_close(alone, from_workers, atol=0, rtol=0)
    assert not torch.equal(alone[0].frames, alone[1].frames)
    assert torch.equal(alone[0].frames, sampler[5].frames)


def numbered_buffer(device, masks=1, pairs=None):
    frames = torch.arange(32, dtype=torch.uint8).view(16, 2, 1, 1, 1).expand(16, 2, 3, 32, 32)
    pairs = torch.ones(16, dtype=torch.long) if pairs is None else pairs
    masks = torch.full((16, 1, 32, 32), masks, dtype=torch.uint8)
    clips = Clips(frames, masks, pairs, pairs > 0, torch.zeros(16, 3)).to(device)
    buffer = ShuffleBuffer(clips, capacity=1, small_size=32)
    buffer.put(0, clips)
    return buffer


def test_a_batch_takes_each_clip_once_and_pairs_only_real_neighbours(device):
    buffer = numbered_buffer(device, pairs=(torch.arange(16) < 3).long())
    batch_rng = BatchRNG(device, 0)
    clips = (buffer.small_frames(batch_rng, 16)[:, 0, 0, 0] * 255).round() // 2
    assert sorted(clips.tolist()) == list(range(16))
    pairs = buffer.pairs(batch_rng, 5)
    counted = pairs.masks[:, 0, 0, 0] > 0
    assert sorted((pairs.first[counted, 0, 0, 0] * 255).round().tolist()) == [0, 2, 4]
    assert sorted((pairs.second[counted, 0, 0, 0] * 255).round().tolist()) == [1, 3, 5]


def test_what_is_masked_stays_out_of_every_motion_term(device):
    batch = draw_batch(numbered_buffer(device, masks=0), BatchRNG(device, 0), CONFIG, None)
    terms = pretraining_losses(MCJEPA(CONFIG.model).to(device), batch, CONFIG, 0)
    masked = ["photometric", "photometric_patch_grid", "smoothness", "backward", "known_motion"]
    masked += ["known_motion_patch_grid", "feature_prediction"]
    assert [terms[name].item() for name in masked] == [0] * 7


def test_known_flow_maps_the_second_image_onto_the_first(device):
    frames = torch.cat([as_tensor(texture(128, 128, seed), device) for seed in range(8)])
    below, above = (Frames(f, torch.ones_like(f[:, :1])) for f in (frames, frames.roll(1, 0)))
    pairs = known_pairs(BatchRNG(device, 0), below, above, 64, 0.25)
    mask = pairs.mask * in_bounds_mask(pairs.flow)
    assert pairs.flow.abs().max() > 10
    assert typical_error(pairs.first, pairs.second, pairs.flow, mask) < 0.015
    assert typical_error(pairs.first, pairs.second, pairs.flow + 1, mask) > 0.04


def test_each_image_gets_its_own_view_and_the_seed_decides_it(device):
    frames = as_tensor(texture(64, 64), device).expand(4, -1, -1, -1)
    views = content_views(BatchRNG(device, 1, 2), frames, 32)
    assert torch.pdist(views.flatten(1)).min() > 1
    assert torch.equal(views, content_views(BatchRNG(device, 1, 2), frames, 32))


def test_a_generated_scenes_flow_is_exact(device):
    scene = Scene(3)
    first, second = (as_tensor(scene.image(time), device) for time in (1, 1.2))
    flow = torch.from_numpy(scene.flow(1, 1.2)).to(device).permute(2, 0, 1)[None]
    known = flow.isfinite()[:, :1]
    flow = flow.nan_to_num()
    error = typical_error(first, second, flow, known)
    for wrong in (0 * flow, flow + 0.7, flow - 0.7):
        assert error < 0.8 * typical_error(first, second, wrong, known)


@pytest.mark.parametrize("batch_size", [2, 3, 8, 16, 64])
def test_fewer_flow_pairs_leave_the_content_and_the_shards_as_they_are(batch_size):
    whole, half = (
        build_config(PretrainConfig, MICRO, {"batch_size": batch_size, "data.flow_share": share})
        for share in (1, 0.5)
    )
    assert whole.samples_per_step == batch_size
    assert (half.content_frames, half.num_shards) == (whole.content_frames, whole.num_shards)
    for kind in ("real_pairs", "known_pairs"):
        pairs = getattr(half, kind)
        assert pairs % half.num_shards == 0
        assert 0 < pairs <= max(getattr(whole, kind) / 2, half.num_shards)
