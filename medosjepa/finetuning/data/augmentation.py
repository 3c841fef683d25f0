"""Augmentation for fine-tuning end to end. Nothing is mirrored, since left and right matter."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from medosjepa.compute.augment import colour_jitter
from medosjepa.compute.rng import BatchRNG

_MIN_SCALE = 0.8  # of a crop's side
_JITTER = 0.2


@dataclass(frozen=True)
class Augmentation:
    """A crop for each of B samples. A sample's partner, boxes and salience get the same one."""

    scale: Tensor  # (B, 1), the crop's side as a fraction of the frame's
    centre: Tensor  # (B, 2), x and y, where the frame runs from -1 to 1

    @classmethod
    def draw(cls, rng: BatchRNG, count: int) -> "Augmentation":
        scale = rng.uniform(_MIN_SCALE, 1, count, 1)
        return cls(scale, rng.uniform(-1, 1, count, 2) * (1 - scale))

    def maps(self, values: Tensor) -> Tensor:
        """The crops of (B, C, H, W), at the same size."""
        zoom = self.scale[..., None] * torch.eye(2, device=values.device)
        with torch.autocast(values.device.type, enabled=False):
            affine = torch.cat([zoom, self.centre[..., None]], 2)
            grid = F.affine_grid(affine, list(values.shape), align_corners=False)
            return F.grid_sample(values.float(), grid, padding_mode="border", align_corners=False)

    def pairs(self, first: Tensor, second: Tensor, rng: BatchRNG) -> Tensor:
        """Both (B, 3, H, W) images of each pair, cropped and recoloured alike: (2 B, 3, H, W)."""
        stacked = torch.cat([self.maps(first), self.maps(second)], 2)
        return torch.cat(colour_jitter(rng, stacked, _JITTER).chunk(2, 2))

    def boxes(self, boxes: Tensor) -> Tensor:
        """Boxes (B, K, 4), as left, top, width and height in fractions of the crop."""
        corner = (self.centre + 1 - self.scale) / 2
        shift = torch.cat([corner, torch.zeros_like(corner)], 1)
        return (boxes - shift[:, None]) / self.scale[:, None]
