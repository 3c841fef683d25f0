"""Patch tokens for finding a thing again in other frames of its video."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from medosjepa.mcjepa.encoder import Encoding, SharedEncoder
from medosjepa.video.frames import Pixels, resize_pixels
from medosjepa.video.tensors import to_tensor

_MIN_DEPTH = 4  # tokens after fewer blocks change with the light, much as pixels do


class MatchingTokens:
    """The middle taps, which keep both what a patch shows and its detail.

    They are standardised as in the first frame that is given, since what a whole video shares
    tells no patches apart.
    """

    def __init__(self, encoder: SharedEncoder, patches: int) -> None:
        """The ViT sees about this many `patches` of each frame."""
        self._encoder = encoder
        self._patches = patches
        self._taps = [tap for tap in (1, 2) if encoder.tap_depths[tap] >= _MIN_DEPTH] or [-1]
        self._scale: tuple[Tensor, Tensor] | None = None
        self.device = encoder.mean.device

    def images(self, frames: list[Pixels]) -> Tensor:
        """The ViT's input, (B, 3, H, W), for frames of one size."""
        height, width = frames[0].shape[:2]
        across = math.sqrt(self._patches / (height * width))
        columns, rows = (max(round(side * across), 2) for side in (width, height))
        size = (columns * self._encoder.patch_size, rows * self._encoder.patch_size)
        return to_tensor([resize_pixels(each, size) for each in frames], self.device)

    def of(self, encoding: Encoding) -> Tensor:
        """The tokens of those images, (B, channels, h, w), each of length 1."""
        norm = self._encoder.vit.norm
        tokens = torch.cat([norm(encoding.taps[tap]).float() for tap in self._taps], 3)
        deviation, mean = self._scale = self._scale or torch.std_mean(tokens[0], (0, 1))
        return F.normalize((tokens - mean) / (deviation + 1e-4), dim=3).permute(0, 3, 1, 2)
