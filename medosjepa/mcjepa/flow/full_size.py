"""The two steps of flow inference that touch every pixel, done in little memory."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from medosjepa.compute.ops import per_axis, resize
from medosjepa.core.indices import row_strips


def finest_size(images: Tensor, stride: float) -> list[int]:
    """The size of a pyramid's finest level, whose pixels are `stride` of the images' wide."""
    return [math.ceil(side / stride) for side in images.shape[-2:]]


def resized(images: Tensor, size: Sequence[int]) -> Tensor:
    """`resize` for (B, 3, H, W) floats in [0, 1] or for uint8, which is never converted whole."""
    if images.dtype != torch.uint8:
        return resize(images, size)
    height, width = images.shape[-2:]
    if size[1] >= width:
        return resize(images.contiguous() / 255, size)
    # torch also resizes along the rows first, so the result is the same.
    strips = (images[:, :, rows].contiguous() / 255 for rows in row_strips(height, width))
    narrow = torch.cat([resize(strip, (strip.shape[2], size[1])) for strip in strips], 2)
    return F.interpolate(narrow, tuple(size), mode="bilinear", antialias=True)


def flow_at_size(flow: Tensor, size: Sequence[int]) -> Tensor:
    """`resize_flow` of a (B, 2, h, w) flow, without any temporary tensor of that size."""
    height, width = flow.shape[-2:]
    return resize(flow * per_axis(size[1] / width, size[0] / height, flow.device), size)
