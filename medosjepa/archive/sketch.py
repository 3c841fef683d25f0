"""A copy's sketch: what the review page shows of it, gathered while its frames are at hand.

It is made from the cropped and masked frames, so it reveals nothing that the copy does not hold.
"""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np

from medosjepa.archive.detectors import find_text
from medosjepa.archive.edits import Box
from medosjepa.archive.field_of_view import FieldOfView
from medosjepa.archive.store import PreparedCopy
from medosjepa.core.indices import evenly_spaced
from medosjepa.video.frames import Pixels, sample_interval

NOTES_FILE = "notes.json"
SKETCH_FILE = "sketch.json"
COLOURS_FILE = "colours.npy"
STRIP_FRAMES = 6  # thumbnails of each video
_THUMBNAIL_WIDTH = 168  # pixels, as wide as the page shows a frame
_MAX_TEXTS = 6  # of each video; the largest are kept
# A colour histogram has 8 bins of hue, 4 of saturation and 3 of brightness.
COLOUR_BINS = [8, 4, 3]
COLOUR_TABLE = np.dtype([("row", "<i8"), ("histogram", "u1", int(np.prod(COLOUR_BINS)))])


@dataclass(frozen=True)
class Notes:
    """What was found while a copy was made. A copy from an earlier release has the defaults."""

    layout: str = "plain"  # of the source; the copy of a stereo one holds its left eye
    hdr: str | None = None  # "pq" or "hlg", if the source was tone-mapped
    excluded_frames: int = 0
    warnings: list[str] = field(default_factory=list)  # each worded to follow the source's name

    def save(self, folder: Path) -> None:
        (folder / NOTES_FILE).write_text(json.dumps(vars(self)), encoding="utf-8")


def notes_of(copy: PreparedCopy) -> Notes:
    return copy.read_json(NOTES_FILE, Notes) or Notes()


@dataclass(frozen=True)
class Sketch:
    """Pictures of a copy or of one part. Each is a JPEG in base64, with its time in seconds."""

    strip: list[tuple[float, str]]
    texts: list[tuple[float, str, list[float]]]  # with its `Box` in the source's picture


def sketch_of(copy: PreparedCopy) -> Sketch | None:
    return copy.read_json(SKETCH_FILE, Sketch)


def sketch_part(
    frames: Sequence[Pixels], times: Sequence[float], view: FieldOfView, crop: Box
) -> Sketch:
    """The sketch of one part.

    Args:
        frames: each (H, W, 3) uint8, cropped to `view.box`.
        crop: where they lie in the source's picture.
    """
    shown = evenly_spaced(len(frames), STRIP_FRAMES)
    strip = [(times[index], _encoded(thumbnail(frames[index]))) for index in shown]
    middle = len(frames) // 2
    height, width = view.mask.shape
    texts = []
    for x, y, w, h in find_text(view)[:_MAX_TEXTS]:
        box = Box(x / width, y / height, w / width, h / height).within(crop)
        texts.append((times[middle], _encoded(frames[middle][y : y + h, x : x + w]), list(box)))
    return Sketch(strip, texts)


def save_sketch(folder: Path, parts: Sequence[Sketch]) -> None:
    """Join the parts' sketches. Text that stays in its place is listed once."""
    thumbnails = [each for part in parts for each in part.strip]
    strip = [thumbnails[index] for index in evenly_spaced(len(thumbnails), STRIP_FRAMES)]
    places: list[list[tuple[float, str, list[float]]]] = []  # the finds at each place
    for text in (each for part in parts for each in part.texts):
        same = next((place for place in places if _overlap(place[0][2], text[2]) > 0.5), None)
        if same is None:
            places.append([text])
        else:
            same.append(text)
    # Real text is found in most parts, and tissue that lies still in only a few.
    places.sort(key=len, reverse=True)
    texts = [max(place, key=lambda text: text[2][2] * text[2][3]) for place in places[:_MAX_TEXTS]]
    (folder / SKETCH_FILE).write_text(json.dumps(vars(Sketch(strip, texts))), encoding="utf-8")


def colour_table(frames: Sequence[Pixels], times: Sequence[float]) -> np.ndarray:
    """Rows of `COLOUR_TABLE` for the first frame of each second.

    A histogram holds 255 times the roots of its bins' shares, so the Euclidean distance between two
    is proportional to the Hellinger distance.
    """
    rows = np.unique([sample_interval(time, 1) for time in times], return_index=True)[1]
    table = np.zeros(len(rows), COLOUR_TABLE)
    table["row"] = rows
    for histogram, row in zip(table["histogram"], rows, strict=True):
        height, width = frames[row].shape[:2]
        # The middle is free of the scope's surround, which differs from tower to tower.
        middle = frames[row][height // 8 : -height // 8, width // 5 : -width // 5]
        hsv = cv2.cvtColor(cv2.resize(middle, (32, 32)), cv2.COLOR_RGB2HSV_FULL)
        hsv[..., 0] += 16  # it wraps around, and puts red in the middle of a bin
        counts = cv2.calcHist([hsv], [0, 1, 2], None, COLOUR_BINS, [0, 256] * 3).ravel()
        histogram[:] = np.rint(255 * np.sqrt(counts / counts.sum()))
    return table


def thumbnail(pixels: Pixels) -> Pixels:
    height, width = pixels.shape[:2]
    scale = min(1, _THUMBNAIL_WIDTH / width)
    return np.asarray(cv2.resize(pixels, (round(scale * width), max(round(scale * height), 1))))


def _encoded(pixels: Pixels) -> str:
    quality = [cv2.IMWRITE_JPEG_QUALITY, 75]
    jpeg = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), quality)[1]
    return base64.b64encode(jpeg.tobytes()).decode()


def _overlap(one: Sequence[float], other: Sequence[float]) -> float:
    """The share of the smaller of two boxes that lies in the larger."""
    width, height = (
        max(min(one[i] + one[i + 2], other[i] + other[i + 2]) - max(one[i], other[i]), 0)
        for i in (0, 1)
    )
    return width * height / min(one[2] * one[3], other[2] * other[3])
