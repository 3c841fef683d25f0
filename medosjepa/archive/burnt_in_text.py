"""Finding burnt-in text: rows of thin, bright or dark strokes that stand still. It reads none."""

import cv2
import numpy as np

from medosjepa.archive.field_of_view import FieldOfView

_MIN_SLOPE = 12  # grey levels a pixel, of a stroke's two sides
_MAX_STROKE = 4  # pixels from one side to the other
_MAX_GAP = 13  # pixels between the strokes of one line
_MIN_STROKES = 4  # that a row of pixels crosses, as in a short word
_MIN_DENSITY = 0.1  # strokes a pixel along that row; glints and vessels lie further apart
_MARGIN = 5  # pixels around the strokes, for the parts of letters that are not upright


def find_text(view: FieldOfView) -> list[tuple[int, int, int, int]]:
    """Boxes of left, top, width and height in the crop's pixels. The most strokes come first."""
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
            left = max(x - _MARGIN, 0)
            top = max(y - _MARGIN, 0)
            right = min(x + w + _MARGIN, width)
            bottom = min(y + h + _MARGIN, height)
            found.append((crossed.sum(), (left, top, right - left, bottom - top)))
    return [box for _, box in sorted(found, reverse=True)]
