"""`track`: follow points through a video, or through each in a folder."""

from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from medosjepa.compute.devices import choose_device, without_tf32
from medosjepa.core.errors import UserError
from medosjepa.core.model_card import INSTRUMENTS
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.settings.config import Quality
from medosjepa.core.storage.default_paths import default_folder, folder_name
from medosjepa.core.storage.files import StrPath, require_suffix
from medosjepa.core.storage.outputs import check_outputs
from medosjepa.datasets.sources import one_source
from medosjepa.mcjepa.backbone import hash_with_weights
from medosjepa.tracking.track_job import (
    TRACKS_CSV,
    TrackResult,
    pooled_tracks,
    track_array,
    track_points,
)
from medosjepa.tracking.tracker import TrackingModel
from medosjepa.video.arrays import Frames, as_array
from medosjepa.video.drawings import DRAWN_VIDEO
from medosjepa.video.frames import Source
from medosjepa.video.viewing import Viewing
from medosjepa.weights.backbones import open_backbone
from medosjepa.weights.store import STARTER, load_segmenter, model_path
from medosjepa.workflows.arguments import check_fps
from medosjepa.workflows.each_video import (
    Work,
    each_video,
    is_folder_of_videos,
    require_bare_names,
)
from medosjepa.workflows.flow_model import checked_quality


@without_tf32()
def track(
    video: StrPath | Frames,
    *,
    points: StrPath | np.ndarray | None = None,
    model: StrPath = STARTER,
    quality: str = "standard",
    out: StrPath | None = None,
    overlay: StrPath | None = None,
    truth: StrPath | None = None,
    fps: float | None = None,
    folder_fps: float | None = None,
    layout: str | None = "auto",
    tone: str | None = "auto",
    device: str | None = None,
    observer: Observer | None = None,
) -> TrackResult:
    """Follow the points of the CSV `points` from their first marks, and write where they go.

    Without that file they are the points of `truth`, or else a grid on the first frame. For a
    folder of videos those two are folders of NAME.csv, and the same call resumes.

    For RGB uint8 arrays, (N, H, W, 3) at the rate `fps`, nothing is written, and the result has
    `places` and `confidences`. `points` then has rows of x, y or of frame, x, y.
    """
    recorder = WarningRecorder(observer)
    torch_device = choose_device(device, recorder.warn)
    check_fps(fps)
    viewing = Viewing.of(layout, tone)
    open_model = cache(partial(_open, model, checked_quality(quality), torch_device, recorder))
    if (pixels := as_array(video)) is not None:
        if out or overlay or truth or isinstance(points, str | Path) or not fps:
            raise UserError("Arrays take no files. Give their fps, and any points as an array.")
        return track_array(pixels, fps, points, open_model, recorder)
    if isinstance(points, np.ndarray | list | tuple) or isinstance(video, list | tuple):
        raise UserError("Give one video or folder with a CSV of points, or both as arrays.")

    root = Path(video)  # type: ignore[arg-type]
    marks, true_marks, target, drawing = (
        Path(path) if path else None for path in (points, truth, out, overlay)
    )
    require_suffix(drawing, ".mp4")
    is_many = is_folder_of_videos(root, target, folder_fps)
    if not target:  # other points on the same video get another folder
        inputs = [root, *filter(None, [marks or true_marks])]
        target = default_folder("track", inputs, name=folder_name("track", [root]))
        target = target if is_many else target / "tracks.csv"

    def run(source: Source, files: list[Path | None], out: Path, drawn: Path | None) -> TrackResult:
        inputs = [*source.files[:1], model_path(model), *filter(None, files)]
        check_outputs([out, drawn], inputs, recorder.note, TRACKS_CSV, DRAWN_VIDEO)
        return track_points(source, fps, files[0], files[1], open_model, out, drawn, recorder)

    if not is_many:
        require_suffix(target, ".csv")
        return run(one_source(root, folder_fps, viewing), [marks, true_marks], target, drawing)

    require_bare_names({"--overlay": drawing})
    if files := [path for path in (marks, true_marks) if path and not path.is_dir()]:
        raise UserError(f"For a folder of videos, {files[0]} must be a folder of NAME.csv files.")

    def work_of(name: Path, source: Source) -> Work:
        files = [folder and folder / f"{name}.csv" for folder in (marks, true_marks)]
        if absent := [path for path in files if path and not path.is_file()]:
            raise UserError(f"{absent[0]} does not exist.")
        outputs = (target / name / "tracks.csv", drawing and target / name / drawing)
        work = partial(run, source, files, *outputs)
        return Work(work, [*filter(None, files)], [*filter(None, outputs)])

    flags = f"{open_model().quality} {fps} {bool(marks)}"
    settings = hash_with_weights(flags, open_model().segmenter or open_model().encoder)
    done = each_video(root, target, folder_fps, viewing, settings, work_of, recorder)
    return pooled_tracks(target, *done, recorder.warnings)


def _open(
    model: StrPath, quality: Quality, device: torch.device, observer: Observer
) -> TrackingModel:
    backbone = open_backbone(model, observer)
    if backbone.is_untrained:
        observer.warn(f"The ViT of {model} is untrained, so expect points to get lost.")
    if backbone.card.masks != INSTRUMENTS:
        return TrackingModel(backbone.network.encoder.to(device), quality)
    segmenter = load_segmenter(model).to(device)
    return TrackingModel(segmenter.encoder, quality, segmenter)
