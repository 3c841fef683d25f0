"""Flow between the frames of a video, with each frame sent through the ViT only once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from medosjepa.core.settings.config import Quality
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.video.frames import Pixels

# Blacks out what the user has masked of a frame, given its pixels, its seconds and its number.
Conceal = Callable[[Pixels, float, int], Pixels]


@dataclass(frozen=True)
class FlowFrame:
    """A frame on a model's device. It keeps its tokens for every pair that it takes part in."""

    model: MCJEPA
    pixels: Tensor  # (1, 3, H, W), RGB uint8
    _taps: dict[Quality, list[Tensor]] = field(default_factory=dict)

    @classmethod
    def of(cls, model: MCJEPA, pixels: Pixels) -> "FlowFrame":
        values = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))
        return cls(model, values.to(next(model.parameters()).device).permute(2, 0, 1)[None])

    @cached_property
    def image(self) -> Tensor:
        """(1, 3, H, W), RGB in [0, 1]. Flow does not need it, and at 8K it takes 400 MB."""
        return self.pixels.contiguous() / 255

    @torch.no_grad()
    def flow_to(self, other: "FlowFrame", quality: Quality) -> Tensor:
        """The flow, (1, 2, H, W), from this frame to `other`, which has the same size."""
        taps = self._taps_with(other, quality)
        return self.model.flow_of_pixels(self.pixels, other.pixels, quality, taps)

    @torch.no_grad()
    def patch_grid_flow_to(self, other: "FlowFrame", quality: Quality) -> Tensor:
        """The same from the ViT alone, without the refiner."""
        taps = self._taps_with(other, quality)
        return self.model.patch_grid_flow(self.pixels, other.pixels, taps)

    def _taps_with(self, other: "FlowFrame", quality: Quality) -> list[Tensor]:
        both = zip(self._taps_for(quality), other._taps_for(quality), strict=True)
        return [torch.cat(pair) for pair in both]

    def _taps_for(self, quality: Quality) -> list[Tensor]:
        if quality not in self._taps:
            self._taps[quality] = self.model.flow_taps(self.pixels, quality)
        return self._taps[quality]
