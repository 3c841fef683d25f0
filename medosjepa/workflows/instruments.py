"""`instruments`: each instrument's tip through a video, and measures of its motion."""

from collections.abc import Sequence
from pathlib import Path

from medosjepa.compute.devices import choose_device, without_tf32
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.skipping import Skipped
from medosjepa.core.storage.default_paths import default_folder
from medosjepa.core.storage.files import StrPath, sole_writer
from medosjepa.core.storage.ledger import Ledger
from medosjepa.datasets.sources import named_sources
from medosjepa.mcjepa.backbone import hash_with_weights
from medosjepa.measuring.inputs import instrument_classes, recordings_of
from medosjepa.measuring.job import Follower, InstrumentsResult
from medosjepa.measuring.labels import read_phases, read_truth
from medosjepa.measuring.sighting import sight_instruments
from medosjepa.measuring.study import measure_recordings, what_is_missing
from medosjepa.measuring.tables import measure, track_columns
from medosjepa.measuring.tracks import follow_instruments
from medosjepa.video.arrays import Frames, as_array, frames_of
from medosjepa.video.viewing import Viewing
from medosjepa.weights.store import load_segmenter
from medosjepa.workflows.arguments import Paths, as_paths, check_fps, split_names
from medosjepa.workflows.reading_flags import Columns, reading_from_flags


@without_tf32()
def instruments(
    videos: Paths | Frames,
    *,
    model: StrPath,
    out: StrPath | None = None,
    fps: float | None = None,
    overlay: bool = True,
    labels: StrPath | None = None,
    truth: StrPath | None = None,
    classes: str | int | Sequence[str | int] = (),
    columns: Columns = None,
    time_unit: str | None = None,
    label_fps: float | None = None,
    folder_fps: float | None = None,
    layout: str | None = "auto",
    tone: str | None = "auto",
    device: str | None = None,
    observer: Observer | None = None,
) -> InstrumentsResult:
    """Follow the instruments in videos, and measure how they move. The same call resumes.

    `labels` gives phases: label files, or what `predict` wrote. For RGB uint8 arrays, (H, W, 3) or
    (N, H, W, 3), nothing is written, and the result has `tracks`. `fps` is then their rate.
    """
    recorder = WarningRecorder(observer)
    torch_device = choose_device(device, recorder.warn)
    check_fps(fps)
    reading = reading_from_flags(labels, columns, time_unit, label_fps, folder_fps)
    segmenter = load_segmenter(model)
    indices = instrument_classes(segmenter.classes, split_names(classes))
    model_hash = hash_with_weights(segmenter.classes.model_dump_json(), segmenter)
    segmenter.to(torch_device)
    if (pixels := as_array(videos)) is not None:
        if out or labels or truth:
            raise UserError("Arrays take no files. Give only model, fps, classes and device.")
        tracks = follow_instruments(sight_instruments(segmenter, indices, frames_of(pixels, fps)))
        if problem := what_is_missing("the array", tracks):
            recorder.warn(problem)
        rows = measure("", tracks, None)[:2]
        return InstrumentsResult(
            None, *rows, warnings=recorder.warnings, tracks=track_columns(tracks)
        )

    paths = as_paths(videos)  # type: ignore[arg-type]
    out = Path(out or default_folder("instruments", paths))
    found = named_sources(paths, out, folder_fps, Viewing.of(layout, tone))
    if found.untimed:
        recorder.note(
            "Numbered pictures are taken to be unrelated. --folder-fps makes them a video."
        )
    phases = read_phases(found.videos, paths, reading, recorder.warn) if labels else {}
    truths = read_truth(found.videos, paths, Path(truth), reading, recorder.warn) if truth else {}
    with sole_writer(out / "instruments"):
        follower = Follower(segmenter, indices, model_hash, Ledger(out), recorder)
        skipped = Skipped(recorder.warn, found.skipped)
        return measure_recordings(
            follower, recordings_of(found, fps), out, overlay, phases, truths, skipped
        )
