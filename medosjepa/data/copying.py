"""Reading a source once, in order, into its small training copy."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from medosjepa.data import prepared
from medosjepa.data.continuity import find_cuts, is_blank, is_repeat
from medosjepa.data.field_of_view import find_field_of_view
from medosjepa.data.frames import Frame, Pixels, Size, Source, UnreadableSource
from medosjepa.data.identity import fingerprint, public_id
from medosjepa.data.pictures import PictureSequence
from medosjepa.data.prepared import CopySummary, PreparedCopy
from medosjepa.data.video_writer import write_video
from medosjepa.files import ensure_folder

SHORT_SIDE = 256
_LONG_SIDE = 1024
_SMALLEST_SIDE = 32
PART_FRAMES = 384
# A closed GOP of 8 without B-frames: decord seeks it exactly, and decodes little to do so.
_ENCODER = {
    "preset": "veryfast",
    "crf": "18",
    "x264-params": "keyint=8:min-keyint=8:scenecut=0:bframes=0:threads=1:cabac=0",
}


def ensure_copy(
    source: Source, root: Path, on_frame: Callable[[], None], warn: Callable[[str], None]
) -> tuple[PreparedCopy, bool]:
    """The source's copy under `root`, and whether it had to be made. Commands may share `root`."""
    identity = fingerprint(source)
    rate = f"-{source.fps:g}fps" if isinstance(source, PictureSequence) else ""
    folder = root / f"{identity}{rate}"

    def fill(partial: Path) -> None:
        writer = _CopyWriter(partial, source.name)
        writer.copy(source.frames(warn), on_frame)
        writer.finish(identity).save(partial)

    made = ensure_folder(folder, fill)
    return PreparedCopy(folder), made


@dataclass(frozen=True)
class _Kept:
    number: int
    time: float
    pixels: Pixels
    follows: bool  # no hole or blank frame lies between it and the kept frame before


class _CopyWriter:
    """Buffers one part at a time. Each gets its own crop and mask, as both drift over an hour."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self._buffer: list[_Kept] = []
        self._size: Size = (0, 0)
        self._tables: list[np.ndarray] = []
        self._masks: list[np.ndarray] = []
        self._corners: list[np.ndarray] = []
        self._intervals: list[float] = []
        self._blank = self._repeated = self._shots = 0

    def copy(self, frames: Iterable[Frame], on_frame: Callable[[], None]) -> None:
        previous: Frame | None = None
        unbroken = False
        for frame in frames:
            on_frame()
            if previous is not None:
                self._intervals.append(
                    (frame.time - previous.time) / (frame.number - previous.number)
                )
                unbroken &= frame.number == previous.number + 1
            previous = frame
            pixels = frame.pixels(self._copy_size(frame.size))
            if is_blank(pixels):
                self._blank += 1
                unbroken = False
            elif unbroken and is_repeat(pixels, self._buffer[-1].pixels):
                self._repeated += 1
            else:
                if len(self._buffer) == PART_FRAMES or frame.size != self._size:
                    self._write_part()
                self._size = frame.size
                self._buffer.append(_Kept(frame.number, frame.time, pixels, unbroken))
                unbroken = True
        self._write_part()

    def finish(self, identity: str) -> CopySummary:
        if not self._tables:
            raise UnreadableSource(self._name, "all its frames are blank", "Leave it out.")
        table = np.concatenate(self._tables)
        np.save(self._folder / prepared.TABLE_FILE, table)
        np.save(self._folder / prepared.MASKS_FILE, np.stack(self._masks))
        left, top = np.min(self._corners, 0)[:2]
        right, bottom = np.max(self._corners, 0)[2:]
        return CopySummary(
            fingerprint=identity,
            public_id=public_id(self._name),
            width=self._size[0],
            height=self._size[1],
            crop=[round(value) for value in (left, top, right - left, bottom - top)],
            fps=round(1 / max(float(np.median(self._intervals or [1])), 1e-6), 3),
            frames=len(table),
            blank_frames=self._blank,
            repeated_frames=self._repeated,
            shots=self._shots,
        )

    def _copy_size(self, size: Size) -> Size:
        scale = min(1, SHORT_SIDE / min(size), _LONG_SIDE / max(size))
        width, height = (2 * round(side * scale / 2) for side in size)
        if min(width, height) < _SMALLEST_SIDE:
            reason = f"{size[0]}x{size[1]} is too small or too narrow to learn from"
            raise UnreadableSource(self._name, reason, "Leave it out.")
        return width, height

    def _write_part(self) -> None:
        kept, self._buffer = self._buffer, []
        if not kept:
            return
        view = find_field_of_view([frame.pixels for frame in kept])
        left, top, width, height = view.box
        cropped = [frame.pixels[top : top + height, left : left + width] for frame in kept]
        part = len(self._tables)
        # The true times are in the table, so the file's own rate means nothing.
        write_video(prepared.part_path(self._folder, part), cropped, 25, _ENCODER)

        follows = np.array([frame.follows for frame in kept[1:]], bool)
        breaks = find_cuts(cropped, view.mask) | ~follows
        table = np.zeros(len(kept), prepared.FRAME_TABLE)
        table["number"] = [frame.number for frame in kept]
        table["time"] = [frame.time for frame in kept]
        table["shot"] = self._shots + np.concatenate([[0], np.cumsum(breaks)])
        table["part"], table["offset"] = part, np.arange(len(kept))
        self._tables.append(table)
        self._shots = int(table["shot"][-1]) + 1

        mask_size = (prepared.MASK_SIZE, prepared.MASK_SIZE)
        share = cv2.resize(view.mask.astype(np.float32), mask_size, interpolation=cv2.INTER_AREA)
        self._masks.append(np.packbits(share > 0.9, axis=-1))
        to_source = np.tile(np.divide(self._size, kept[0].pixels.shape[1::-1]), 2)
        self._corners.append(np.array([left, top, left + width, top + height]) * to_source)
