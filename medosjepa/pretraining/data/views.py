"""Augmented views of single frames, for the content objective."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from medosjepa.compute.augment import Crops, colour_jitter
from medosjepa.compute.ops import resize, sample_at
from medosjepa.compute.rng import BatchRNG
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.pretraining.data.shuffle_buffer import FramePairs, Moments

_CROP_SIDES = (0.25, 0.5)  # the range of a salient crop's side, as fractions of the frame's
_FLOW_PIXELS_PER_PATCH = 4  # along each side. Own motion is averaged over a patch, so few will do
MASKED_FRAMES = slice(None, None, 2)  # the frames of a batch in which patches are hidden
_HIDDEN_SHARE = 0.4  # of such a frame's patches
_HIDDEN_BLOBS = 6  # across a frame. A lone hidden patch could be copied from its neighbours


class Taught(NamedTuple):
    """A teacher's tokens of N frames."""

    cls: Tensor  # (N, width)
    patches: Tensor  # (N, h, w, width), on a grid at least as fine as the student's
    seen: Tensor  # (N, h, w): 1 on the patches that lie within the frame that the teacher saw


class Scenes(NamedTuple):
    """N frames as they are drawn for the content batch, before any recolouring."""

    images: Tensor  # (N, 3, S, S), RGB in [0, 1], at `scene_size`
    pairs: FramePairs  # the same frames and those after them, `own_motion_side` pixels across
    moments: Moments
    taught: Taught | None = None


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
    moments: Moments
    hidden: Tensor | None = None  # (N, h, w): 1 on the patches that are hidden from the model
    taught: Taught | None = None


def own_motion_side(config: PretrainConfig) -> int:
    """The side of the pairs on which own motion is measured, in pixels."""
    return _FLOW_PIXELS_PER_PATCH * config.model.image_size // config.model.patch_size


def whole_frames(batch_rng: BatchRNG, scenes: Scenes, config: PretrainConfig) -> WholeFrames:
    """Recolour each frame, and draw its crop's random numbers."""
    images, pairs, moments, taught = scenes
    count = len(images)
    grid_side = config.scene_size // config.model.patch_size
    flips = batch_rng.sign(count, 2, 1, 1)
    flips[:, 1].fill_(1)  # a scope is held upright
    jittered = colour_jitter(batch_rng, images, config.data.jitter)
    crop_sources = jittered
    if config.has_crops:
        crop_sources = colour_jitter(batch_rng, images, config.data.jitter)
    return WholeFrames(
        clean=images,
        images=jittered,
        crop_sources=crop_sources,
        pairs=torch.cat([pairs.first, pairs.second]),
        masks=pairs.masks,
        crop_sides=batch_rng.uniform(*_CROP_SIDES, count, 1, 1, 1),
        crop_flips=flips,
        patch_noise=-(-batch_rng.uniform(1e-6, 1, count, grid_side**2).log()).log(),
        moments=moments,
        hidden=_hidden_patches(batch_rng, count, grid_side) if config.loss.jepa else None,
        taught=taught,
    )


def _hidden_patches(batch_rng: BatchRNG, count: int, grid_side: int) -> Tensor:
    """(count, grid_side, grid_side): 1 on a few blobs in each of the `MASKED_FRAMES`."""
    coarse = batch_rng.uniform(0, 1, count, 1, _HIDDEN_BLOBS, _HIDDEN_BLOBS)
    noise = resize(coarse, [grid_side] * 2).flatten(1)
    chosen = noise.topk(round(_HIDDEN_SHARE * grid_side**2)).indices
    hidden = torch.zeros_like(noise)
    hidden[MASKED_FRAMES] = hidden.scatter(1, chosen, 1.0)[MASKED_FRAMES]
    return hidden.view(count, grid_side, grid_side)


def salient_crops(frames: WholeFrames, attention: Tensor | None, size: int) -> Crops:
    """One crop of each frame, around a patch that is drawn from `attention`.

    Args:
        attention: (N, h, w), which sums to 1 in each frame. With None, all patches are alike.
        size: a crop's side in pixels.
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
    return Crops(centres * frame_size - 0.5, pixel, size)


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
