"""Transcoding a source into its training copy: small, cropped, and quick to seek in.

The source is decoded once, in order. Excluded, blank and repeated frames are dropped, and the rest
are masked and written in parts, in the format that `store` reads.
"""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from medosjepa.archive import store
from medosjepa.archive.edits import Box, Edits
from medosjepa.archive.field_of_view import Mask
from medosjepa.archive.parts import KeptFrame, Part, write_part
from medosjepa.archive.recording import Recording
from medosjepa.archive.shots import is_blank, is_repeat
from medosjepa.archive.sketch import COLOURS_FILE, Notes, save_sketch
from medosjepa.archive.store import CopySummary
from medosjepa.core.indices import evenly_spaced
from medosjepa.video.fingerprint import public_id
from medosjepa.video.frames import Frame, Pixels, Size, Source, UnreadableSource
from medosjepa.video.stereo import EYES, eye_size, guess_layout, with_both_eyes

SHORT_SIDE = 256  # pixels; the most that a copy's short side has, before cropping
_MAX_LONG_SIDE = 1024  # pixels; the same for its long side
_MIN_SIDE = 32  # pixels; a source whose copy would have a shorter side is refused
PART_FRAMES = 384  # the most frames in one part
_MAX_PENDING_PARTS = 6  # parts being encoded while the next is read; each holds its raw frames


class NothingToCopy(UnreadableSource):
    """Every frame of the source is blank or excluded."""

    def __init__(self, name: str, blank_frames: int, excluded_frames: int) -> None:
        kinds = [("blank", blank_frames), ("excluded", excluded_frames)]
        causes = " or ".join(word for word, count in kinds if count) or "unreadable"
        super().__init__(name, f"all its frames are {causes}", "Leave it out.")
        self.counts = (blank_frames, excluded_frames)


def copy_size(size: Size) -> Size:
    """The size of a frame in the copy: never scaled up, and with even sides for H.264."""
    scale = min(1, SHORT_SIDE / max(min(size), 1), _MAX_LONG_SIDE / max(*size, 1))
    return 2 * round(size[0] * scale / 2), 2 * round(size[1] * scale / 2)


def write_copy(
    folder: Path,
    source: Source,
    source_hash: str,
    edits: Edits,
    on_frame: Callable[[], None],
    warn: Callable[[str], None],
    threads: int,
) -> None:
    """Fill an empty folder with a source's copy.

    Args:
        on_frame: called for each frame that is read.
        warn: gets a frame folder's damage. A video's is stored in the copy's summary.
        threads: how many decode the source, and how many encode its parts.
    """
    recording = Recording(source, edits, SHORT_SIDE)
    with ThreadPoolExecutor(threads) as executor:
        writer = _CopyWriter(folder, recording, executor, threads - 1)
        with closing(recording.frames(warn, threads)) as frames:
            writer.copy(frames, on_frame)
    writer.finish(source_hash)


def has_usable_frame(source: Source, edits: Edits) -> bool:
    """Whether a copy of the source would hold a frame. It reads no further than the first."""
    recording = Recording(source, edits, SHORT_SIDE)
    with closing(recording.frames(lambda _: None, 1)) as frames:
        allowed = (frame for frame in frames if not edits.excludes(frame))
        return any(not is_blank(_picture(frame, recording)) for frame in allowed)


def _picture(frame: Frame, recording: Recording) -> Pixels:
    """The frame as its copy shows it before cropping: one eye, scaled down and masked."""
    width, height = copy_size(eye_size(frame.size, recording.layout))
    if min(width, height) < _MIN_SIDE:
        reason = f"{frame.size[0]}x{frame.size[1]} is too small or too narrow to learn from"
        raise UnreadableSource(recording.source.name, reason, "Leave it out.")
    size = with_both_eyes((width, height), recording.layout)
    pixels = frame.pixels(size)
    if recording.edits.masks:
        pixels = pixels.copy()  # they may be the decoder's own
    for box in recording.edits.masks:
        pixels[box.covered(size)] = 0
    # A slice would keep the other eye in memory.
    return np.ascontiguousarray(pixels[:height, :width])


