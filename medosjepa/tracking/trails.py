"""Drawing tracked points and their trails over a video's frames."""

from collections import deque
from collections.abc import Iterable, Iterator

import cv2
import numpy as np

from medosjepa.motion.video_flow import Conceal
from medosjepa.tracking.tracker import Positions
from medosjepa.video.frames import Frame, Pixels, Size

TRAIL_SECONDS = 1.0
# RGB. Tissue is red, pink and yellow, so these are not.
_COLOURS = [(0, 255, 120), (0, 220, 255), (120, 140, 255), (200, 255, 0), (255, 255, 255)]
_SUBPIXEL_BITS = 4


def colour_of(index: int) -> tuple[int, int, int]:
    return _COLOURS[index % len(_COLOURS)]


def with_trails(
    tracks: Iterable[tuple[Frame, Positions]], size: Size, conceal: Conceal
) -> Iterator[tuple[float, Pixels]]:
    """Each frame's time, and its pixels at `size` with the last second of each point's path."""
    history: deque[tuple[float, np.ndarray]] = deque()
    for frame, positions in tracks:
        history.append((frame.time, np.where(positions.visible[:, None], positions.places, np.nan)))
        while history[0][0] < frame.time - TRAIL_SECONDS:
            history.popleft()
        paths = np.stack([places for _, places in history], 1)
        pixels = conceal(frame.pixels(size), frame.time, frame.number)
        yield frame.time, _draw(pixels, positions, paths)


def _draw(pixels: Pixels, positions: Positions, paths: np.ndarray) -> Pixels:
    """A copy with the (N, T, 2) `paths`, a dot on each visible point and a ring on each hidden."""
    canvas = pixels.copy()
    thickness = max(round(min(pixels.shape[:2]) / 400), 1)
    radius = 3 * thickness << _SUBPIXEL_BITS
    for index in np.flatnonzero(np.isfinite(positions.places[:, 0])):
        colour = colour_of(int(index))
        # A trail begins anew after its point was hidden.
        gaps = np.flatnonzero(np.isnan(paths[index, :, 0]))
        path = _fixed_point(paths[index, gaps.max(initial=-1) + 1 :])
        if len(path) > 1:
            cv2.polylines(canvas, [path], False, colour, thickness, cv2.LINE_AA, _SUBPIXEL_BITS)
        centre = _fixed_point(positions.places[index]).tolist()
        outline = cv2.FILLED if positions.visible[index] else thickness
        cv2.circle(canvas, centre, radius, colour, outline, cv2.LINE_AA, _SUBPIXEL_BITS)
    return canvas


def _fixed_point(places: np.ndarray) -> np.ndarray:
    return np.rint(places * 2**_SUBPIXEL_BITS).astype(np.int32)
