"""Augmented views of single frames, for VICReg and for the view-retrieval score."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from medosjepa.compute.augment import Crops, colour_jitter
from medosjepa.compute.ops import sample_at
from medosjepa.compute.rng import BatchRNG
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.pretraining.data.shuffle_buffer import FramePairs

_CROP_SIDES = (0.25, 0.5)  # the range of a salient crop's side, as fractions of the frame's
_FLOW_PIXELS_PER_PATCH = 4  # along each side. Own motion is averaged over a patch, so few will do


class Scenes(NamedTuple):
    """N frames as they are drawn for the content batch, before any recolouring."""

    images: Tensor  # (N, 3, S, S), RGB in [0, 1], at the model's size
    pairs: FramePairs  # the same frames and those after them, `own_motion_side` pixels across
    taught: Tensor | None = None  # (N, width, h, w): the patch tokens of a `--teacher`


class WholeFrames(NamedTuple):
    """The content batch of N frames, each showing all or most of the scene.

    A crop's place depends on the model, so it is cut during the step. Its random numbers are drawn
    here, which lets a CUDA graph replay that step.
    """

    clean: Tensor  # (N, 3, S, S), RGB in [0, 1]
    images: Tensor  # (N, 3, S, S): the same with colour jitter
    crop_sources: Tensor  # (N, 3, S, S): the same with another jitter
    pairs: Tensor  # (2 N, 3, s, s): small copies of the frames, then of the frames after them
    masks: Tensor  # (N, 1, s, s): 1 where a pair's flow means something
    crop_sides: Tensor  # (N, 1, 1, 1), as fractions of the frame's side
    crop_flips: Tensor  # (N, 2, 1, 1): -1 along an axis that is mirrored, else 1
    patch_noise: Tensor  # (N, h * w): Gumbel noise, for drawing the patch that a crop centres on
    taught: Tensor | None = None  # (N, width, h, w): the patch tokens of a `--teacher`


def own_motion_side(config: PretrainConfig) -> int:
    """The side of the pairs on which own motion is measured, in pixels."""
    return _FLOW_PIXELS_PER_PATCH * config.model.image_size // config.model.patch_size


def whole_frames(batch_rng: BatchRNG, scenes: Scenes, config: PretrainConfig) -> WholeFrames:
    """Recolour each frame, and draw its crop's random numbers."""
    images, pairs, taught = scenes
    count = len(images)
    grid_side = config.model.image_size // config.model.patch_size
    flips = batch_rng.sign(count, 2, 1, 1)
    flips[:, 1].fill_(1)  # a scope is held upright
    jittered = colour_jitter(batch_rng, images, config.data.jitter)
    has_crops = config.loss.content > 0
    return WholeFrames(
        clean=images,
        images=jittered,
        crop_sources=colour_jitter(batch_rng, images, config.data.jitter)
        if has_crops
        else jittered,
        pairs=torch.cat([pairs.first, pairs.second]),
        masks=pairs.masks,
        crop_sides=batch_rng.uniform(*_CROP_SIDES, count, 1, 1, 1),
        crop_flips=flips,
        patch_noise=-(-batch_rng.uniform(1e-6, 1, count, grid_side**2).log()).log(),
        taught=taught,
    )


def salient_crops(frames: WholeFrames, attention: Tensor | None, size: int) -> Tensor:
    """One crop of each frame, around a patch that is drawn from `attention`.

    Args:
        attention: (N, h, w), which sums to 1 in each frame. With None, all patches are alike.
        size: a crop's side in pixels.

    Returns:
        (N, 3, size, size).
    """
    keys = frames.patch_noise
    if attention is not None:
        keys = keys + attention.flatten(1).log()
    patch = keys.argmax(1)  # with Gumbel noise, the arg-max is a draw from the distribution
    grid_side = math.isqrt(keys.shape[1])
    centres = (torch.stack([patch % grid_side, patch // grid_side], 1) + 0.5) / grid_side
    margins = frames.crop_sides / 2
    centres = centres[:, :, None, None].clamp(margins, 1 - margins)
    frame_size = frames.crop_sources.shape[-1]
    pixel = frames.crop_flips * frames.crop_sides * frame_size / size
    crops = Crops(centres * frame_size - 0.5, pixel, size)
    return sample_at(frames.crop_sources, crops.positions())


def content_views(batch_rng: BatchRNG, frames: Tensor, size: int) -> Tensor:
    """Two views of each frame for VICReg: random crops with flips and colour jitter.

    The two crops lie near each other, because the far corners of a surgical frame have little in
    common but the patient.

    Args:
        frames: (B, 3, S, S), RGB in [0, 1].
        size: a view's side in pixels.

    Returns:
        (2 B, 3, size, size): the first view of every frame, then the second.
    """
    count = len(frames)
    shared_position = batch_rng.uniform(-1, 1, count, 2, 1, 1)
    views = []
    for _ in range(2):
        side_fraction = batch_rng.uniform(0.35, 0.85, count, 1, 1, 1)
        position = (shared_position + batch_rng.uniform(-0.4, 0.4, count, 2, 1, 1)).clamp(-1, 1)
        crops = Crops.at(batch_rng, side_fraction, position, frames.shape[-1], size)
        views.append(colour_jitter(batch_rng, sample_at(frames, crops.positions()), 0.4))
    return torch.cat(views)


def retrieval_views(batch_rng: BatchRNG, frames: Tensor, size: int) -> Tensor:
    """One view of each frame for the view-retrieval score.

    These ranges are part of the definition of that score, so they must not change.

    Args:
        frames: (B, 3, S, S), RGB in [0, 1].
        size: a view's side in pixels.

    Returns:
        (B, 3, size, size).
    """
    count = len(frames)
    side_fraction = batch_rng.uniform(0.6, 0.9, count, 1, 1, 1)
    position = batch_rng.uniform(-0.3, 0.3, count, 2, 1, 1)
    crops = Crops.at(batch_rng, side_fraction, position, frames.shape[-1], size)
    return colour_jitter(batch_rng, sample_at(frames, crops.positions()), 0.4)
