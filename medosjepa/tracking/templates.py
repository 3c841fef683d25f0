"""A point's surroundings in its first frame, and aligning them with a later frame.

This is Lucas-Kanade with an affine warp, in its inverse compositional form (Baker and Matthews,
IJCV 2004). It is exact to a fraction of a pixel and does not drift, but must start close by.
"""

from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from medosjepa.compute.ops import pixel_grid, sample_at
from medosjepa.video.frames import Pixels

SPACINGS = (4, 2)  # pixels between a template's samples, on the coarse level and on the fine
_RADIUS = 6  # samples
_SPREAD = 0.55  # of the radius: the standard deviation of the samples' weights
_COLOUR_SPREAD = 0.15  # a sample whose log colour ratios differ by this may lie on another object
_OUTLIER = 0.12  # a difference in log colours from which a sample counts for less
_DAMPING = 1e-4
_SHAPE_DAMPING = 3.0
_ITERATIONS = 3


def levels_of(pixels: Pixels, device: torch.device) -> list[Tensor]:
    """A frame's log colours for each of `SPACINGS`, (1, 3, h, w). A lamp only adds to those."""
    logarithms = np.log(np.arange(256, dtype=np.float32) / 255 + 0.1)
    halved = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    blurred = (
        cv2.LUT(cv2.GaussianBlur(each, (5, 5), 0.9), logarithms) for each in (halved, pixels)
    )
    return [torch.from_numpy(each).to(device).permute(2, 0, 1)[None] for each in blurred]


class Pose(NamedTuple):
    """Where N templates lie in a frame."""

    places: Tensor  # (N, 2), x and y in pixels
    shapes: Tensor  # (N, 2, 2): each one's rotation, scale and shear


def cut_templates(levels: list[Tensor], places: Tensor) -> Tensor:
    """(N, levels, K, 10): each sample's colours, their slopes along x and y, and its weight."""
    offsets = _offsets(places.device)
    middle = _read(levels[-1], places[:, None], SPACINGS[-1])
    parts = []
    for level, spacing in zip(levels, SPACINGS, strict=True):
        samples = places[:, None] + offsets * _RADIUS * spacing
        colours = _read(level, samples, spacing)
        slopes = [
            (_read(level, samples + step, spacing) - _read(level, samples - step, spacing))
            / spacing
            for step in torch.eye(2, device=places.device) * spacing / 2
        ]
        # People mark an instrument's very tip, where most of a window shows the tissue behind it.
        unlike = colours - middle
        unlike = (unlike - unlike.mean(2, keepdim=True)).square().sum(2) / _COLOUR_SPREAD**2
        weights = (-offsets.square().sum(1) / _SPREAD**2 / 2).exp() * ((-unlike / 2).exp() + 0.01)
        parts.append(torch.cat([colours, *slopes, (weights / weights.sum(1, True))[..., None]], 2))
    return torch.stack(parts, 1)


def align(templates: Tensor, levels: list[Tensor], pose: Pose) -> tuple[Pose, Tensor]:
    """The best pose near this one, and its error, (N,), which is over 1 for a bad match."""
    places, shapes = pose
    offsets = _offsets(places.device)
    identity = torch.eye(2, device=places.device)
    damping = _DAMPING * torch.block_diag(identity, *[_SHAPE_DAMPING * identity] * 2)
    for template, level, spacing in zip(templates.unbind(1), levels, SPACINGS, strict=True):
        colours, along_x, along_y, prior = template.split(3, 2)
        x, y = offsets[:, None].unbind(2)
        slopes = (along_x, along_y, along_x * x, along_x * y, along_y * x, along_y * y)
        jacobian = torch.stack(slopes, 1).flatten(2)  # (N, 6, K * 3)
        weights = prior
        for iteration in range(_ITERATIONS + 1):
            samples = places[:, None] + (offsets * _RADIUS * spacing) @ shapes.mT
            residuals = _read(level, samples, spacing) - colours
            brighter = (residuals * weights).mean((1, 2), True) / weights.mean(1, True)
            residuals = residuals - brighter
            errors = residuals.square().sum(2, keepdim=True) / _OUTLIER**2
            if iteration == _ITERATIONS:
                break
            weights = prior / (1 + errors)
            weighted = jacobian * weights.expand_as(colours).flatten(1)[:, None]
            hessian = weighted @ jacobian.mT + damping / spacing**2
            step = torch.linalg.solve_ex(hessian, weighted @ residuals.flatten(1)[..., None]).result
            places = places - (shapes @ step[:, :2])[..., 0]
            shapes = shapes @ (identity - step[:, 2:].view(-1, 2, 2) / (_RADIUS * spacing))
    return Pose(places, shapes), (prior * (1 + errors).log()).sum((1, 2))


def contrasts(templates: Tensor) -> Tensor:
    """The error, (N,), that each template would have on a blank of its mean colour."""
    colours, _, _, weights = templates[:, -1].split(3, 2)
    deviations = colours - (colours * weights).sum(1, keepdim=True)
    return (weights * (1 + deviations.square().sum(2, True) / _OUTLIER**2).log()).sum((1, 2))


def _offsets(device: torch.device) -> Tensor:
    """(K, 2), a template's samples from -1 to 1."""
    side = 2 * _RADIUS + 1
    return pixel_grid(side, side, device)[0].flatten(1).T / _RADIUS - 1


def _read(level: Tensor, places: Tensor, spacing: int) -> Tensor:
    """The colours, (N, K, 3), at (N, K, 2) pixels of the frame."""
    positions = (places + 0.5) * (SPACINGS[-1] / spacing) - 0.5
    return sample_at(level, positions.permute(2, 0, 1)[None])[0].permute(1, 2, 0)
