import torch

from medosjepa.compute.ops import resize
from medosjepa.compute.rng import BatchRNG
from medosjepa.core.settings.loading import build_config
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.encoder import Tokens
from medosjepa.pretraining.data.content_frames import ContentFrames
from medosjepa.pretraining.data.loader import _Buffers
from medosjepa.pretraining.data.shuffle_buffer import Clips

from ..samples import MICRO


def clips_of(frames):
    """Full-rate clips of (B, T, 3, S, S) frames in [0, 1]."""
    pixels = (255 * frames).round().to(torch.uint8)
    flags = torch.ones(len(frames), dtype=torch.bool, device=frames.device)
    masks = torch.ones_like(pixels[:, 0, :1])
    moments = torch.zeros(len(frames), 3, device=frames.device)
    return Clips(pixels, masks, flags * (frames.shape[1] - 1), flags, moments)


def smooth_frames(device, count):
    """(count, 2, 3, 64, 64), and nowhere near black."""
    coarse = 0.3 + 0.7 * torch.rand(count, 6, 3, 3, device=device)
    return resize(coarse, (64, 64)).view(count, 2, 3, 64, 64)


def filled(frames, settings, teach=None):
    clips = clips_of(frames)
    buffer = ContentFrames(clips, 9, 1, build_config(PretrainConfig, MICRO, settings), teach)
    buffer.put(0, clips)
    return buffer


def test_without_reframing_a_view_is_the_whole_frame_or_its_mirror_image(device):
    frames = smooth_frames(device, 1)
    buffer = filled(frames.expand(16, -1, -1, -1, -1), {"data.reframing": 0})
    images, pairs, _, tokens = buffer.draw(BatchRNG(device, 0), 16)

    def shows(views, whole):
        """Which views are `whole`, and which its mirror image."""
        whole = resize(whole, views.shape[-2:])
        errors = torch.stack([(views - each).abs() for each in (whole, whole.flip(3))])
        return errors.flatten(2).amax(2) < 0.04

    is_plain, is_mirrored = kinds = shows(images, frames[:, 0])
    assert (is_plain ^ is_mirrored).all() and is_plain.any() and is_mirrored.any()
    assert torch.equal(shows(pairs.first, frames[:, 0]), kinds)
    assert torch.equal(shows(pairs.second, frames[:, 1]), kinds)
    assert pairs.masks.min() == 1 and tokens is None


def test_a_pair_is_framed_as_one_and_what_lies_outside_is_black_and_masked(device):
    still = smooth_frames(device, 1)[:, :1].expand(32, 2, -1, -1, -1)
    images, pairs, *_ = filled(still, {}).draw(BatchRNG(device, 0), 32)
    assert torch.equal(pairs.first, pairs.second)
    is_outside = pairs.masks == 0
    assert torch.equal(pairs.first.amax(1, keepdim=True) == 0, is_outside)
    assert 0.03 < is_outside.float().mean() < 0.2
    assert (resize(images, pairs.first.shape[-2:]) - pairs.first).abs().mean() < 0.03
    assert torch.pdist(images.flatten(1).cpu()).min() > 0.5  # no two views are alike


def test_a_teacher_sees_a_frame_once_and_its_tokens_are_reframed_with_the_frame(device):
    seen = []

    def teach(frames):
        seen.append(frames.shape)
        colours = resize(frames / 255, (32, 32)).permute(0, 2, 3, 1)
        return Tokens(colours.mean((1, 2)), colours)

    buffer = filled(smooth_frames(device, 2), {}, teach)
    draws = [buffer.draw(BatchRNG(device, step), 2) for step in range(4)]
    for images, _, _, taught in draws:
        tokens = taught.patches.permute(0, 3, 1, 2)
        assert torch.equal(taught.seen > 0, images[:, 0] > 0)
        assert images.flatten(1).amax(1).min() > 0.1  # no empty slot is drawn
        assert ((images - tokens) * (images > 0)).abs().max() < 0.04
        assert tokens.min() > 0.25  # outside the frame too
    assert seen == [(2, 3, 64, 64)]
    assert not torch.allclose(draws[0].taught.patches, draws[1].taught.patches, atol=0.05)


def test_frames_are_drawn_from_the_latest_shuffled_clips(device):
    settings = {"data.shuffled_clips": 60, "data.reframing": 0, "loss.flow": 0}
    config = build_config(PretrainConfig, MICRO, settings)
    shape = config.clips_per_read, 2, 3, 64, 64
    reads = [clips_of(torch.full(shape, number / 255, device=device)) for number in range(100)]
    buffers = _Buffers(reads[0], config, 1, None)
    for number, clips in enumerate(reads):
        buffers.put(number, clips)
    frames = torch.cat([buffers.draw(BatchRNG(device, step)).frames.clean for step in range(80)])
    drawn = set((255 * frames[:, 0, 9, 9]).round().tolist())
    assert drawn == set(range(100 - 60 // config.clips_per_read, 100))
