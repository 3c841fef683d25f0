"""`track`: follow points through a video."""

from functools import partial
from pathlib import Path

from medosjepa.archive.concealing import concealer
from medosjepa.compute.devices import choose_device, without_tf32
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.storage.default_paths import default_folder, folder_name
from medosjepa.core.storage.files import StrPath, require_suffix
from medosjepa.core.storage.outputs import check_outputs
from medosjepa.datasets.sources import one_source
from medosjepa.tracking.track_job import TRACKS_CSV, TrackResult, track_points
from medosjepa.video.drawings import DRAWN_VIDEO
from medosjepa.video.viewing import Viewing
from medosjepa.weights.store import STARTER, model_path
from medosjepa.workflows.flow_model import checked_quality, open_flow_model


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
    quality = checked_quality(quality)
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
    check_outputs([out, overlay], inputs, recorder.note, TRACKS_CSV, DRAWN_VIDEO)
    source = one_source(video, folder_fps, viewing)
    open_model = partial(open_flow_model, model, torch_device, recorder)
    drawing = (overlay, concealer(source, recorder.note)) if overlay else None
    return track_points(source, points, truth, open_model, quality, out, drawing, recorder)
