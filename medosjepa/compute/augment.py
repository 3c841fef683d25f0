"""Batched augmentation on the device, with independent random parameters for each image."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from medosjepa.compute.ops import pixel_grid, resize
from medosjepa.compute.rng import BatchRNG


@dataclass(frozen=True)
class Crops:
    """One resized and flipped square crop of each of B square frames."""

    centre: Tensor  # (B, 2, 1, 1), (x, y) in the frame's pixels
    pixel: Tensor  # (B, 2, 1, 1), frame pixels per crop pixel; negative along a flipped axis
    size: int  # the crop's side, in its own pixels

    @classmethod
    def at(
        cls, batch_rng: BatchRNG, scale: Tensor, position: Tensor, frame_size: int, size: int
    ) -> "Crops":
        """Crops of a given scale and position, flipped at random along each axis.

        Args:
            batch_rng: Draws the flips.
            scale: (B, 1, 1, 1), the crop's side as a fraction of the frame's.
            position: (B, 2, 1, 1), (x, y). At -1 and 1 the crop touches an edge of the frame.
            frame_size: The frame's side, in pixels.
            size: The side to which the crop is resized, in pixels.
        """
        centre = (frame_size - 1) / 2 + position * (1 - scale) * frame_size / 2
        flip = batch_rng.sign(len(position), 2, 1, 1)
        return cls(centre, flip * scale * frame_size / size, size)

    def positions(self, offset: Tensor | float = 0.0) -> Tensor:
        """The sampling grid of the crops, for `sample_at`.

        Args:
            offset: A displacement of each crop pixel, in crop pixels. It broadcasts to the result.

        Returns:
            (B, 2, size, size), (x, y) in the frame's pixels.
        """
        grid = pixel_grid(self.size, self.size, self.centre.device) - (self.size - 1) / 2
        return self.centre + (grid + offset) * self.pixel


def flow_crops(
    batch_rng: BatchRNG, count: int, frame_size: int, size: int, min_scale: Tensor | None = None
) -> Crops:
    """Random crops of `size` pixels for flow, from `count` frames of `frame_size` pixels.

    They stay near the frame's own resolution, so that its finest detail survives.

    Args:
        min_scale: (count, 1, 1, 1), the least side of each crop, as a fraction of the frame's.
    """
    scale = (batch_rng.uniform(0.7, 1.15, count, 1, 1, 1) * size / frame_size).clamp(max=1)
    if min_scale is not None:
        scale = scale.maximum(min_scale)
    position = batch_rng.uniform(-0.9, 0.9, count, 2, 1, 1)
    return Crops.at(batch_rng, scale, position, frame_size, size)


def colour_jitter(batch_rng: BatchRNG, images: Tensor, strength: float) -> Tensor:
    """Random changes of brightness, white balance and saturation.

    Args:
        images: (B, 3, H, W), RGB in [0, 1].
        strength: Brightness and saturation are scaled by 1 +/- up to this much, and each channel
            by 1 +/- up to a third of it.

    Returns:
        (B, 3, H, W), clamped to [0, 1].
    """
    count = len(images)
    brightness = batch_rng.uniform(1 - strength, 1 + strength, count, 1, 1, 1)
    balance = batch_rng.uniform(1 - strength / 3, 1 + strength / 3, count, 3, 1, 1)
    saturation = batch_rng.uniform(1 - strength, 1 + strength, count, 1, 1, 1)
    images = images * (brightness * balance)
    return torch.lerp(images.mean(1, keepdim=True), images, saturation).clamp(0, 1)


def photometric_noise(batch_rng: BatchRNG, images: Tensor) -> Tensor:
    """Small changes of exposure, uneven light and sensor noise, as between frames of one scene.

    Args:
        images: (B, 3, H, W), RGB in [0, 1].

    Returns:
        (B, 3, H, W), clamped to [0, 1].
    """
    count = len(images)
    light = batch_rng.uniform(-1, 1, count, 1, 3, 3) * batch_rng.uniform(0, 0.1, count, 1, 1, 1)
    lit = colour_jitter(batch_rng, images * resize(1 + light, images.shape[-2:]), 0.04)
    noise = batch_rng.normal(*images.shape) * batch_rng.uniform(0, 0.012, count, 1, 1, 1)
    return (lit + noise).clamp(0, 1)


class Frames(NamedTuple):
    """Square frames, with the masks of their usable pixels."""

    images: Tensor  # (B, 3, S, S), RGB in [0, 1]
    masks: Tensor  # (B, 1, S, S), 1 on the scene, 0 on the surround and on overlays
