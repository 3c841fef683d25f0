"""`flow`: optical flow between two images, or along a video."""

from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from medosjepa.compute.devices import choose_device, without_tf32
from medosjepa.core.errors import UserError
from medosjepa.core.indices import row_strips
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.settings.choices import choice
from medosjepa.core.settings.config import Quality
from medosjepa.core.storage.default_paths import default_folder
from medosjepa.core.storage.files import StrPath, check_outputs, filling, sole_writer
from medosjepa.datasets.sources import one_source
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.motion.colour_wheel import colour_scale, flow_colours
from medosjepa.motion.files import FlowField, flow_suffix, read_flow, write_flow
from medosjepa.motion.flow_video import (
    VideoFlow,
    check_flow_folder,
    motion_table_path,
    refuse_to_replace_other_than_motion,
)
from medosjepa.motion.metrics import end_point_error
from medosjepa.motion.video_flow import FlowFrame
from medosjepa.motion.views import FlowViews, draw_views
from medosjepa.video.frames import Pixels
from medosjepa.video.images import IMAGE_SUFFIXES, image_suffix, read_image, write_image
from medosjepa.video.tensors import to_array
from medosjepa.video.viewing import Viewing
from medosjepa.video.writer import refuse_to_replace_recording
from medosjepa.weights.store import STARTER, model_path
from medosjepa.workflows.flow_model import checked_quality, open_flow_model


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


@without_tf32()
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
    folder_fps: float | None = None,
    layout: str | None = "auto",
    tone: str | None = "auto",
    save_as: str = "flo",
    device: str | None = None,
    observer: Observer | None = None,
) -> FlowResult:
    """Draw the flow from image `first` to image `second`, or along a video or a frame folder."""
    recorder = WarningRecorder(observer)
    torch_device = choose_device(device, recorder.warn)
    known_quality = checked_quality(quality)
    viewing = Viewing.of(layout, tone)
    inputs = [Path(path) for path in (first, second) if path is not None]
    save = Path(save) if save else None
    truth = Path(truth) if truth else None
    views = Path(views) if views else None
    out = Path(out or default_folder("flow", inputs) / ("flow.png" if second else "flow.mp4"))
    protected = [*inputs, model_path(model), *([truth] if truth else [])]
    guards = refuse_to_replace_recording, refuse_to_replace_other_than_motion
    if second is not None:
        if fps is not None or save_as != "flo" or viewing != Viewing():
            raise UserError(
                "--fps, --save-as, --layout and --tone are for a video. Leave them out for two "
                "pictures."
            )
        outputs = [out, save, *(FlowViews.paths(views).values() if views else ())]
        check_outputs(outputs, protected, recorder.note, *guards)
        with ExitStack() as stack:
            for path in filter(None, outputs):
                stack.enter_context(sole_writer(path))
            network = open_flow_model(model, torch_device, recorder)
            return _pair_flow(network, known_quality, inputs, out, save, truth, views, recorder)

    save_as = choice("--save-as", save_as)
    _check_video_options(inputs[0], out, fps, has_pair_options=bool(truth or views))
    table = motion_table_path(out)
    check_outputs([out, table], protected, recorder.note, *guards)
    if save:
        check_flow_folder(save)
        if out.resolve().is_relative_to(save.resolve()):
            raise UserError(f"--save {save} is for the flows alone. Put --out somewhere else.")
    source = one_source(inputs[0], folder_fps, viewing)
    with filling(save) if save else nullcontext() as flow_folder, sole_writer(out):
        network = open_flow_model(model, torch_device, recorder)
        video = VideoFlow(source, fps, network, known_quality, recorder)
        video.write(out, flow_folder, save_as)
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
    metrics = {}
    baselines = {}
    if true_flow is not None:
        flows = {"epe": estimate.final, "epe_patch_grid": estimate.patch_grid}
        metrics = {key: _mean_error(each, true_flow) for key, each in flows.items()}
        zero_flow = torch.zeros(1).expand(true_flow.shape)
        baselines = {"zero_flow": dict.fromkeys(metrics, _mean_error(zero_flow, true_flow))}
        del flows, true_flow
    forward = estimate.final.cpu()
    del estimate  # at 8K, each flow takes 265 MB
    final = to_array(forward)[0]
    forward = _as_tensor(final)
    height, width = final.shape[:2]
    scale = colour_scale(final)
    write_image(out, flow_colours(final, scale), drawn=True)
    if save:
        write_flow(save, final)
    if views:
        backward = target.flow_to(source, quality).final.cpu()
        draw_views(first, second, forward, backward).write(views)
    return FlowResult(
        out, width, height, 1, scale, recorder.warnings, save, metrics, baselines, final, views
    )


def _mean_error(flow: torch.Tensor, truth: torch.Tensor) -> float:
    """The end-point error of a (1, 2, H, W) flow, in pixels, where the truth is known."""
    total = 0.0
    count = 0
    for rows in row_strips(*truth.shape[2:]):
        known = truth[:, :, rows].isfinite().all(1, keepdim=True)
        if pixels := int(known.sum()):
            total += pixels * end_point_error(flow[:, :, rows].cpu(), truth[:, :, rows], known)
            count += pixels
    return total / count


def _as_tensor(flow: FlowField) -> torch.Tensor:
    """(H, W, 2) as (1, 2, H, W), without a copy."""
    return torch.from_numpy(flow).permute(2, 0, 1)[None]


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
    return _as_tensor(truth)
