"""Drawing tracked points and their trails over a video's frames."""

from collections import deque

import cv2
import numpy as np

from medosjepa.tracking.tracker import Positions
from medosjepa.video.frames import Pixels

_TRAIL_SECONDS = 1.0
# RGB. Tissue is red, pink and yellow, so these are not.
_COLOURS = [(0, 255, 120), (0, 220, 255), (120, 140, 255), (200, 255, 0), (255, 255, 255)]
_SUBPIXEL_BITS = 4


class Trails:
    """Remembers the last second of each point's path."""

    def __init__(self) -> None:
        self._history: deque[tuple[float, np.ndarray]] = deque()

    def draw(self, pixels: Pixels, time: float, positions: Positions) -> Pixels:
        """A copy of a frame with a dot on each visible point, and a ring on each hidden one."""
        self._history.append((time, np.where(positions.visible[:, None], positions.places, np.nan)))
        while self._history[0][0] < time - _TRAIL_SECONDS:
            self._history.popleft()
        paths = np.stack([places for _, places in self._history], 1)
        canvas = pixels.copy()
        thickness = max(round(min(pixels.shape[:2]) / 400), 1)
        radius = 3 * thickness << _SUBPIXEL_BITS
        for index in np.flatnonzero(np.isfinite(positions.places[:, 0])):
            colour = _COLOURS[index % len(_COLOURS)]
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
