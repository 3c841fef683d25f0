"""Block matching around a flow, and blending two flows."""

import torch
from torch import Tensor

from medosjepa.compute.ops import box_blur, in_bounds_mask, shifted, warp

_SHIFTS = range(-5, 6)  # what the search tries along each axis, in pixels
_OFFSETS = [(dx, dy) for dy in _SHIFTS for dx in _SHIFTS]
# The best of many shifts can match well by accident, so it must be much better than the current
# flow: its cost must lie below this fraction of the current cost, by this margin.
_MAX_COST_FRACTION = 0.55
_COST_MARGIN = 0.02


def _matching_cost(first: Tensor, warped: Tensor) -> Tensor:
    """Mean absolute difference over the channels, (B, 1, H, W)."""
    return (first - warped).abs().mean(1, keepdim=True)


@torch.no_grad()
def local_search(first: Tensor, second: Tensor, flow: Tensor) -> Tensor:
    """Exhaustive search over whole-pixel shifts around the smoothed flow, in 5x5 windows.

    It recovers thin, fast instruments, which the pyramid's coarser levels can lose.

    Args:
        first: (B, C, H, W), features of the first image.
        second: (B, C, H, W), features of the second image.
        flow: (B, 2, H, W), in pixels.

    Returns:
        (B, 2, H, W), the flow, replaced where it stays in the image and a shift is much better.
    """
    smoothed = box_blur(flow, 9)
    warped = warp(second, smoothed)
    costs = [_matching_cost(first, candidate) for candidate in shifted(warped, _OFFSETS)]
    best_cost, best_index = box_blur(torch.cat(costs, 1), 5).min(1, keepdim=True)
    column = best_index % len(_SHIFTS)
    row = best_index // len(_SHIFTS)
    shift = torch.cat([column, row], 1).float() + _SHIFTS.start

    current_cost = box_blur(_matching_cost(first, warp(second, flow)), 5)
    is_better = best_cost < _MAX_COST_FRACTION * current_cost - _COST_MARGIN
    in_bounds = in_bounds_mask(flow) > 0
    # The shift was applied to an image that was already warped, so the two motions compose.
    return torch.where(is_better & in_bounds, shift + warp(smoothed, shift), flow)


def blend_by_matching_cost(first: Tensor, second: Tensor, one: Tensor, other: Tensor) -> Tensor:
    """Blend of two flows for the same pair, weighted by their matching costs in 7x7 windows.

    Args:
        first: (B, 3, H, W), the first image.
        second: (B, 3, H, W), the second image.
        one: (B, 2, H, W), a flow in pixels.
        other: (B, 2, H, W), another estimate of that flow.

    Returns:
        (B, 2, H, W), the mean of the two where they match equally well, and elsewhere the better.
    """

    def window_cost(flow: Tensor) -> Tensor:
        return box_blur(_matching_cost(first, warp(second, flow)), 7) + 0.002

    cost_ratio = window_cost(one) / window_cost(other)
    weight_of_other = (10 * cost_ratio.log()).sigmoid()
    return torch.lerp(one, other, weight_of_other)
