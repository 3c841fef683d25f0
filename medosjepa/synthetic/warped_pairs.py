"""Pairs with exact flow, made by warping single frames. They need no labels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from medosjepa.compute.augment import Frames, colour_jitter, flow_crops
from medosjepa.compute.ops import in_bounds_mask, inside_image, pixel_grid, sample_at, warp
from medosjepa.compute.rng import BatchRNG
from medosjepa.synthetic.fields import smooth_field
from medosjepa.synthetic.long_gaps import LongGaps
from medosjepa.synthetic.rotation import rotate_axes

_JUMP_PROBABILITY = 0.6  # that the camera jumps between a pair's images


class KnownPairs(NamedTuple):
    """Pairs of images with their true flow."""

    first: Tensor  # (B, 3, S, S), RGB in [0, 1]
    second: Tensor  # (B, 3, S, S)
    flow: Tensor  # (B, 2, S, S), from the first image to the second, in pixels
    mask: Tensor  # (B, 1, S, S), 1 where the first image shows the scene
    visible: Tensor  # (B, 1, S, S), 1 where the second image still shows the first's pixel


def _random_flows(
    batch_rng: BatchRNG, count: int, size: int, max_jump: float
) -> tuple[Tensor, Tensor]:
    """The tissue's flow and the shaft's, each (B, 2, S, S) in pixels, with one camera jump."""
    scale = size / 128  # the displacements below are in pixels of a 128 px image
    direction = batch_rng.uniform(-1, 1, count, 2, 1, 1)
    has_jump = batch_rng.bernoulli(_JUMP_PROBABILITY, count, 1, 1, 1)
    jump = direction * has_jump * (max_jump * size)

    # Real motion is often a small fraction of a pixel, so some pairs barely move.
    speed = scale * batch_rng.uniform(0, 2, count, 1, 1, 1).clamp(max=1)
    coarse = smooth_field(batch_rng, count, size, knots=2, max_shift=11)
    fine = smooth_field(batch_rng, count, size, knots=5, max_shift=4)
    tissue_flow = jump + speed * (coarse + fine)

    shaft_direction = batch_rng.uniform(-1, 1, count, 2, 1, 1)
    shaft_shift = shaft_direction * batch_rng.uniform(0, 16, count, 1, 1, 1)
    shaft_deformation = smooth_field(batch_rng, count, size, knots=2, max_shift=8)
    shaft_flow = jump + scale * (shaft_shift + shaft_deformation)
    return tissue_flow, shaft_flow


def _shaft_alpha(batch_rng: BatchRNG, positions: Tensor, size: int) -> Tensor:
    """The opacity, (2, B, 1, S, S), of a random round-tipped shaft at positions (2, B, 2, S, S)."""
    count = positions.shape[1]
    angle = batch_rng.uniform(0, 2 * math.pi, count, 1, 1, 1)
    radius = size * batch_rng.uniform(0.025, 0.14, count, 1, 1, 1)
    tip = size * batch_rng.uniform(0.2, 0.8, count, 2, 1, 1)
    along, across = rotate_axes(positions - tip, angle)
    distance_to_axis = torch.hypot(along.clamp(max=0), across)
    return (radius - distance_to_axis + 0.5).clamp(0, 1)


def known_pairs(
    batch_rng: BatchRNG,
    below: Frames,
    above: Frames,
    size: int,
    max_jump: float,
    jump_share: float = 0.0,
) -> KnownPairs:
    """Pairs in which a frame deforms, the camera may jump, and a shaft moves over the frame.

    Both images are sampled from the whole frame, so what moves into view is real tissue.

    Args:
        batch_rng: The source of every random draw.
        below: B square frames with their masks, which become the tissue.
        above: B more frames of that size, from which the shafts are cut.
        size: The side of the pairs' images, S, in pixels.
        max_jump: The camera's largest jump along each axis, as a fraction of `size`.
        jump_share: The fraction of pairs with a long gap, in which the shaft jumps.

    Returns:
        B pairs of S x S pixels.
    """
    frames, masks = below
    count = len(frames)
    frame_side = frames.shape[-1]
    tissue_flow, shaft_flow = _random_flows(batch_rng, count, size, max_jump)
    gaps = LongGaps(batch_rng, count, size, jump_share)
    grid = pixel_grid(size, size, frames.device)
    shaft_flow = shaft_flow + gaps.instrument_flow(grid - size / 2, gaps.instrument_shift())
    tissue_crops = flow_crops(batch_rng, count, frame_side, size)
    shaft_crops = flow_crops(batch_rng, count, frame_side, size)
    shaft_texture = colour_jitter(batch_rng, above.images, 0.4)

    # The second image shows each crop as it is. The first samples the crop where the flow points,
    # which makes that flow exact.
    positions = torch.stack([grid + shaft_flow, grid.expand_as(shaft_flow)])
    alpha = _shaft_alpha(batch_rng, positions, size)
    alpha = alpha * batch_rng.bernoulli(0.85, count, 1, 1, 1)
    tissue_positions = tissue_crops.positions(tissue_flow)
    shaft_positions = shaft_crops.positions(shaft_flow)
    tissue = [sample_at(frames, places) for places in (tissue_positions, tissue_crops.positions())]
    shaft = [
        sample_at(shaft_texture, places) for places in (shaft_positions, shaft_crops.positions())
    ]
    first, second = torch.lerp(torch.stack(tissue), gaps.changed(torch.stack(shaft), 1), alpha)

    on_shaft = alpha[0] > 0.5
    in_frame = inside_image(tissue_positions, frame_side, frame_side)
    tissue_mask = in_frame * (sample_at(masks, tissue_positions) > 0.5)
    shaft_mask = (sample_at(above.masks, shaft_positions) > 0.5).float()
    flow = torch.where(on_shaft, shaft_flow, tissue_flow)
    mask = torch.where(on_shaft, shaft_mask, tissue_mask)
    is_covered = (warp(alpha[1], flow) > 0.5) & ~on_shaft
    return KnownPairs(first, second, flow, mask, ~is_covered * in_bounds_mask(flow))