class _CopyWriter:
    """The writer of one copy. It buffers a part at a time, and encodes it in a background thread.

    Each part gets its own crop and mask, because both drift during a long recording.
    """

    def __init__(
        self, folder: Path, recording: Recording, executor: ThreadPoolExecutor, max_pending: int
    ) -> None:
        self._folder = folder
        self._recording = recording
        self._edits = recording.edits
        self._layout = recording.layout
        self._guesses: Counter[str] = Counter()  # for each layout, the frames that seem to have it
        self._executor = executor
        self._max_pending = min(max_pending, _MAX_PENDING_PARTS)
        self._parts: list[Future[Part]] = []
        self._buffer: list[KeptFrame] = []
        self._source_size: Size = (0, 0)  # of the buffered frames, before resizing
        self._intervals = array("d")  # seconds from each frame to the next
        self._blank_frames = 0
        self._repeated_frames = 0
        self._excluded_frames = 0

    def copy(self, frames: Iterable[Frame], on_frame: Callable[[], None]) -> None:
        """Write the frames in parts, without the excluded, the blank and the repeated ones."""
        previous: Frame | None = None
        continuous = False
        for frame in frames:
            on_frame()
            if previous is not None:
                self._intervals.append(
                    (frame.time - previous.time) / (frame.number - previous.number)
                )
                continuous &= frame.number == previous.number + 1
            previous = frame
            if self._edits.excludes(frame):
                self._excluded_frames += 1
                continuous = False
                continue
            pixels = _picture(frame, self._recording)
            if is_blank(pixels):
                self._blank_frames += 1
                continuous = False
            elif continuous and is_repeat(pixels, self._buffer[-1].pixels):
                self._repeated_frames += 1
            else:
                if len(self._buffer) == PART_FRAMES or frame.size != self._source_size:
                    self._flush_part()
                self._source_size = frame.size
                self._buffer.append(KeptFrame(frame.number, frame.time, pixels, continuous))
                continuous = True
        self._flush_part()

    def finish(self, source_hash: str) -> None:
        """Join the parts' tables and masks, and save them with the copy's summary."""
        recording = self._recording
        parts = [part.result() for part in self._parts]
        if not parts:
            raise NothingToCopy(recording.source.name, self._blank_frames, self._excluded_frames)
        shots = 0
        rows = 0
        for number, part in enumerate(parts):
            part.table["part"] = number
            part.table["shot"] += shots
            part.colours["row"] += rows
            shots = int(part.table["shot"][-1]) + 1
            rows += len(part.table)
        table = np.concatenate([part.table for part in parts])
        np.save(self._folder / store.TABLE_FILE, table)
        np.save(self._folder / store.MASKS_FILE, np.stack([part.mask for part in parts]))
        np.save(self._folder / COLOURS_FILE, np.concatenate([part.colours for part in parts]))
        save_sketch(self._folder, [part.sketch for part in parts])
        warnings = list(self._warnings(parts, rows))
        Notes(self._layout, recording.hdr, self._excluded_frames, warnings).save(self._folder)
        # The source may change size midway, so the summary gives the size at the middle frame.
        width, height = parts[table["part"][len(table) // 2]].source_size
        crops = np.array([part.crop for part in parts]) * (width, height, width, height)
        left, top = crops[:, :2].min(0)
        right, bottom = (crops[:, :2] + crops[:, 2:]).max(0)
        CopySummary(
            fingerprint=source_hash,
            public_id=public_id(recording.source.name),
            width=width,
            height=height,
            crop=[round(value) for value in (left, top, right - left, bottom - top)],
            fps=round(1 / max(float(np.median(self._intervals or [1])), 1e-6), 3),
            frames=len(table),
            blank_frames=self._blank_frames,
            repeated_frames=self._repeated_frames,
            shots=shots,
            faults=recording.faults,
        ).save(self._folder)

    def _warnings(self, parts: list[Part], total: int) -> Iterator[str]:
        """What is odd about the picture, worded to follow the source's name."""
        for layout, count in self._guesses.items():
            if layout != "plain" and count > 0.1 * total:
                yield (
                    f"looks like {layout} stereo in {count / total:.0%} of its frames, which are "
                    "copied with both eyes. Leave them out with --exclude, or give --layout."
                )
        with_inset = [part for part in parts if part.inset]
        count = sum(len(part.table) for part in with_inset)
        if count > 0.5 * total and self._edits.layout != "plain":
            yield (
                f"seems to have a picture in the picture, in {count / total:.0%} of its frames. "
                f"Try --mask {with_inset[len(with_inset) // 2].inset} and look at the review page."
            )
        count = sum(len(part.table) for part in parts if part.is_dark)
        if count > 0.5 * total:
            yield f"is very dark in {count / total:.0%} of its frames, which teach little."

    def _flush_part(self) -> None:
        """Hand the buffered frames to a background thread, so that reading can go on."""
        kept = self._buffer
        self._buffer = []
        if kept and (self._edits.layout, self._layout) == ("auto", "plain"):
            samples = (kept[index].pixels for index in evenly_spaced(len(kept), 3))
            self._guesses[guess_layout(samples)] += len(kept)
        if kept:
            path = store.part_path(self._folder, len(self._parts))
            across, down = EYES[self._layout]
            eye = Box(0, 0, 1 / across, 1 / down)
            description = (self._source_size, eye, self._hidden(kept[0].pixels))
            self._parts.append(self._executor.submit(write_part, path, kept, *description))
        # A part's raw frames take much memory, so reading waits if too many parts are pending.
        if len(self._parts) > self._max_pending:
            self._parts[-1 - self._max_pending].result()

    def _hidden(self, pixels: Pixels) -> Mask | None:
        """(H, W), True where the masks lie in frames of this one's size."""
        if not self._edits.masks:
            return None
        height, width = pixels.shape[:2]
        size = with_both_eyes((width, height), self._layout)
        hidden = np.zeros(size[::-1], bool)
        for box in self._edits.masks:
            hidden[box.covered(size)] = True
        return hidden[:height, :width]
