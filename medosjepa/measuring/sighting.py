"""What each frame shows: its instruments, how their tips have moved, and how the camera has.

A place is the complex number x + iy, in heights of the picture and from its top left corner. So
nothing after this step depends on the video's size.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch

from medosjepa.archive.field_of_view import lit_area
from medosjepa.mcjepa.flow.own_motion import fit_camera
from medosjepa.measuring.splitting import AREA, Instrument, split_instruments
from medosjepa.segmenter.masks import Judged, Still, steady_chances
from medosjepa.segmenter.model import Segmenter
from medosjepa.video.frames import Frame, resize_pixels

SIDES = ("left", "right", "top", "bottom")
FRAME = np.dtype(
    [
        ("number", "i8"),
        ("time", "f8"),  # in seconds, and NaN for an unrelated picture
        ("size", "i4", 2),  # width and height, in pixels
        ("follows", "?"),  # whether the frame before is recent enough to be linked
        ("is_cut", "?"),  # whether that frame shows another view
        ("camera", "c8", 3),  # since then, the tissue at x + iy has moved by camera @ (x, y, 1)
    ]
)
SIGHTING = np.dtype(
    [
        ("number", "i8"),  # of its frame
        ("tip", "c8"),
        ("entry", "c8"),
        ("moved", "c8"),  # the tip's flow from the frame before
        ("doubt", "f4"),  # the share of the tip's pixels that this flow does not explain
        ("box", "f4", 4),  # left, top, width and height, in shares of the picture
        ("side", "u1"),  # an index into SIDES
        ("confidence", "f4"),
    ]
)
_MIN_CONFIDENCE = 0.1
_MIN_EXPLAINED = 0.5  # of the picture, by the flow. With less there was a cut
_TIP_REACH = 0.05  # heights around a tip, whose flow is the tip's
_CAMERA_SECONDS = 1.0  # the flow is scaled to this interval, so that the fit is alike at any rate


class Sightings(NamedTuple):
    frames: np.ndarray  # (frames,) of FRAME
    seen: np.ndarray  # (sightings,) of SIGHTING, in the order of their frames


def sight_instruments(
    segmenter: Segmenter, classes: Sequence[int], frames: Iterable[Frame]
) -> Sightings:
    """Look at frames in their order. `classes` are the indices of the segmenter's instruments."""
    waiting: deque[int] = deque()

    def stills() -> Iterable[Still]:
        for frame in frames:
            waiting.append(frame.number)
            yield Still(frame.pixels(segmenter.size[::-1]), frame.size, frame.time)

    frame_rows: list[tuple] = []
    seen_rows = []
    for judged in steady_chances(segmenter, stills()):
        number = waiting.popleft()
        seconds = judged.still.time - frame_rows[-1][1] if frame_rows else math.nan
        frame, seen = _sight(judged, classes, seconds)
        frame_rows.append((number, *frame))
        seen_rows += [(number, *each) for each in seen]
    return Sightings(np.array(frame_rows, FRAME), np.array(seen_rows, SIGHTING))


def _sight(judged: Judged, classes: Sequence[int], seconds: float) -> tuple[tuple, list[tuple]]:
    """The rows of one frame and of its instruments, without the frame's number."""
    still, chances, link = judged
    aspect = still.size[0] / still.size[1]
    height = min(max(round(math.sqrt(AREA / aspect)), 16), 1024)
    size = (AREA // height, height)
    view = lit_area([resize_pixels(still.pixels, size)])
    on_instrument = cv2.resize(chances[0, list(classes)].sum(0).cpu().numpy(), size).clip(0, 1)
    # The flow's x and y, and 1 where it is in doubt.
    motion: np.ndarray = np.zeros((*view.shape, 3))
    camera = np.zeros(3, complex)
    is_cut = link is not None and link.is_trusted.mean() < _MIN_EXPLAINED
    if link and not is_cut:
        forwards = -link.flow * (aspect, 1) / link.flow.shape[1::-1]
        motion = cv2.resize(np.dstack([forwards, ~link.is_trusted]), size)
        camera = _camera(forwards, view & (on_instrument < 0.5), aspect, seconds)
    seen = [
        _row(each, motion, view, aspect)
        for each in split_instruments(on_instrument, view)
        if each.confidence >= _MIN_CONFIDENCE
    ]
    return (still.time, still.size, link is not None, is_cut, camera), seen


def _camera(flow: np.ndarray, tissue: np.ndarray, aspect: float, seconds: float) -> np.ndarray:
    """FRAME's `camera`, from a flow (h, w, 2) in heights, and a mask of any size."""
    rows, columns = flow.shape[:2]
    # An instrument's flow spills over its outline, and so does the surround's stillness.
    mask = cv2.erode(cv2.resize(tissue.astype(np.uint8), (columns, rows)), np.ones((7, 7)))
    scale = rows * _CAMERA_SECONDS / seconds
    vectors = torch.from_numpy(flow * scale).permute(2, 0, 1)[None]
    fit = fit_camera(vectors, torch.from_numpy(mask)[None, None].float())[0][0].numpy() / scale
    # That fit takes a pixel's column and row over the number of columns, less a half.
    offset = 0.5 / columns + 0.5
    to_fit = np.array([[1 / aspect, 0, -offset], [0, rows / columns, -offset], [0, 0, 1]])
    return (fit[0] + 1j * fit[1]) @ to_fit


def _row(instrument: Instrument, motion: np.ndarray, view: np.ndarray, aspect: float) -> tuple:
    mask, tip, entry, confidence = instrument
    size = np.array(mask.shape[::-1])
    distances = np.linalg.norm(np.argwhere(mask)[:, ::-1] - tip, axis=1) / size[1]
    weights = np.exp(-((distances / _TIP_REACH) ** 2) / 2) + 1e-9
    dx, dy, doubt = np.average(motion[mask], 0, weights)
    box = np.array(cv2.boundingRect(mask.astype(np.uint8))) / np.tile(size, 2)
    corner, extent = np.reshape(cv2.boundingRect((view | mask).astype(np.uint8)), (2, 2))
    x, y = (entry + 0.5 - corner) / extent
    side = np.argmin([x, 1 - x, y, 1 - y])
    places = (complex(*(each + 0.5) / size * (aspect, 1)) for each in (tip, entry))
    return *places, complex(dx, dy), doubt, box, side, confidence
