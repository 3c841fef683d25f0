"""Long motion from a chain of short flows, which are far easier to find."""

import torch
from torch import Tensor

from medosjepa.compute.ops import box_blur, in_bounds_mask, warp
from medosjepa.mcjepa.flow.losses import non_occluded_mask

# The mean difference in colour after warping, from 0 to 1, above which a link is broken. Both
# directions can lose a fast instrument alike, and then agree that the tissue behind it is still.
_MAX_COLOUR_ERROR = 0.04


def reliable_mask(first: Tensor, second: Tensor, forward: Tensor, backward: Tensor) -> Tensor:
    """(B, 1, H, W), 1 where a short flow stays in view, leads back, and keeps its pixel's colour.

    Args:
        first: (B, 3, H, W), RGB in [0, 1].
        second: (B, 3, H, W).
        forward: (B, 2, H, W), from `first` to `second`, in pixels.
        backward: (B, 2, H, W), the other way.
    """
    colour_error = box_blur((first - warp(second, forward)).abs().mean(1, keepdim=True), 3)
    is_alike = colour_error < _MAX_COLOUR_ERROR
    return non_occluded_mask(forward, backward) * in_bounds_mask(forward) * is_alike


def chain(flows: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Follow each pixel of a first frame through L flows in turn.

    Args:
        flows: (B, L, 2, H, W), each from one frame to the next, in pixels.
        masks: (B, L, 1, H, W), 1 where those are reliable.

    Returns:
        The flow to the last frame, (B, 2, H, W), and a mask, (B, 1, H, W), that is 1 where every
        link was reliable.
    """
    total = flows[:, 0]
    mask = masks[:, 0]
    for link in range(1, flows.shape[1]):
        step, is_reliable = warp(torch.cat([flows[:, link], masks[:, link]], 1), total).split(2, 1)
        total = total + step
        mask = mask * (is_reliable > 0.5)
    return total, mask
