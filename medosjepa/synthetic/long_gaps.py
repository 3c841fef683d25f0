"""What a second does to a scene, beyond the small motion between two frames of a video.

Instruments cross the picture, turn, come closer and catch the light differently. A network that
never sees this learns that whatever matches badly must be hidden tissue.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from medosjepa.compute.ops import resize
from medosjepa.compute.rng import BatchRNG
from medosjepa.synthetic.rotation import rotate_axes

_MAX_SHIFT = 0.5  # of an instrument along each axis, as a fraction of the image's side
_MAX_TURN = 0.5  # radians
_MAX_ZOOM = 0.25  # the relative change of its size


class LongGaps:
    """Draws the jumps and changes of a long gap for a share of a batch's pairs, and 0 elsewhere.

    With a share of 0 it draws no random number. The validation's fixed pairs rely on that.
    """

    def __init__(self, batch_rng: BatchRNG, count: int, size: int, share: float) -> None:
        self._batch_rng = batch_rng
        self._size = size
        self._share = share
        self._is_long = torch.zeros(count, 1, 1, 1, device=batch_rng.device)
        if share:
            self._is_long = batch_rng.bernoulli(share, count, 1, 1, 1)

    def uniform(self, low: float, high: float, channels: int = 1, side: int = 1) -> Tensor:
        """(B, channels, side, side), uniform from `low` to `high` in the pairs with a long gap."""
        if not self._share:
            return self._is_long.expand(-1, channels, side, side)
        count = len(self._is_long)
        return self._is_long * self._batch_rng.uniform(low, high, count, channels, side, side)

    def texture_zoom(self) -> Tensor | float:
        """A factor on texels per pixel, in all pairs. Real video is soft at its full size."""
        count = len(self._is_long)
        return self._batch_rng.log_uniform(0.6, 1.2, count, 1, 1, 1) if self._share else 1.0

    def instrument_shift(self) -> Tensor:
        """A jump, (B, 2, 1, 1) in pixels."""
        return self.uniform(-_MAX_SHIFT, _MAX_SHIFT, 2) * self.uniform(0, 1) * self._size

    def instrument_flow(self, positions: Tensor, shift: Tensor) -> Tensor:
        """The flow, (B, 2, S, S), of `shift` and of a turn and a zoom about `positions`' origin."""
        amount = self.uniform(0, 1)
        turned = rotate_axes(positions, amount * self.uniform(-_MAX_TURN, _MAX_TURN))
        zoom = 1 + amount * self.uniform(-_MAX_ZOOM, _MAX_ZOOM)
        return torch.cat(turned, 1) * zoom - positions + shift

    def changed(self, colours: Tensor, max_change: float) -> Tensor:
        """A layer's colours in both images, (2, B, 3, S, S), with those of the first changed.

        Args:
            max_change: the largest mean share of another texture that is blended in.
        """
        if not self._share:
            return colours
        first, second = colours
        size = first.shape[-2:]
        blend = (resize(self.uniform(0, 2, side=5), size) * self.uniform(0, max_change)).clamp(
            max=1
        )
        light = 1 + resize(self.uniform(-0.5, 0.5, side=5), size) * self.uniform(0, max_change)
        # Another part of the layer has its colours, but not its pattern.
        other = F.pad(first, [size[1] // 9, 0, size[0] // 7, 0], "reflect")[
            ..., : size[0], : size[1]
        ]
        return torch.stack([(torch.lerp(first, other, blend) * light).clamp(0, 1), second])
