"""Stereo recordings, which hold both eyes in each frame: detecting them, and taking one eye."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

import cv2
import numpy as np

from medosjepa.video.frames import Frame, Pixels, Size, Source, resize_pixels

# How many eyes lie across and down a frame. The left eye is the first.
EYES = {"plain": (1, 1), "side-by-side": (2, 1), "top-bottom": (1, 2)}
_DECIDING_LEAD = 2  # a layout wins once it leads the vote by this many frames
_EYE_SIDE = 96  # pixels; the two halves are compared at this size
_TILE = 18  # pixels a side, of the 4 x 4 tiles that are looked for in the other half
_MAX_DISPARITY = 12  # pixels, sideways
_MAX_MISALIGNMENT = 2  # pixels, up or down
_MIN_LIKENESS = 0.65  # the correlation of the two halves, blurred too much to show disparity
_MIN_CORRELATION = 0.45  # of a tile with its best match; in a plain picture it is about 0.25
_MAX_MISMATCH = 0.65  # the ratio of 1 - correlation to that of a match by chance


def eye_size(size: Size, layout: str) -> Size:
    """The display size of one eye. Eyes that were squeezed into one frame are stretched."""
    width, height = size
    if layout == "side-by-side" and width >= 2 * height:
        return width // 2, height
    if layout == "top-bottom" and width <= height:
        return width, max(height // 2, 1)
    return size


def with_both_eyes(size: Size, layout: str) -> Size:
    """The size of a whole frame whose eyes each have this size."""
    across, down = EYES[layout]
    return across * size[0], down * size[1]


def left_eye(frame: Frame, layout: str) -> Frame:
    """The frame's left or top eye, in its true shape. A plain frame is its own."""
    if layout == "plain":
        return frame
    own_size = eye_size(frame.size, layout)
    across, down = EYES[layout]

    def pixels(size: Size | None) -> Pixels:
        # At the eye's own size, it is cut out before it is stretched.
        both = frame.pixels(
            frame.size if size == own_size else size and with_both_eyes(size, layout)
        )
        eye = both[: max(both.shape[0] // down, 1), : max(both.shape[1] // across, 1)]
        # A slice would keep the other eye in memory.
        return resize_pixels(np.ascontiguousarray(eye), size or own_size)

    return replace(frame, size=own_size, pixels=pixels)


def boxes_in_eye(boxes: np.ndarray, layout: str) -> np.ndarray:
    """Boxes as shares of the left eye, from shares of the whole frame.

    Args:
        boxes: (..., 4): left, top, width and height.

    Returns:
        (..., 4). A box whose middle lies in the other eye is NaN.
    """
    if layout == "plain":
        return boxes
    scaled = boxes * np.tile(EYES[layout], 2).astype(boxes.dtype)
    middles = scaled[..., :2] + scaled[..., 2:] / 2
    scaled[(middles > 1).any(-1)] = np.nan
    return scaled


def warn_of_guess(source: Source, warn: Callable[[str], None]) -> None:
    """Say that a source was taken for stereo, if it was, since the guess may be wrong."""
    if source.viewing.layout == "auto" and (layout := source.picture.layout) != "plain":
        warn(
            f"{source.name} is taken for {layout} stereo, and only the left eye is used. "
            "--layout plain keeps the whole picture."
        )


def guess_layout(frames: Iterable[Pixels]) -> str:
    """The key of `EYES` that fits most frames, each (H, W, 3) uint8. It reads as few as it can."""
    votes: Counter[str] = Counter()
    for pixels in frames:
        layout = _layout_of(pixels)
        votes[layout] += 1
        if 2 * votes[layout] - votes.total() >= _DECIDING_LEAD:
            return layout
    return next((layout for layout in votes if 2 * votes[layout] > votes.total()), "plain")


def _layout_of(pixels: Pixels) -> str:
    if _halves_match(pixels, axis=1):
        return "side-by-side"
    return "top-bottom" if _halves_match(pixels, axis=0) else "plain"


def _halves_match(pixels: Pixels, axis: int) -> bool:
    """Whether the halves look alike, and most tiles of one are in the other at some disparity."""
    size = (_EYE_SIDE * (1 + axis), _EYE_SIDE * (2 - axis))
    grey = cv2.resize(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_AREA)
    outlines = [
        cv2.resize(h, (8, 8), interpolation=cv2.INTER_AREA) for h in np.split(grey, 2, axis)
    ]
    if cv2.matchTemplate(outlines[0], outlines[1], cv2.TM_CCOEFF_NORMED)[0, 0] < _MIN_LIKENESS:
        return False
    # The mixed derivative is blind to horizontal and vertical lines, which borders and colour bars
    # share between their halves.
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
            if score < _MIN_CORRELATION or not (
                1 - score < _MAX_MISMATCH * (1 - best_match(tile, starts[index - 2], left))
            ):
                misses += 1
            if 2 * misses >= len(starts) ** 2:
                return False
    return True
