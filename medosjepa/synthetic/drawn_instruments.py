"""Instruments drawn on real frames. Their outlines are exact, so they teach a segmenter edges."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from medosjepa.compute.ops import box_blur, pixel_grid, resize
from medosjepa.compute.rng import BatchRNG

_DARKEST_SCENE = 0.06  # of a pixel's brightest channel. The scope's surround is darker
_Uniform = Callable[[float, float], Tensor]  # it draws a (B, 1, 1, 1) value between two limits


def draw_instrument(batch_rng: BatchRNG, images: Tensor) -> tuple[Tensor, Tensor]:
    """One random instrument for each image: a shaft that ends in two jaws, or in a cone and a wire.

    Args:
        images: (B, 3, H, W), RGB in [0, 1]. They give the light, and the scope's surround.

    Returns:
        The instruments' colours, (B, 3, H, W), and their opacity, (B, 1, H, W).
    """
    count, _, height, width = images.shape

    def uniform(low: float, high: float, channels: int = 1) -> Tensor:
        return batch_rng.uniform(low, high, count, channels, 1, 1)

    def happens(probability: float) -> Tensor:
        return uniform(0, 1) < probability

    # Places are in radii of the shaft at its end. The working part lies at negative `along`.
    radius = batch_rng.log_uniform(0.025, 0.11, count, 1, 1, 1) * height
    x, y = pixel_grid(height, width, images.device).split(1, 1)
    x = (x - uniform(0.12, 0.88) * width) / radius
    y = (y - uniform(0.12, 0.88) * height) / radius
    angle = uniform(0, 2 * math.pi)
    along = x * angle.cos() + y * angle.sin()
    across = y * angle.cos() - x * angle.sin()

    # Each part is given by a pixel's depth inside it. The shaft widens towards the camera.
    half_width = 1 + along.clamp(min=0) * uniform(0, 0.1)
    shaft = torch.minimum(half_width - across.abs(), along + 0.1)
    has_jaws = happens(0.65)
    tip = torch.where(has_jaws, _jaws(uniform, along, across), _hook(uniform, along, across))
    opacity = (torch.maximum(shaft, tip) * radius + 0.5).clamp(0, 1)

    grain = resize(batch_rng.uniform(0, 1, count, 1, height // 10, width // 10), (height, width))
    is_metal = (along < uniform(0, 4)) | happens(0.25)
    tone = torch.where(is_metal, uniform(0.2, 0.8) * (0.5 + grain), uniform(0.04, 0.35))
    tone = torch.where(~has_jaws & (along < 0) & (along > -2), uniform(0.6, 1.1), tone)  # ceramic
    side = (across / half_width).clamp(-1, 1)
    highlight = (-((side - uniform(-0.5, 0.5)) / uniform(0.05, 0.3)).square()).exp()
    shade = tone * (0.45 + 0.55 * (1 - side.square()).sqrt()) + highlight * uniform(0, 0.6)
    # Steel is as bright as the tissue around it, and reflects some of its colour.
    light = resize(F.adaptive_avg_pool2d(images, (3, 5)), (height, width))
    light = torch.lerp(light.amax(1, keepdim=True).expand_as(light), light, uniform(0, 0.7))
    colours = (shade * light * uniform(1, 2) * uniform(0.92, 1.08, 3)).clamp(0, 1)

    blur = partial(_defocus, is_blurred=happens(0.3))
    return blur(colours), blur(opacity) * _in_scene(images)


def draw_decoy(batch_rng: BatchRNG, images: Tensor) -> tuple[Tensor, Tensor]:
    """As `draw_instrument`, but a pale lump like gauze or glare, or a ring like a trocar's mouth.

    Without these a segmenter learns that whatever is not tissue is an instrument.
    """
    count, _, height, width = images.shape

    def uniform(low: float, high: float, channels: int = 1) -> Tensor:
        return batch_rng.uniform(low, high, count, channels, 1, 1)

    def noise(cells: int) -> Tensor:
        return resize(batch_rng.uniform(-1, 1, count, 1, cells, 2 * cells), (height, width))

    x, y = pixel_grid(height, width, images.device).split(1, 1)
    is_ring = uniform(0, 1) < 0.4
    radius = batch_rng.log_uniform(0.12, 0.7, count, 1, 1, 1) * height
    angle = uniform(0, 2 * math.pi)
    away = torch.where(is_ring, uniform(0, 0.3), uniform(0.2, 0.45) + radius / height / 3)
    x = x - (0.5 + away * angle.cos()) * width
    y = y - (0.5 + away * angle.sin()) * height
    inside = radius - torch.hypot(x, y)
    ring = batch_rng.log_uniform(0.008, 0.05, count, 1, 1, 1) * height - inside.abs()
    lump = inside + noise(8) * radius * uniform(0, 0.15)
    softness = batch_rng.log_uniform(1, 8, count, 1, 1, 1)
    opacity = (torch.where(is_ring, ring, lump) / softness + 0.5).clamp(0, 1)
    opacity = opacity * torch.where(is_ring, uniform(0.3, 1) + 0.3 * noise(3), 1).clamp(0, 1)
    tone = torch.where(is_ring, uniform(0.2, 0.9), uniform(0.6, 1.1))
    grain = 1 + uniform(0, 0.15) * (noise(6) + noise(height // 4))
    colours = (tone * grain * uniform(0.92, 1.08, 3)).clamp(0, 1)
    return colours, opacity * _in_scene(images)


def _in_scene(images: Tensor) -> Tensor:
    return box_blur(images.amax(1, keepdim=True), 5) > _DARKEST_SCENE


def _jaws(uniform: _Uniform, along: Tensor, across: Tensor) -> Tensor:
    """Two tapering jaws. They may be open, or be seen from above, with a window in them."""
    length = uniform(2, 6)
    opening = uniform(-0.5, 0.5).clamp(min=0)
    from_middle = (across.abs() + along * opening).abs()
    half_width = (0.9 + uniform(0.1, 0.6) * along / length) * (1 - 1.1 * opening)
    jaws = torch.minimum(half_width - from_middle, torch.minimum(along + length, -along + 0.1))
    window = torch.minimum(
        uniform(-0.4, 0.4) - across.abs(), length / 4 - (along + length * 0.65).abs()
    )
    return torch.minimum(jaws, -window)


def _hook(uniform: _Uniform, along: Tensor, across: Tensor) -> Tensor:
    """A cone, and the wire that comes out of it."""
    cone = torch.minimum(1 + along * uniform(0.3, 0.7) - across.abs(), -along + 0.1)
    wire = torch.minimum(
        uniform(0.1, 0.25) - across.abs(), torch.minimum(along + uniform(2, 4.5), -along)
    )
    return torch.maximum(cone, wire)


def _defocus(values: Tensor, is_blurred: Tensor) -> Tensor:
    return torch.where(is_blurred, box_blur(values, 7), box_blur(values, 3))
