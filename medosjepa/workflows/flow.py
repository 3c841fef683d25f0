"""`flow`: optical flow between two images, or along a video."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from medosjepa.compute.devices import choose_device
from medosjepa.core.config import Quality
from medosjepa.core.errors import UserError
from medosjepa.core.files import StrPath, check_outputs
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.inference.video_flow import FlowFrame
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.optical_flow.colour_wheel import colour_scale, flow_colours
from medosjepa.optical_flow.files import FlowField, flow_suffix, read_flow, write_flow
from medosjepa.optical_flow.metrics import end_point_error
from medosjepa.optical_flow.views import FlowViews, draw_views
from medosjepa.video.discovery import one_source
from medosjepa.video.frames import Pixels
from medosjepa.video.images import IMAGE_SUFFIXES, image_suffix, read_image, write_image
from medosjepa.video.tensors import to_array
from medosjepa.video.writer import refuse_to_replace_recording
from medosjepa.weights.store import STARTER, model_path
from medosjepa.workflows.arguments import default_folder
from medosjepa.workflows.flow_model import checked_quality, open_flow_model
from medosjepa.workflows.flow_video import (
    VideoFlow,
    check_flow_folder,
    motion_table_path,
    refuse_to_replace_other_than_motion,
)


@dataclass(frozen=True)
class FlowResult:
    out: Path
    width: int  # pixels
    height: int  # pixels
    pairs: int  # how many pairs of frames were estimated
    colour_scale: float  # the length, in pixels, that is drawn in full colour
    warnings: list[str]
    saved: Path | None = None  # the flow file that `save` asked for, or a video's folder of them
    metrics: dict[str, float] = field(default_factory=dict)  # end-point errors, in pixels
    baselines: dict[str, dict[str, float]] = field(default_factory=dict)
    flow: FlowField | None = field(default=None, repr=False)  # (H, W, 2) in pixels, for a pair
    views: Path | None = None  # the folder of further visualisations
    motion: Path | None = None  # for a video, the CSV of the camera's and the instruments' motion


def flow(
    first: StrPath,
    second: StrPath | None = None,
    *,
    model: StrPath = STARTER,
    quality: str = "standard",
    out: StrPath | None = None,
    save: StrPath | None = None,
    truth: StrPath | None = None,
    views: StrPath | None = None,
    fps: float | None = None,
    folder_fps: float = 1.0,
    save_as: str = "flo",
    device: str | None = None,
    observer: Observer | None = None,
) -> FlowResult:
    """Draw the flow from image `first` to image `second`, or along a video or a frame folder."""
    recorder = WarningRecorder(observer)
    torch_device = choose_device(device, recorder.warn)
    known_quality = checked_quality(quality)
    inputs = [Path(path) for path in (first, second) if path is not None]
    out = Path(out or default_folder("flow", inputs) / ("flow.png" if second else "flow.mp4"))
    save = Path(save) if save else None
    truth = Path(truth) if truth else None
    views = Path(views) if views else None
    table = None if second else motion_table_path(out)
    outputs = [out, save, table, *(FlowViews.paths(views).values() if views else ())]
    protected = [*inputs, model_path(model), *([truth] if truth else [])]
    guards = refuse_to_replace_recording, refuse_to_replace_other_than_motion
    check_outputs(outputs, protected, recorder.note, *guards)
    if second is not None:
        if fps is not None or save_as != "flo":
            raise UserError("--fps and --save-as are for a video. Leave them out for two pictures.")
        network = open_flow_model(model, torch_device, recorder)
        return _pair_flow(network, known_quality, inputs, out, save, truth, views, recorder)

    save_as = save_as.lower().removeprefix(".")
    _check_video_options(inputs[0], out, fps, has_pair_options=bool(truth or views))
    if save:
        check_flow_folder(save, save_as)
        if save.resolve() in out.resolve().parents:
            raise UserError(f"--save {save} is for the flows alone. Put --out somewhere else.")
    source = one_source(inputs[0], folder_fps)
    network = open_flow_model(model, torch_device, recorder)
    video = VideoFlow(source, fps, network, known_quality, recorder)
    video.write(out, save, save_as)
    return FlowResult(
        out, *video.size, video.pairs, video.colour_scale, recorder.warnings, save, motion=table
    )


def _check_video_options(path: Path, out: Path, fps: float | None, has_pair_options: bool) -> None:
    if path.suffix.lower() in IMAGE_SUFFIXES:
        raise UserError(f"{path} is one picture. Give two pictures, or one video.")
    if has_pair_options:
        raise UserError(
            "--truth and --views are for a pair of pictures. Leave them out for a video."
        )
    if out.suffix.lower() != ".mp4":
        raise UserError(f"The flow of a video is a video. End {out} in .mp4.")
    if fps is not None and not 0 < fps <= 1000:
        raise UserError(f"--fps is {fps}. Give a rate above 0 and up to 1000.")


def _size_text(array: np.ndarray) -> str:
    return f"{array.shape[1]}x{array.shape[0]}"


def _pair_flow(
    network: MCJEPA,
    quality: Quality,
    paths: list[Path],
    out: Path,
    save: Path | None,
    truth: Path | None,
    views: Path | None,
    recorder: WarningRecorder,
) -> FlowResult:
    # These two calls refuse an unknown file type before any work is done.
    image_suffix(out)
    if save:
        flow_suffix(save)
    first, second = map(read_image, paths)
    if first.shape != second.shape:
        raise UserError(
            f"The pictures differ in size: {paths[0]} is {_size_text(first)} and {paths[1]} is "
            f"{_size_text(second)}. Give two frames of one size."
        )
    true_flow = _read_truth(truth, first) if truth else None
    source, target = (FlowFrame.of(network, pixels) for pixels in (first, second))
    estimate = source.flow_to(target, quality)
    final = to_array(estimate.final)[0]
    height, width = final.shape[:2]
    scale = colour_scale(final)
    write_image(out, flow_colours(final, scale), drawn=True)
    if save:
        write_flow(save, final)
    if views:
        backward = target.flow_to(source, quality).final
        draw_views(first, second, estimate.final.cpu(), backward.cpu()).write(views)
    metrics = {}
    baselines = {}
    if true_flow is not None:
        known = true_flow.isfinite().all(1, keepdim=True)
        flows = {"epe": estimate.final.cpu(), "epe_patch_grid": estimate.patch_grid.cpu()}
        metrics = {
            key: end_point_error(estimated, true_flow, known) for key, estimated in flows.items()
        }
        zero_flow_error = end_point_error(torch.zeros_like(true_flow), true_flow, known)
        baselines = {"zero_flow": dict.fromkeys(metrics, zero_flow_error)}
    return FlowResult(
        out, width, height, 1, scale, recorder.warnings, save, metrics, baselines, final, views
    )


def _read_truth(path: Path, image: Pixels) -> torch.Tensor:
    """The ground-truth flow as (1, 2, H, W), in pixels. It is NaN where it is unknown."""
    truth = read_flow(path)
    if truth.shape[:2] != image.shape[:2]:
        raise UserError(
            f"{path} is {_size_text(truth)} and the pictures are {_size_text(image)}. "
            "Give the flow that belongs to them."
        )
    if np.isnan(truth).all():
        raise UserError(f"{path} marks every pixel as unknown. Give flow that can be scored.")
    return torch.from_numpy(truth).permute(2, 0, 1)[None]
