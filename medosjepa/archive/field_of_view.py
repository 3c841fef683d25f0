"""The endoscope's field of view: the scene, without black borders, surround or overlays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import cv2
import numpy as np
from numpy.typing import NDArray

from medosjepa.core.indices import evenly_spaced
from medosjepa.video.frames import Pixels

Mask = NDArray[np.bool_]

_NUM_SAMPLES = 32  # frames from which the field of view is estimated
_LIT_LEVEL = 26  # of 255: a brighter pixel is lit. A recorder's black is rarely 0
_BLACK_LEVEL = 8  # of 255: the brightest value that `black_corners` takes for the surround
_RIM_PIXELS = 4  # the surround's mask reaches this far into the scene, to cover the rim
_OVERLAY_MARGIN = 0.15  # the band along each edge where interfaces are drawn, as a fraction

# decord takes the padding of such a row for a fourth channel, and then refuses the frame.
_UNREADABLE_WIDTHS = (16, 24, 48, 72)


@dataclass(frozen=True)
class FieldOfView:
    box: tuple[int, int, int, int]  # left, top, width, height in pixels, without the black border
    mask: Mask  # (height, width) of the box; True on the scene
    # (height, width): the mean gradient along x where an edge stands still, and else 0
    static_slopes: np.ndarray
    edges: np.ndarray  # (2, height, width): the mean size of the gradient, along y and along x


def find_field_of_view(frames: Sequence[Pixels], hidden: Mask | None = None) -> FieldOfView:
    """Estimate the crop and the scene mask that a stretch of video has in common.

    Args:
        frames: each (H, W, 3) uint8 RGB, all of one size. They should span several seconds, since
            overlays are told from the scene by standing still.
        hidden: (H, W), True on pixels that were blacked out. They are no part of the scene.
    """
    indices = evenly_spaced(len(frames), _NUM_SAMPLES)
    samples = [frames[index] for index in indices]
    lit = lit_area(samples)
    box = _even_box(lit)
    left, top, width, height = box
    rows = slice(top, top + height)
    columns = slice(left, left + width)
    # The surround's rim is a strong edge that never moves, so the mask stays clear of it.
    scene = _erode(lit[rows, columns], _RIM_PIXELS)
    if hidden is not None:
        scene &= _erode(~hidden[rows, columns], _RIM_PIXELS)
    static, slopes, edges = _static_edges([sample[rows, columns] for sample in samples])
    return FieldOfView(box, scene & ~_overlays(static & scene), slopes * static, edges)


def black_corners(pixels: Pixels) -> Mask:
    """The scope's surround in a single frame: the black regions that touch a corner.

    A part has only one mask, which cannot follow a scope that zooms during the part.

    Args:
        pixels: (H, W, 3), uint8.

    Returns:
        (H, W), True on the surround and its rim.
    """
    black = cv2.inRange(pixels, (0, 0, 0), (_BLACK_LEVEL,) * 3)
    labels = cv2.connectedComponents(black)[1]
    corner_labels = labels[[0, 0, -1, -1], [0, -1, 0, -1]]
    return _dilate(np.isin(labels, corner_labels[corner_labels > 0]), _RIM_PIXELS)


def _dilate(mask: Mask, radius: int) -> Mask:
    kernel = np.ones((2 * radius + 1,) * 2, np.uint8)
    return cv2.dilate(mask.astype(np.uint8), kernel).astype(bool)


def _erode(mask: Mask, radius: int) -> Mask:
    return ~_dilate(~mask, radius)


def lit_area(samples: Sequence[Pixels]) -> Mask:
    """The convex hull of the large lit regions, as (H, W), from (H, W, 3) frames.

    The hull includes shadows within the scene, and leaves out text that stands alone in the
    surround. If next to nothing is lit, the result is the whole frame.
    """
    brightness = np.stack([reduce(np.maximum, cv2.split(frame)) for frame in samples])
    # A dim video gets a lower threshold, so that its scene still counts as lit.
    threshold = min(_LIT_LEVEL, np.percentile(brightness[:, ::4, ::4], 90) / 2)
    lit = (brightness > int(threshold)).sum(0, np.uint8) > 0.2 * len(samples)
    solid = _dilate(_erode(lit, 2), 2)  # a morphological opening, which removes thin strokes
    count, labels, stats, _ = cv2.connectedComponentsWithStats(solid.astype(np.uint8))
    areas = stats[1:, cv2.CC_STAT_AREA]  # label 0 is the background
    if count == 1 or areas.sum() < 0.05 * lit.size:
        return np.ones_like(lit)
    large = np.isin(labels, 1 + np.flatnonzero(areas >= 0.1 * areas.max()))
    contours = cv2.findContours(large.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    hull = cv2.convexHull(np.concatenate(contours[0]))
    return cv2.fillConvexPoly(np.zeros(lit.shape, np.uint8), hull, (1,)).astype(bool)


def _even_box(lit: Mask) -> tuple[int, int, int, int]:
    """The bounding box, or the whole frame if that is tiny, with even sides for H.264."""
    left, top, width, height = cv2.boundingRect(lit.astype(np.uint8))
    if min(width, height) < 16:
        left = 0
        top = 0
        height, width = lit.shape
    width -= width % 2
    if width in _UNREADABLE_WIDTHS:
        width -= 2
    return left, top, width, height - height % 2


def _static_edges(samples: Sequence[Pixels]) -> tuple[Mask, np.ndarray, np.ndarray]:
    """Sharp edges that keep their place and direction, as those of burnt-in graphics do.

    Summed over the frames, the gradients of a moving scene cancel and those of an overlay add up,
    even if it is translucent.

    Returns:
        (H, W), True on those edges; (H, W), the mean gradient along x; and (2, H, W), the
        gradient's mean size along y and along x. Both are in grey levels a pixel.
    """
    shape = samples[0].shape[:2]
    sums = np.zeros((5, *shape), np.float32)
    for frame in samples:
        grey = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
        along_y = cv2.Sobel(grey, cv2.CV_32F, 0, 1, ksize=1, scale=0.5)
        along_x = cv2.Sobel(grey, cv2.CV_32F, 1, 0, ksize=1, scale=0.5)
        terms = (along_y, along_x, cv2.magnitude(along_y, along_x), abs(along_y), abs(along_x))
        for total, term in zip(sums, terms, strict=True):
            cv2.accumulate(term, total)
    means = sums / len(samples)
    net_magnitude = cv2.magnitude(means[0], means[1])
    is_sharp = net_magnitude > 8
    keeps_direction = net_magnitude > 0.95 * means[2]
    return is_sharp & keeps_direction & (len(samples) >= 4), means[1], means[3:]


def _overlays(static_edges: Mask) -> Mask:
    """Burnt-in graphics on the scene, as (H, W), from the static edges that lie on it."""
    middle = tuple(
        slice(int(_OVERLAY_MARGIN * side), int((1 - _OVERLAY_MARGIN) * side))
        for side in static_edges.shape
    )
    if _dilate(static_edges, 4)[middle].mean() > 0.15:
        # The camera is still, so the scene's own edges are static too. Only the margins are judged.
        static_edges[middle] = False
    # This closes the gaps between the edges, and leaves 3 pixels around them.
    return _erode(_dilate(static_edges, 6), 3)
