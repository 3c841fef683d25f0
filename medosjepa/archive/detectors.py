"""Detectors for the review page: a picture in the picture, a very dark one, and burnt-in text."""

from collections.abc import Sequence

import cv2
import numpy as np

from medosjepa.archive.edits import Box
from medosjepa.archive.field_of_view import FieldOfView
from medosjepa.core.indices import evenly_spaced
from medosjepa.video.frames import Pixels

_MIN_SLOPE = 12  # grey levels a pixel, of a stroke's two sides
_MAX_STROKE = 4  # pixels from one side to the other
_MAX_GAP = 13  # pixels between the strokes of one line
_MIN_STROKES = 4  # that a row of pixels crosses, as in a short word
_MIN_DENSITY = 0.1  # strokes a pixel along that row; glints and vessels lie further apart
_TEXT_MARGIN = 5  # pixels around the strokes, for the parts of letters that are not upright
_INSET_SIDES = (0.12, 0.6)  # the least and the most of the picture's side that an inset spans
_DARK_LEVEL = 48  # of 255: a picture is very dark if nine tenths of it are below this


def find_inset(frames: Sequence[Pixels], view: FieldOfView) -> Box | None:
    """A picture in the picture: a corner of two straight, lasting edges, with a change inside.

    Args:
        frames: a stretch of video, cropped to `view.box`.

    Returns:
        Its place, in shares of the crop.
    """
    height, width = view.mask.shape
    found = []  # left, top, right and bottom
    vertical = _straight_lines(view.edges[1].T)
    for left, right, row in _straight_lines(view.edges[0]):
        for top, bottom, column in vertical:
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
    """The first column, last column and row of each horizontal line that could be an inset's side.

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


def find_text(view: FieldOfView) -> list[tuple[int, int, int, int]]:
    """Burnt-in text: rows of thin, bright or dark strokes that stand still. It reads none.

    Each box is left, top, width and height in the crop's pixels. The most strokes come first.
    """
    rising = (view.static_slopes > _MIN_SLOPE).astype(np.uint8)
    falling = (view.static_slopes < -_MIN_SLOPE).astype(np.uint8)
    # A stroke has a rising side near a falling one. A border or a shadow has only one.
    strokes = rising * cv2.dilate(falling, np.ones((1, 2 * _MAX_STROKE + 1), np.uint8))
    lines = cv2.dilate(strokes, np.ones((3, _MAX_GAP), np.uint8))
    height, width = strokes.shape
    found = []
    for x, y, w, h, _ in cv2.connectedComponentsWithStats(lines)[2][1:].tolist():
        inside = strokes[y : y + h, x : x + w]
        crossed = np.sort((inside[:, 1:] > inside[:, :-1]).sum(1))
        # A letter is several rows high, so the third fullest row is judged.
        if len(crossed) >= 3 and crossed[-3] >= max(_MIN_STROKES, _MIN_DENSITY * (w - _MAX_GAP)):
            left = max(x - _TEXT_MARGIN, 0)
            top = max(y - _TEXT_MARGIN, 0)
            right = min(x + w + _TEXT_MARGIN, width)
            bottom = min(y + h + _TEXT_MARGIN, height)
            found.append((crossed.sum(), (left, top, right - left, bottom - top)))
    return [box for _, box in sorted(found, reverse=True)]
