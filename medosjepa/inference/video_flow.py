"""Flow between the frames of a video, with each frame sent through the ViT only once."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from medosjepa.core.config import Quality
from medosjepa.mcjepa.model import MCJEPA, FlowEstimate
from medosjepa.video.frames import Pixels
from medosjepa.video.tensors import to_tensor


@dataclass(frozen=True)
class FlowFrame:
    """A frame on a model's device. It keeps its tokens for every pair that it takes part in."""

    model: MCJEPA
    image: Tensor  # (1, 3, H, W), RGB in [0, 1]
    _taps: dict[Quality, list[Tensor]] = field(default_factory=dict)

    @classmethod
    def of(cls, model: MCJEPA, pixels: Pixels) -> "FlowFrame":
        return cls(model, to_tensor([pixels], next(model.parameters()).device))

    @torch.no_grad()
    def flow_to(self, other: "FlowFrame", quality: Quality) -> FlowEstimate:
        """The flow from this frame to `other`, which has the same size."""
        both = zip(self._taps_for(quality), other._taps_for(quality), strict=True)
        taps = [torch.cat(pair) for pair in both]
        return self.model.estimate_flow(self.image, other.image, quality, taps)

    def _taps_for(self, quality: Quality) -> list[Tensor]:
        if quality not in self._taps:
            self._taps[quality] = self.model.flow_taps(self.image, quality)
        return self._taps[quality]
