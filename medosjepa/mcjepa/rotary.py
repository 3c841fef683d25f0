"""Rotary positions (Su et al., arXiv:2104.09864) on a grid of patches, as in DINOv3.

DINOv3 is by Siméoni et al. (arXiv:2508.10104). It adds no position to a token. Each block turns
pairs of a patch's query and key channels instead, by angles that follow its row and column.
"""

import math

import torch
from torch import Tensor, nn


class RotaryPositions(nn.Module):
    """The angles for any grid. Unlike timm's, they are made on the device, so no step waits."""

    periods: Tensor

    def __init__(self, head_width: int, base: float) -> None:
        """The periods run geometrically from 1 towards `base`, where an image's side is 2 long."""
        super().__init__()
        count = head_width // 4  # pairs of channels for each of the two axes
        self.register_buffer("periods", base ** (torch.arange(count) / count), persistent=False)

    def forward(self, rows: int, columns: int) -> Tensor:
        """The rotation of each patch of a grid.

        Returns:
            (rows * columns, 2 * head width): the sine of each channel's angle, then its cosine.
        """
        grid = torch.meshgrid(self._centres(rows), self._centres(columns), indexing="ij")
        places = torch.stack(grid, -1).view(-1, 2, 1)
        # A channel is paired with the one half a head further on, so both have the same angle.
        angles = (2 * math.pi * places / self.periods).flatten(1).repeat(1, 2)
        return torch.cat([angles.sin(), angles.cos()], 1)

    def _centres(self, count: int) -> Tensor:
        """The centres of `count` patches, on an axis from -1 to 1."""
        return (torch.arange(count, device=self.periods.device) + 0.5) / count * 2 - 1


def rotated(heads: Tensor, rotation: Tensor) -> Tensor:
    """Queries or keys, (B, heads, tokens, head width), turned by `RotaryPositions`' rotation.

    The CLS and register tokens come first. They have no place, and are not turned.
    """
    prefix, patches = heads.tensor_split([heads.shape[2] - len(rotation)], 2)
    sine, cosine = rotation.chunk(2, 1)
    first, second = patches.chunk(2, 3)
    turned = patches * cosine + torch.cat([-second, first], 3) * sine
    return torch.cat([prefix, turned.to(heads.dtype)], 2)
