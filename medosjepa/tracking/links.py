"""A link: the flow that carries points from one frame to another, and its uncertainty (doubt)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from medosjepa.compute.ops import box_blur, inside_image, magnitude, pixel_grid, sample_at, warp
from medosjepa.mcjepa.flow.refiner import normalise_contrast

# A link's doubt is 1, which makes a point hidden, at either of these errors.
_MAX_TEXTURE_ERROR = 0.75  # the mean difference in colour and normalised contrast
_MAX_ROUND_TRIP = 0.035  # the distance left after going there and back, over the image's mean side
_TEXTURE_WINDOW = 9  # pixels, the side of the window over which that difference is averaged
_LOOK_RADIUS = 5  # pixels, of the window of colours that is a point's appearance (its look)
_NEIGHBOUR_SPACING = 4  # pixels, between the 5 x 5 places whose flows a point may take
_NEIGHBOUR_PENALTY = 1.4  # how many times better a neighbour's flow must match than the point's own
_NOISE = 0.005  # a smaller difference between two looks is noise
_CHUNK_POINTS = 256  # that are carried at a time, which bounds the memory


class Link(NamedTuple):
    """The flow between two frames, each (1, 3, H, W)."""

    first: Tensor
    second: Tensor
    flow: Tensor  # (1, 2, H, W), in pixels
    backward: Tensor | None  # the flow from the second to the first, if it was estimated

    def carry(self, starts: Tensor) -> tuple[Tensor, Tensor]:
        """Move N points, (2, N) in pixels, into the second frame.

        Returns:
            Their places, (2, N), and the doubt about each, (N,), which is infinite if it is hidden.
        """
        maps = torch.cat([self.flow, self._doubt()], 1)
        chosen = [self._best_nearby(maps, chunk) for chunk in starts.split(_CHUNK_POINTS, 1)]
        movement, doubt = torch.cat(chosen, 1).split(2)
        ends = starts + movement
        is_inside = inside_image(ends[None, :, None], *maps.shape[2:]).flatten() > 0
        return ends, torch.where((doubt[0] < 1) & is_inside, doubt[0], math.inf)

    def _doubt(self) -> Tensor:
        """(1, 1, H, W). It is a sum of squares, so a few good links beat one fair link."""
        warped = warp(self.second, self.flow)
        detail = (normalise_contrast(self.first) - normalise_contrast(warped)).abs()
        difference = (detail / 2 + 2 * (self.first - warped).abs()).mean(1, keepdim=True)
        doubt = (box_blur(difference, _TEXTURE_WINDOW) / _MAX_TEXTURE_ERROR) ** 2
        if self.backward is None:
            return doubt
        round_trip = magnitude(self.flow + warp(self.backward, self.flow))
        return doubt + (round_trip / _MAX_ROUND_TRIP) ** 2 / doubt.numel()

    def _best_nearby(self, maps: Tensor, starts: Tensor) -> Tensor:
        """The flow and doubt, (3, N), of the nearby place whose flow matches a point best.

        People mark an instrument's very tip. A pixel away the flow is the tissue's, and a point
        that once takes that flow is left behind.
        """
        offsets = _NEIGHBOUR_SPACING * _square(2, starts.device)
        nearby = sample_at(maps, (starts[:, :, None] + offsets[:, None])[None])[0]
        there = looks(self.second, (starts[:, :, None] + nearby[:2]).flatten(1))
        here = looks(self.first, starts)
        costs = look_difference(there.unflatten(0, nearby.shape[1:]), here[:, None]) + _NOISE
        costs[:, offsets.shape[1] // 2] /= _NEIGHBOUR_PENALTY
        return nearby.take_along_dim(costs.argmin(1)[None, :, None], 2)[..., 0]


def looks(image: Tensor, places: Tensor) -> Tensor:
    """The colours, (N, 3, K), in windows of an image, (1, 3, H, W), around (2, N) places."""
    positions = places[:, :, None] + _square(_LOOK_RADIUS, places.device)[:, None]
    return sample_at(image, positions[None])[0].transpose(0, 1)


def look_difference(first: Tensor, second: Tensor) -> Tensor:
    """The mean absolute difference of two `looks`, (..., 3, K), with more weight in the middle."""
    distances = _square(_LOOK_RADIUS, first.device).square().sum(0)
    return (first - second).abs().mean(-2) @ (-distances / (2 * _LOOK_RADIUS**2)).softmax(0)


def _square(radius: int, device: torch.device) -> Tensor:
    """(2, K), the offsets of a square window's pixels from its middle."""
    return pixel_grid(2 * radius + 1, 2 * radius + 1, device)[0].flatten(1) - radius
