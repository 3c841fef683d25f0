"""The format of a prepared folder, and reading its training copies. See docs/files.md.

A training copy is a folder that holds one source at low resolution. Its frames are split into
parts, each a short MP4 with its own crop and scene mask. A shot is a run of frames within one part
that has no cut, blank frame or missing frame in it.
"""

import functools
import json
import shutil
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from medosjepa.core.constants import PREPARED_MARKER
from medosjepa.core.errors import UserError
from medosjepa.core.storage.files import (
    cannot_write,
    check_format_version,
    is_occupied,
    write_atomically,
)
from medosjepa.video.frames import Pixels

FORMAT_VERSION = 1
SUMMARY_FILE = "summary.json"
TABLE_FILE = "frames.npy"
MASKS_FILE = "masks.npy"
EDIT_SEPARATOR = "_"  # in a copy's name, between its source's key and each of its edits
DELETED_PREFIX = ".deleted-"  # starts the name of a copy that is being deleted
MASK_SIZE = 96  # the side of a stored scene mask, in cells
GOP_FRAMES = 8  # the GOP length of a part, in frames
_MARKER_LOCK = threading.Lock()

Content = TypeVar("Content")

# The frame table has one row for each frame that was kept.
FRAME_TABLE = np.dtype(
    [
        ("number", "<i8"),  # in the source
        ("time", "<f8"),  # in the source, in seconds
        ("shot", "<i4"),  # counted from 0 over the whole copy
        ("part", "<i4"),  # which MP4 holds the frame
        ("offset", "<i2"),  # the frame's index in that MP4
    ]
)


@dataclass(frozen=True)
class CopySummary:
    """A copy's summary.json. It holds neither the source's name nor its container metadata."""

    fingerprint: str
    public_id: str | None  # such as "cholec:6", if the source is named like a public recording
    width: int  # of the source, in pixels
    height: int
    crop: list[int]  # left, top, width, height in the source's pixels, around all its parts
    fps: float  # from the median interval between the source's frames
    frames: int  # those kept
    blank_frames: int  # left out
    repeated_frames: int  # left out
    shots: int
    faults: list[str] = field(default_factory=list)  # warnings, each to follow the source's name

    def save(self, folder: Path) -> None:
        (folder / SUMMARY_FILE).write_text(json.dumps(asdict(self), indent=1), encoding="utf-8")


def part_path(folder: Path, part: int) -> Path:
    return folder / f"{part:06d}.mp4"


@functools.cache
def _import_decord() -> ModuleType:
    """Import decord on first use. An import before CUDA has started is reported to crash."""
    # decord loads its FFmpeg libraries globally, and a PyAV that came later would bind to their
    # symbols instead of its own. A machine that only trains from copies may have no PyAV.
    with suppress(ImportError):
        import av  # noqa: F401
    import decord

    return decord


def source_key(copy_name: str) -> str:
    """The part of a copy's name that all versions of one source share."""
    return copy_name.partition(EDIT_SEPARATOR)[0]


def fingerprint_in(copy_name: str) -> str:
    """The fingerprint of a copy's source, which a frame folder's copies at all rates share."""
    return source_key(copy_name).partition("-")[0]


class PreparedCopy:
    """One source's training copy. It keeps no file open, so it can be sent to a loader worker."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        summary = self.read_json(SUMMARY_FILE, CopySummary)
        if summary is None:
            raise self._damage_error()
        self.summary = summary

    def read_json(self, name: str, kind: Callable[..., Content]) -> Content | None:
        """One of the copy's JSON files as a dataclass, or None if it has no such file."""
        try:
            return kind(**json.loads((self.folder / name).read_bytes()))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError) as error:
            raise self._damage_error() from error

    def table(self) -> NDArray[np.void]:
        """The frame table: (kept frames,) rows of `FRAME_TABLE`, memory-mapped."""
        return self.load_array(TABLE_FILE)

    def mask(self, part: int) -> NDArray[np.uint8]:
        """The scene mask of one part.

        Returns:
            (MASK_SIZE, MASK_SIZE), to be stretched over the part's frames. It is 1 on the scene,
            and 0 on the scope's surround and on overlays.
        """
        return np.unpackbits(self.load_array(MASKS_FILE)[part], axis=-1)

    def read(self, part: int, offsets: Sequence[int]) -> Pixels:
        """Decode frames of one part.

        Args:
            offsets: N frame indices within the part, as in the table's "offset" column.

        Returns:
            (N, H, W, 3), uint8 RGB. H and W may differ from part to part.
        """
        decord = _import_decord()
        try:
            # The reader is not kept, because an idle one goes on decoding and fills memory. Parts
            # are short, so opening one is cheap.
            reader = decord.VideoReader(str(part_path(self.folder, part).absolute()), num_threads=1)
            return reader.get_batch(list(offsets)).asnumpy()
        except (RuntimeError, IndexError, decord.DECORDError) as error:
            raise self._damage_error() from error

    def load_array(self, name: str) -> np.ndarray:
        try:
            return np.load(self.folder / name, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise self._damage_error() from error

    def _damage_error(self) -> UserError:
        return UserError(
            f"The training copy {self.folder} is damaged. Delete that folder and prepare again."
        )


def check_prepared_folder(folder: Path) -> None:
    """Refuse `folder` as a place for copies, if it holds something else."""
    # Another command writes the marker before its first copy, so the marker is looked for last.
    if is_occupied(folder):
        if not (folder / PREPARED_MARKER).is_file():
            raise UserError(
                f"{folder} exists and is not a prepared folder. Choose a new or empty one."
            )
        _check_marker(folder / PREPARED_MARKER)


def mark_prepared_folder(folder: Path) -> None:
    """Write the marker. This waits for the first copy, so that a failed command leaves none."""
    marker = folder / PREPARED_MARKER
    with _MARKER_LOCK:  # a process has one temporary name for the marker
        try:
            if not marker.is_file():
                write_atomically(marker, json.dumps({"format_version": FORMAT_VERSION}).encode())
        except UserError:
            if not marker.is_file():  # else a process with the same ID on another machine was first
                raise


def copy_names(folder: Path) -> list[str]:
    """The sorted names of the folders in a prepared folder, which need not exist."""
    return sorted(path.name for path in folder.glob("[!.]*/"))


def delete_copy(folder: Path) -> None:
    # It is hidden first, so that no command finds half of a copy.
    hidden = folder.with_name(DELETED_PREFIX + folder.name.removeprefix(DELETED_PREFIX))
    try:
        with suppress(FileNotFoundError):  # another command is deleting it too
            folder.rename(hidden)
            shutil.rmtree(hidden)
    except OSError as error:
        raise cannot_write(folder, error) from error


def open_prepared_folder(folder: Path) -> list[PreparedCopy]:
    """The finished training copies in a prepared folder, sorted by their folders' names."""
    _check_marker(folder / PREPARED_MARKER)
    children = (folder / name for name in copy_names(folder))
    return [PreparedCopy(child) for child in children if (child / TABLE_FILE).exists()]


def _check_marker(marker: Path) -> None:
    try:
        version = int(json.loads(marker.read_bytes())["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{marker} is damaged. Prepare the videos into a new folder.") from error
    check_format_version(marker.parent, version, FORMAT_VERSION)
