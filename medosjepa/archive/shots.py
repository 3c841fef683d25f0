"""Shot boundary detection, and the tests for blank and repeated frames."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from medosjepa.archive.field_of_view import Mask
from medosjepa.video.frames import Pixels

_THUMBNAIL_SIDE = 32  # pixels; cuts are found on thumbnails of this size
_MEDIAN_RADIUS = 4  # a change is compared with the median over this many frames on each side


def is_blank(pixels: Pixels) -> bool:
    """Whether the middle is black or one flat colour, as when the scope is out of the body.

    Args:
        pixels: (H, W, 3), uint8.
    """
    height, width = pixels.shape[:2]
    middle = pixels[height // 6 : -height // 6 : 4, width // 6 : -width // 6 : 4]
    # Most frames are far from blank, which a few of their pixels show.
    glance = np.sort(middle[::4, ::4, 0], axis=None)
    if glance[-1 - len(glance) // 4] > int(glance[len(glance) // 4]) + 12:
        return False
    ordered = np.sort(middle.reshape(-1, 3), axis=0, kind="stable")
    # Each channel's extremes are ignored, so that a caption such as "no signal" is still blank.
    outliers = len(ordered) // 12
    low = ordered[outliers]
    high = ordered[-1 - outliers]
    return bool(high.max() < 12 or (high - low).max() < 4)


def is_repeat(pixels: Pixels, previous: Pixels) -> bool:
    """Whether two (H, W, 3) uint8 frames are equal but for compression noise."""
    if pixels.shape != previous.shape:
        return False
    # A few rows are enough to tell most frames apart.
    if any(cv2.norm(pixels[::step], previous[::step], cv2.NORM_INF) > 8 for step in (16, 1)):
        return False
    return bool(max(cv2.mean(cv2.absdiff(pixels, previous))) < 0.25)


def find_cuts(frames: Sequence[Pixels], scene: Mask) -> NDArray[np.bool_]:
    """Detect hard cuts: a change far above those around it, or two unrelated images.

    The thresholds favour cuts. A missed cut trains the flow on unrelated images, while a false one
    only loses a training pair.

    Args:
        frames: N consecutive frames, each (H, W, 3), uint8.
        scene: (H, W), True on the pixels to compare. If it is nearly empty, all are compared.

    Returns:
        (N - 1,), True at i if there is a cut between frames i and i + 1.
    """
    if len(frames) < 2:
        return np.zeros(0, bool)
    size = (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
    compared = cv2.resize(scene.astype(np.float32), size, interpolation=cv2.INTER_AREA) > 0.5
    if compared.mean() < 0.1:
        compared[:] = True
    # Area averaging is far faster at a whole ratio, so frames first go to twice the size.
    intermediate = (cv2.resize(frame, (2 * _THUMBNAIL_SIDE,) * 2) for frame in frames)
    thumbnails = np.stack(
        [cv2.resize(frame, size, interpolation=cv2.INTER_AREA) for frame in intermediate]
    )
    values = thumbnails.reshape(len(frames), -1, 3).compress(compared.ravel(), 1)
    values = np.ascontiguousarray(values.transpose(0, 2, 1), np.float32)  # (N, 3, pixels)
    change = np.abs(np.diff(values, axis=0)).mean((1, 2))  # (N - 1,), in grey levels
    padded = np.pad(change, _MEDIAN_RADIUS, mode="reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, 2 * _MEDIAN_RADIUS + 1)
    local_median = np.median(windows, 1)
    sudden = change > 2.5 * local_median + 4

    # At one frame a second every change is large, and none stands out. A cut then shows only as a
    # low normalised cross-correlation between the two frames.
    normalised = (values - values.mean(2, keepdims=True)).reshape(len(frames), -1)
    normalised /= np.linalg.norm(normalised, axis=1, keepdims=True) + 1e-6
    correlation = (normalised[1:] * normalised[:-1]).sum(1)
    return sudden | (correlation < 0.4)
