"""Finding a point by the ViT's patch tokens, which know it again wherever it has gone."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from medosjepa.compute.ops import pixel_grid, sample_at
from medosjepa.video.frames import Size

_SHARPNESS = 10  # of the soft arg-max, on cosines
_REACH = 60  # pixels, within which a match is near


class TokenMap:
    """A frame's tokens, each of length 1, read at pixels of the frame."""

    def __init__(self, tokens: Tensor, instruments: Tensor, size: Size) -> None:
        """`tokens` is (channels, h, w), and `instruments` is their probability, (1, H, W)."""
        self._rows = tokens.flatten(1).T
        self._tokens = tokens
        # A tip lies on a mask's very outline.
        self._instruments = F.max_pool2d(instruments, 3, 1, 1)
        self._size = tokens.new_tensor(size)
        height, width = tokens.shape[1:]
        self._cell = self._size / tokens.new_tensor([width, height])
        self._grid = pixel_grid(height, width, tokens.device)[0].flatten(1).T

    def at(self, places: Tensor) -> Tensor:
        """The tokens, (N, channels), at (N, 2) pixels."""
        return F.normalize(self._read(self._tokens, places), dim=1)

    def on_instrument(self, places: Tensor) -> Tensor:
        """The probabilities, (N,), that an instrument lies at (N, 2) pixels or beside them."""
        return self._read(self._instruments, places)[:, 0]

    def _read(self, values: Tensor, places: Tensor) -> Tensor:
        positions = (places + 0.5) / self._size * places.new_tensor(values.shape[:0:-1]) - 0.5
        return sample_at(values[None], positions.T[None, :, None])[0, :, 0].T

    def best_match(self, queries: Tensor, expected: Tensor, far_cost: float) -> Tensor:
        """The pixels, (N, 2), whose tokens are most like (N, channels) queries.

        Args:
            expected: (N, 2) pixels. Far from there, a cosine must be higher by `far_cost`.
        """
        cosines = queries @ self._rows.T
        centres = (self._grid + 0.5) * self._cell - 0.5
        is_near = (-((torch.cdist(expected, centres) / _REACH) ** 2) / 2).exp()
        best = self._grid[(cosines + far_cost * is_near).argmax(1)]
        is_beside = torch.cdist(best, self._grid) < 1.9
        return (_SHARPNESS * cosines).masked_fill(~is_beside, -math.inf).softmax(1) @ centres
