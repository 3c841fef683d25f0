"""`track`'s work on one video: its CSV of tracks, its overlay and its scores."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.observer import WarningRecorder
from medosjepa.core.settings.config import Quality
from medosjepa.core.storage.csv_files import csv_file
from medosjepa.core.storage.files import StrPath
from medosjepa.core.storage.outputs import csv_guard
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.motion.video_flow import Conceal
from medosjepa.tracking.marks import Marks, grid_marks, read_marks
from medosjepa.tracking.scores import TruthScorer
from medosjepa.tracking.tracker import Positions, follow_marks
from medosjepa.tracking.trails import with_trails
from medosjepa.video.decoding.random_access import Video
from medosjepa.video.frames import Frame, Size, Source, warn_of_other_size
from medosjepa.video.images import ImageSequence
from medosjepa.video.reader import VideoFile
from medosjepa.video.stereo import EYES
from medosjepa.video.viewing import Viewing
from medosjepa.video.writer import write_drawn_video

TRACKS_CSV = csv_guard("frame,time,point,x,y,visible", "tracks")


@dataclass(frozen=True)
class TrackResult:
    out: Path
    overlay: Path | None
    points: int
    frames: int  # from the first in which a point starts
    warnings: list[str]
    metrics: dict[str, float] = field(default_factory=dict)  # TAP-Vid's, in percent
    baselines: dict[str, dict[str, float]] = field(default_factory=dict)


def track_points(
    source: Source,
    points: StrPath | None,
    truth: StrPath | None,
    open_model: Callable[[], MCJEPA],
    quality: Quality,
    out: Path,
    overlay: tuple[Path, Conceal] | None,
    recorder: WarningRecorder,
) -> TrackResult:
    """Write the tracks to `out`. The model is opened only once the files of marks are accepted."""
    # Points are in the file's own pixels, so a squeezed stereo eye is not stretched back.
    first = next(source.viewed(Viewing("plain")).frames(lambda _: None, threads=1))
    across, down = EYES[source.picture.layout]
    size = (first.size[0] // across, first.size[1] // down)
    true_marks = _read_marks(Path(truth), source, first, size) if truth else None
    marks = _read_marks(Path(points), source, first, size) if points else true_marks
    starts = marks.first() if marks else grid_marks(first.number, size)
    if points and marks and len(marks.frames) > len(starts.frames):
        recorder.note(f"Each point of {points} is followed from its first mark alone.")
    scorer = TruthScorer(starts, true_marks, size, recorder.warn) if true_marks else None
    model = open_model()
    expected_frames = source.expected_frames()
    count = 0

    def followed() -> Iterator[tuple[Frame, Positions]]:
        nonlocal count
        frames = warn_of_other_size(source.frames(recorder.warn), recorder.warn)
        for frame, positions in follow_marks(model, quality, frames, starts, size):
            add_rows(_columns(frame, starts.names, positions))
            if scorer:
                scorer.add(frame.number, positions)
            count += 1
            total = expected_frames and max(expected_frames, count)
            recorder.progress("Tracking", count, total, f"frame {frame.number}")
            yield frame, positions

    drawing = None
    with csv_file(out) as add_rows:
        if overlay:
            drawing, conceal = overlay
            write_drawn_video(drawing, with_trails(followed(), size, conceal), source.frame_rate())
        else:
            for _ in followed():
                pass
    scores = scorer.percents() if scorer else ({}, {})
    return TrackResult(out, drawing, len(starts.names), count, recorder.warnings, *scores)


def _read_marks(path: Path, source: Source, first: Frame, eye_size: Size) -> Marks:
    """The marks in a file. They must lie in the video's frames, and in the eye that is tracked."""
    name = Path(source.name).absolute()
    marks = read_marks(path, first.size, first.number, name.name if name.is_dir() else name.stem)
    if (marks.places > eye_size).any():
        raise UserError(
            f"{source.name} is taken for {source.picture.layout} stereo, and {path} marks a point "
            "in its second eye. Give --layout plain to track in the whole picture."
        )
    if isinstance(source, ImageSequence):
        numbers = np.array(source.numbers)
    else:
        assert isinstance(source, VideoFile)
        with Video(source) as video:
            numbers = np.arange(len(video))
    if len(absent := np.setdiff1d(marks.marked_frames, numbers)):
        gaps = ", with gaps" if numbers[-1] - numbers[0] >= len(numbers) else ""
        raise UserError(
            f"{path} names frame {absent[0]}, which {source.name} lacks: its {len(numbers)} frames "
            f"are numbered from {numbers[0]} to {numbers[-1]}{gaps}. "
            "Check that the two belong together."
        )
    return marks


def _columns(frame: Frame, names: list[str], positions: Positions) -> dict[str, Iterable]:
    """One frame's rows of the CSV, for the points that have started."""
    started = np.flatnonzero(~np.isnan(positions.places[:, 0]))
    x, y = positions.places[started].astype(float).round(2).T.tolist()
    return {
        "frame": [frame.number] * len(started),
        "time": [round(frame.time, 3)] * len(started),
        "point": [names[index] for index in started],
        "x": x,
        "y": y,
        "visible": positions.visible[started].astype(int),
    }
