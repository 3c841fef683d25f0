"""Metrics of optical flow against ground truth."""

import torch
from torch import Tensor

from medosjepa.compute.ops import magnitude


def end_point_error(flow: Tensor, truth: Tensor, known: Tensor) -> float:
    """Average end-point error (EPE), first over each pair's pixels and then over the pairs.

    Args:
        flow: (B, 2, H, W), the estimate, in pixels.
        truth: (B, 2, H, W), the true flow. It may be NaN where it is unknown.
        known: (B, 1, H, W), positive where a pixel counts. A pair with no such pixel is left out.

    Returns:
        The error in pixels, or NaN if no pixel counts.
    """
    known = known > 0
    totals = torch.where(known, magnitude(flow - truth), 0).sum((1, 2, 3))
    counts = known.sum((1, 2, 3))
    return (totals / counts)[counts > 0].mean().item()
