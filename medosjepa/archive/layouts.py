"""Telling recordings that are not one plain picture: stereo, picture in picture, and very dark."""

from collections.abc import Sequence

import cv2
import numpy as np

from medosjepa.archive.edits import Box
from medosjepa.archive.field_of_view import FieldOfView
from medosjepa.core.indices import evenly_spaced
from medosjepa.video.frames import Pixels, Size

# Where the left eye lies, in each layout. A plain picture is its own.
LEFT_EYE = {
    "plain": Box(0, 0, 1, 1),
    "side-by-side": Box(0, 0, 0.5, 1),
    "top-bottom": Box(0, 0, 1, 0.5),
}
_EYE_SIDE = 96  # pixels; the two halves are compared at this size
_TILE = 18  # pixels a side, of the 4 x 4 tiles that are looked for in the other half
_MAX_DISPARITY = 12  # pixels, sideways
_MAX_MISALIGNMENT = 2  # pixels, up or down
_MIN_LIKENESS = 0.65  # the correlation of the two halves, blurred too much to show disparity
_MIN_CORRELATION = 0.45  # of a tile with its best match; in a plain picture it is about 0.25
_MAX_MISMATCH = 0.65  # one less that correlation, over the same for a match by chance
_INSET_SIDES = (0.12, 0.6)  # the least and the most of the picture's side that an inset spans
_DARK_LEVEL = 48  # of 255: a picture is very dark if nine tenths of it are below this


def eye_size(size: Size, layout: str) -> Size:
    """The display size of one eye. A recorder that squeezed both into a usual frame is undone."""
    width, height = size
    if layout == "side-by-side" and width >= 2 * height:
        return width // 2, height
    if layout == "top-bottom" and width <= height:
        return width, height // 2
    return size


def guess_layout(frames: Sequence[Pixels]) -> str:
    """The key of `LEFT_EYE` that fits a stretch of frames, each (H, W, 3) uint8."""
    samples = [frames[index] for index in evenly_spaced(len(frames), 3)]
    for layout, axis in (("side-by-side", 1), ("top-bottom", 0)):
        misses = 0
        for pixels in samples:
            misses += not _halves_match(pixels, axis)
            if 2 * misses >= len(samples):
                break
        else:
            return layout
    return "plain"


def _halves_match(pixels: Pixels, axis: int) -> bool:
    """Whether the halves look alike, and most tiles of one are in the other at some disparity."""
    size = (_EYE_SIDE * (1 + axis), _EYE_SIDE * (2 - axis))
    grey = cv2.resize(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_AREA)
    outlines = [
        cv2.resize(h, (8, 8), interpolation=cv2.INTER_AREA) for h in np.split(grey, 2, axis)
    ]
    if cv2.matchTemplate(outlines[0], outlines[1], cv2.TM_CCOEFF_NORMED)[0, 0] < _MIN_LIKENESS:
        return False
    # The mixed derivative is blind to level and upright lines, which borders and colour bars share
    # between their halves.
    first, second = np.split(cv2.Sobel(grey, cv2.CV_32F, 1, 1), 2, axis)
    starts = range(_MAX_DISPARITY, _EYE_SIDE - _MAX_DISPARITY, _TILE)

    def best_match(tile: np.ndarray, top: int, left: int) -> float:
        rows = slice(top - _MAX_MISALIGNMENT, top + _TILE + _MAX_MISALIGNMENT)
        columns = slice(left - _MAX_DISPARITY, left + _TILE + _MAX_DISPARITY)
        return cv2.minMaxLoc(cv2.matchTemplate(second[rows, columns], tile, cv2.TM_CCORR_NORMED))[1]

    misses = 0
    for index, top in enumerate(starts):
        for left in starts:
            tile = first[top : top + _TILE, left : left + _TILE]
            score = best_match(tile, top, left)
            # A blurred or regular tile matches anywhere, so it must match far worse in other rows.
            misses += score < _MIN_CORRELATION or not (
                1 - score < _MAX_MISMATCH * (1 - best_match(tile, starts[index - 2], left))
            )
            if 2 * misses >= len(starts) ** 2:
                return False
    return True


def find_inset(frames: Sequence[Pixels], view: FieldOfView) -> Box | None:
    """A picture in the picture: a corner of two straight, lasting edges, with a change inside.

    Args:
        frames: a stretch of video, cropped to `view.box`.

    Returns:
        Its place, in shares of the crop.
    """
    height, width = view.mask.shape
    found = []  # left, top, right and bottom
    upright = _straight_lines(view.edges[1].T)
    for left, right, row in _straight_lines(view.edges[0]):
        for top, bottom, column in upright:
            meets_sideways = min(abs(column - left), abs(column - right)) <= 5
            if not (meets_sideways and min(abs(row - top), abs(row - bottom)) <= 5):
                continue
            if not 0.5 < (right - left) / width / ((bottom - top) / height) < 1.5:
                continue  # an inset has about the picture's own shape
            # A panel of an interface has such edges too, but little in it changes.
            inside = [
                frames[index][top + 4 : bottom - 4 : 2, left + 4 : right - 4 : 2]
                for index in evenly_spaced(len(frames), 8)
            ]
            if inside[0].size and np.mean(np.ptp(inside, axis=0) > 8) > 0.6:
                found.append((left / width, top / height, right / width, bottom / height))
    if not found:
        return None
    # A side may be found only in part, so the box goes around all the corners.
    x, y = np.min(found, 0)[:2].tolist()
    far_x, far_y = np.max(found, 0)[2:].tolist()
    return Box(x, y, far_x - x, far_y - y)


def _straight_lines(edges: np.ndarray) -> list[tuple[int, int, int]]:
    """The first column, last column and row of each level line that could be an inset's side.

    Args:
        edges: (H, W), the mean size of the gradient along y.
    """
    smooth = cv2.blur(np.ascontiguousarray(edges), (5, 1))
    beside = np.maximum(np.roll(smooth, 3, 0), np.roll(smooth, -3, 0))
    ridge = (smooth > 2 * beside + 1.5).astype(np.uint8)
    shortest, longest = (round(share * edges.shape[1]) for share in _INSET_SIDES)
    # A line has gaps where the two pictures happen to be equally bright.
    joined = cv2.morphologyEx(ridge, cv2.MORPH_CLOSE, np.ones((1, 9), np.uint8))
    lines = cv2.morphologyEx(joined, cv2.MORPH_OPEN, np.ones((1, shortest | 1), np.uint8))
    stats = cv2.connectedComponentsWithStats(lines)[2][1:].tolist()  # label 0 is the background
    return [(x, x + w, y + h // 2) for x, y, w, h, _ in stats if w <= longest and h <= 4]


def is_dark(frames: Sequence[Pixels]) -> bool:
    """Whether a stretch of frames, each (H, W, 3) uint8, is too dark to show much."""
    samples = np.stack([frames[index][::8, ::8] for index in evenly_spaced(len(frames), 8)])
    return bool(np.mean((samples < _DARK_LEVEL).all(-1)) > 0.9)
