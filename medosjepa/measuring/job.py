"""`instruments`' work on files: each video's sightings, tracks and overlay, and the tables."""

import io
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from medosjepa.archive.concealing import concealer, redaction_of
from medosjepa.core.observer import WarningRecorder
from medosjepa.core.storage.csv_files import csv_bytes, csv_file
from medosjepa.core.storage.ledger import Ledger, Origin
from medosjepa.evaluation.scoring import Scores
from medosjepa.measuring.drawing import drawn_frames
from medosjepa.measuring.inputs import Recording
from medosjepa.measuring.labels import first_frame
from medosjepa.measuring.sighting import Sightings, sight_instruments
from medosjepa.measuring.tables import Row, mot_lines, track_columns
from medosjepa.measuring.tracks import Tracks, follow_instruments
from medosjepa.segmenter.model import Segmenter
from medosjepa.video.fingerprint import fingerprint
from medosjepa.video.frames import Frame
from medosjepa.video.images import ImageSequence, expected_end
from medosjepa.video.source_reading import unchanged
from medosjepa.video.writer import write_drawn_video

PART_FRAMES = 3000  # in each file of sightings but the last. A command resumes by parts
_CSV_ROWS = 10_000  # that are written at a time


@dataclass(frozen=True)
class Followed:
    """One video's files."""

    source: str
    frames: int
    instruments: int
    tracks: Path
    mot: Path
    overlay: Path | None


@dataclass(frozen=True)
class InstrumentsResult:
    out: Path | None  # None for arrays
    instruments: list[Row]  # the rows of metrics.csv
    hands: list[Row]  # the rows of hands.csv
    videos: list[Followed] = field(default_factory=list)
    report: Path | None = None
    metrics: Scores = field(default_factory=dict)  # against `--truth`
    baselines: dict[str, Scores] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by source name
    warnings: list[str] = field(default_factory=list)
    tracks: dict[str, np.ndarray] | None = field(default=None, repr=False)  # of arrays, by column


@dataclass(frozen=True)
class Follower:
    """Writes one model's results through the ledger of a folder that the caller has locked."""

    segmenter: Segmenter
    classes: Sequence[int]  # the indices of the segmenter's instruments
    model_hash: str
    ledger: Ledger
    observer: WarningRecorder

    def follow(
        self, recording: Recording, folder: Path, overlay: bool, task: str
    ) -> tuple[Tracks, Followed]:
        """Write a recording's files into `folder`. What an earlier command has seen is kept."""
        source = recording.source
        rate = recording.is_timed and source.frame_rate()
        settings = f"{source.picture.key} {rate} {recording.fps} {self.model_hash} {self.classes}"
        origin = Origin(os.path.realpath(source.name), fingerprint(source), settings)
        tracks_file, mot_file, drawing = (
            folder / n for n in ("tracks.csv", "mot.txt", "overlay.mp4")
        )
        drawn = origin._replace(settings=f"{settings} {redaction_of(source)}")
        # Each raises if its file may not be replaced, so that no work is done in vain.
        self.ledger.has(tracks_file, origin)
        self.ledger.has(mot_file, origin)
        if not self.ledger.has(drawing, drawn):
            drawing.unlink(missing_ok=True)

        tracks = follow_instruments(self._sightings(recording, folder, origin, task))
        with self.ledger.writing(tracks_file, origin) as partial, csv_file(partial) as add_rows:
            for columns in _in_chunks(tracks):
                times = {"time": _in_full(columns["time"].tolist())}
                add_rows(columns | times | _picture_column(recording, columns["frame"]))
        with self.ledger.writing(mot_file, origin) as partial, partial.open("w") as file:
            for columns in _in_chunks(tracks):
                file.writelines(mot_lines(columns, first_frame(source)))
        if overlay and not drawing.exists():
            conceal = concealer(source, self.observer.note)
            frames = drawn_frames(self._with_progress(recording, "Drawing"), tracks, conceal)
            with self.ledger.writing(drawing, drawn) as partial:
                write_drawn_video(
                    partial, frames, min(recording.fps or np.inf, source.frame_rate())
                )
        count = int(tracks.instruments.max(initial=0))
        files = (tracks_file, mot_file, drawing if overlay else None)
        return tracks, Followed(source.name, len(tracks.frames), count, *files)

    def _sightings(
        self, recording: Recording, folder: Path, origin: Origin, task: str
    ) -> Sightings:
        paths = (folder / ".sightings" / f"{number:05d}.npz" for number in itertools.count())
        parts: list[Sightings] = []
        while self.ledger.has(path := next(paths), origin):
            with np.load(path) as stored:
                parts.append(Sightings(**stored))
            if len(parts[-1].frames) < PART_FRAMES:
                return _joined(parts)
        # A part begins with the last frame of the one before, to which it links its own first.
        done = PART_FRAMES * len(parts)
        frames = itertools.islice(self._with_progress(recording, task), max(done - 1, 0), None)
        last = [next(frames)] if parts else []

        def part_frames() -> Iterator[Frame]:
            for frame in itertools.chain(last[:], itertools.islice(frames, PART_FRAMES)):
                last[:] = [frame]
                yield recording.timed(frame)

        while not parts or len(parts[-1].frames) == PART_FRAMES:
            before = last[0].number if parts else -1
            with unchanged(recording.source, origin.content):
                sighted = sight_instruments(self.segmenter, self.classes, part_frames())
            parts.append(Sightings(*(rows[rows["number"] > before] for rows in sighted)))
            content = io.BytesIO()
            np.savez(content, **parts[-1]._asdict())
            self.ledger.write(path, content.getvalue(), origin)
            path = next(paths)
        return _joined(parts)

    def _with_progress(self, recording: Recording, task: str) -> Iterator[Frame]:
        total = expected_end(recording.source)
        for frame in recording.frames(self.observer.warn):
            self.observer.progress(task, frame.number, total, f"frame {frame.number}")
            yield frame


def rows_csv(rows: Sequence[Row], columns: Sequence[str]) -> bytes:
    """A CSV file of rows, which has its header even if there are none."""
    return csv_bytes({name: _in_full([row[name] for row in rows]) for name in columns})


def _in_full(cells: list) -> list:
    """Floats to five decimals, which keeps the times of a long video apart. NaN is empty."""
    return [("" if np.isnan(c) else round(c, 5)) if isinstance(c, float) else c for c in cells]


def _joined(parts: list[Sightings]) -> Sightings:
    return Sightings(*map(np.concatenate, zip(*parts, strict=True)))


def _in_chunks(tracks: Tracks) -> Iterator[dict[str, np.ndarray]]:
    for start in range(0, max(len(tracks.seen), 1), _CSV_ROWS):
        yield track_columns(tracks, slice(start, start + _CSV_ROWS))


def _picture_column(recording: Recording, numbers: np.ndarray) -> dict[str, list[str]]:
    source = recording.source
    if not isinstance(source, ImageSequence):
        return {}
    top = os.path.commonpath([file.absolute().parent for file in source.files])
    files = (source.files[index] for index in np.searchsorted(source.numbers, numbers))
    return {"picture": [file.absolute().relative_to(top).as_posix() for file in files]}
