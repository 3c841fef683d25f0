"""Random smooth displacement fields."""

import torch.nn.functional as F
from torch import Tensor

from medosjepa.compute.rng import BatchRNG


def smooth_field(
    batch_rng: BatchRNG, count: int, size: int, knots: int, max_shift: float
) -> Tensor:
    """Random smooth displacement fields, interpolated bicubically from a coarse grid.

    Args:
        batch_rng: The source of every random draw.
        count: The number of fields, B.
        size: Their side, S, in pixels.
        knots: The points along each side of the coarse grid.
        max_shift: The largest displacement of a knot along each axis, in pixels.

    Returns:
        (B, 2, S, S), in pixels.
    """
    shifts = batch_rng.uniform(-1, 1, count, 2, knots, knots)
    amplitude = batch_rng.uniform(0, max_shift, count, 1, 1, 1)
    return F.interpolate(shifts * amplitude, (size, size), mode="bicubic", align_corners=True)
