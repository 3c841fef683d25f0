"""`track`'s work on one video: its CSV of tracks, its overlay and its scores."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from medosjepa.archive.concealing import concealer
from medosjepa.core.errors import UserError
from medosjepa.core.observer import WarningRecorder
from medosjepa.core.storage.csv_files import csv_file
from medosjepa.core.storage.outputs import csv_guard
from medosjepa.tracking.marks import Marks, array_marks, grid_marks, read_marks
from medosjepa.tracking.scores import TruthScorer
from medosjepa.tracking.tracker import Positions, TrackingModel, follow_marks
from medosjepa.tracking.trails import with_trails
from medosjepa.video.arrays import frames_of
from medosjepa.video.decoding.random_access import Video
from medosjepa.video.frames import Frame, Size, Source, subsample, warn_of_other_size
from medosjepa.video.images import ImageSequence, expected_end
from medosjepa.video.reader import VideoFile
from medosjepa.video.stereo import EYES
from medosjepa.video.viewing import Viewing
from medosjepa.video.writer import write_drawn_video

TRACKS_CSV = csv_guard("frame,time,point,x,y,visible(,confidence)?", "tracks")


@dataclass(frozen=True)
class TrackResult:
    """For a folder of videos the counts are sums, and the scores are means over the videos."""

    out: Path | None  # None for arrays
    overlay: Path | None
    points: int
    frames: int  # from the first in which a point starts
    warnings: list[str]
    metrics: dict[str, float] = field(default_factory=dict)  # TAP-Vid's, in percent
    baselines: dict[str, dict[str, float]] = field(default_factory=dict)
    videos: dict[str, dict[str, Any]] = field(default_factory=dict)  # a folder's, each as JSON
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by source name
    # Of arrays: (frames, points, 2), which is NaN before a point's start, and (frames, points).
    places: np.ndarray | None = field(default=None, repr=False)
    confidences: np.ndarray | None = field(default=None, repr=False)


def pooled_tracks(
    out: Path, videos: dict[str, dict[str, Any]], skipped: dict[str, str], warnings: list[str]
) -> TrackResult:
    def means(rows: list[dict[str, float]]) -> dict[str, float]:
        return {key: float(np.mean([row[key] for row in rows])) for key in (rows or [{}])[0]}

    points, frames = (sum(each[key] for each in videos.values()) for key in ("points", "frames"))
    scored = [each for each in videos.values() if each["metrics"]]
    metrics = means([each["metrics"] for each in scored])
    names = scored[0]["baselines"] if scored else ()
    baselines = {name: means([each["baselines"][name] for each in scored]) for name in names}
    return TrackResult(out, None, points, frames, warnings, metrics, baselines, videos, skipped)


def track_array(
    pixels: np.ndarray,
    fps: float,
    points: object,
    open_model: Callable[[], TrackingModel],
    recorder: WarningRecorder,
) -> TrackResult:
    """Follow `points`, or else a grid, through (N, H, W, 3) frames."""
    frames = list(frames_of(pixels, fps))
    size = frames[0].size
    starts = grid_marks(0, size) if points is None else array_marks(points, len(frames), size)
    places = np.full((len(frames), len(starts.names), 2), np.nan)
    confidences = np.zeros(places.shape[:2])
    for frame, positions in follow_marks(open_model(), frames, starts, size):
        places[frame.number], confidences[frame.number] = positions.places, positions.confidences
        recorder.progress("Tracking", frame.number + 1, len(frames))
    counts = (len(starts.names), len(frames) - int(starts.frames.min()))
    return TrackResult(
        None, None, *counts, recorder.warnings, places=places, confidences=confidences
    )


def track_points(
    source: Source,
    fps: float | None,
    points: Path | None,
    truth: Path | None,
    open_model: Callable[[], TrackingModel],
    out: Path,
    overlay: Path | None,
    recorder: WarningRecorder,
) -> TrackResult:
    """Write the tracks to `out`. The model is opened only once the files of marks are accepted."""
    # Points are in the file's own pixels, so a squeezed stereo eye is not stretched back.
    first = next(source.viewed(Viewing("plain")).frames(lambda _: None, threads=1))
    across, down = EYES[source.picture.layout]
    size = (first.size[0] // across, first.size[1] // down)
    true_marks = _read_marks(truth, source, first, size) if truth else None
    marks = _read_marks(points, source, first, size) if points else true_marks
    starts = marks.first() if marks else grid_marks(first.number, size)
    if points and marks and len(marks.frames) > len(starts.frames):
        recorder.note(f"Each point of {points} is followed from its first mark alone.")
    scorer = TruthScorer(starts, true_marks, size, recorder.warn) if true_marks else None
    model = open_model()
    end = expected_end(source)
    count = 0

    def followed() -> Iterator[tuple[Frame, Positions]]:
        nonlocal count
        frames = subsample(source.frames(recorder.warn), fps, set(starts.frames.tolist()))
        frames = warn_of_other_size(frames, recorder.warn)
        for frame, positions in follow_marks(model, frames, starts, size):
            add_rows(_columns(frame, starts.names, positions))
            if scorer:
                scorer.add(frame.number, positions)
            count += 1
            done = frame.number + 1
            recorder.progress("Tracking", done, end and max(end, done), f"frame {frame.number}")
            yield frame, positions

    with csv_file(out) as add_rows:
        if overlay:
            drawn = with_trails(followed(), size, concealer(source, recorder.note))
            write_drawn_video(overlay, drawn, min(fps or np.inf, source.frame_rate()))
        else:
            for _ in followed():
                pass
    scores = scorer.percents() if scorer else ({}, {})
    return TrackResult(out, overlay, len(starts.names), count, [*recorder.warnings], *scores)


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
        # Rounded down, so that it agrees with `visible`.
        "confidence": (np.floor(1000 * positions.confidences[started]) / 1000).tolist(),
    }
