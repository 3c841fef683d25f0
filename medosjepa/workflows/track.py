"""`track`: follow points through a video."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from medosjepa.archive.concealing import concealer
from medosjepa.compute.devices import choose_device, without_tf32
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.storage.csv_files import AddRows, csv_file, refuse_to_replace_other_table
from medosjepa.core.storage.default_paths import default_folder, folder_name
from medosjepa.core.storage.files import StrPath, check_outputs, require_suffix
from medosjepa.datasets.sources import one_source
from medosjepa.tracking.marks import Marks, grid_marks, read_marks
from medosjepa.tracking.scores import TruthScorer
from medosjepa.tracking.tracker import Positions, follow_marks
from medosjepa.tracking.trails import Trails
from medosjepa.video.decoding.random_access import Video
from medosjepa.video.frames import Frame, Pixels, Size, Source, warn_of_other_size
from medosjepa.video.images import ImageSequence
from medosjepa.video.reader import VideoFile
from medosjepa.video.stereo import EYES
from medosjepa.video.viewing import Viewing
from medosjepa.video.writer import refuse_to_replace_recording, write_drawn_video
from medosjepa.weights.store import STARTER, model_path
from medosjepa.workflows.flow_model import checked_quality, open_flow_model

_HEADER = "frame,time,point,x,y,visible"


@dataclass(frozen=True)
class TrackResult:
    out: Path
    overlay: Path | None
    points: int
    frames: int  # from the first in which a point starts
    warnings: list[str]
    metrics: dict[str, float] = field(default_factory=dict)  # TAP-Vid's, in percent
    baselines: dict[str, dict[str, float]] = field(default_factory=dict)


@without_tf32()
def track(
    video: StrPath,
    *,
    points: StrPath | None = None,
    model: StrPath = STARTER,
    quality: str = "standard",
    out: StrPath | None = None,
    overlay: StrPath | None = None,
    truth: StrPath | None = None,
    folder_fps: float | None = None,
    layout: str | None = "auto",
    tone: str | None = "auto",
    device: str | None = None,
    observer: Observer | None = None,
) -> TrackResult:
    """Follow the points of the CSV `points` from their first marks, and write where they go.

    Without that file they are the points of `truth`, or else a grid on the first frame.
    """
    recorder = WarningRecorder(observer)
    torch_device = choose_device(device, recorder.warn)
    known_quality = checked_quality(quality)
    video = Path(video)
    viewing = Viewing.of(layout, tone)
    mark_files = [Path(path) for path in (points, truth) if path]
    if not out:  # other points on the same video get another folder
        name = folder_name("track", [video])
        out = default_folder("track", [video, *mark_files[:1]], name=name) / "tracks.csv"
    out = Path(out)
    overlay = Path(overlay) if overlay else None
    require_suffix(out, ".csv")
    require_suffix(overlay, ".mp4")
    inputs = [video, model_path(model), *mark_files]
    guards = _refuse_to_replace_marks, refuse_to_replace_recording
    check_outputs([out, overlay], inputs, recorder.note, *guards)
    source = one_source(video, folder_fps, viewing)
    # Points count the file's own pixels, so an eye that the recorder squeezed stays squeezed.
    first = next(source.viewed(Viewing("plain")).frames(lambda _: None, threads=1))
    across, down = EYES[source.picture.layout]
    size = (first.size[0] // across, first.size[1] // down)
    true_marks = _read_marks(Path(truth), source, first, size) if truth else None
    marks = _read_marks(Path(points), source, first, size) if points else true_marks
    starts = marks.first() if marks else grid_marks(first.number, size)
    if points and marks and len(marks.frames) > len(starts.frames):
        recorder.note(f"Each point of {points} is followed from its first mark alone.")
    scorer = TruthScorer(starts, true_marks, size, recorder.warn) if true_marks else None
    network = open_flow_model(model, torch_device, recorder)
    expected_frames = source.expected_frames()
    count = 0

    with csv_file(out) as add_rows:

        def followed() -> Iterator[tuple[Frame, Positions]]:
            nonlocal count
            frames = warn_of_other_size(source.frames(recorder.warn), recorder.warn)
            for frame, positions in follow_marks(network, known_quality, frames, starts, size):
                _write(add_rows, frame, starts.names, positions)
                if scorer:
                    scorer.add(frame.number, positions)
                count += 1
                total = expected_frames and max(expected_frames, count)
                recorder.progress("Tracking", count, total, f"frame {frame.number}")
                yield frame, positions

        def drawn() -> Iterator[tuple[float, Pixels]]:
            trails = Trails()
            conceal = concealer(source, recorder.note)
            for frame, positions in followed():
                pixels = conceal(frame.pixels(size), frame.time, frame.number)
                yield frame.time, trails.draw(pixels, frame.time, positions)

        if overlay:
            write_drawn_video(overlay, drawn(), source.frame_rate())
        else:
            for _ in followed():
                pass
    metrics, baselines = scorer.percents() if scorer else ({}, {})
    return TrackResult(
        out, overlay, len(starts.names), count, recorder.warnings, metrics, baselines
    )


def _refuse_to_replace_marks(path: Path) -> None:
    refuse_to_replace_other_table(path, _HEADER, "tracks")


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
        gaps = ", with gaps" * bool(numbers[-1] - numbers[0] >= len(numbers))
        raise UserError(
            f"{path} names frame {absent[0]}, which {source.name} lacks: its {len(numbers)} frames "
            f"are numbered from {numbers[0]} to {numbers[-1]}{gaps}. "
            "Check that the two belong together."
        )
    return marks


def _write(add_rows: AddRows, frame: Frame, names: list[str], positions: Positions) -> None:
    started = [index for index, (x, _) in enumerate(positions.places) if not math.isnan(x)]
    columns: list[Iterable] = [
        [frame.number] * len(started),
        [round(frame.time, 3)] * len(started),
        [names[index] for index in started],
        *positions.places[started].astype(float).round(2).T.tolist(),
        positions.visible[started].astype(int),
    ]
    add_rows(dict(zip(_HEADER.split(","), columns, strict=True)))
