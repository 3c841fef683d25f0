"""`flow` between two pictures: a drawing and, on request, the values, scores and more views."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from medosjepa.core.errors import UserError
from medosjepa.core.indices import row_strips
from medosjepa.core.settings.config import Quality
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.motion.colour_wheel import colour_scale, flow_colours
from medosjepa.motion.files import FlowField, read_flow, write_flow
from medosjepa.motion.metrics import end_point_error
from medosjepa.motion.video_flow import FlowFrame
from medosjepa.motion.views import FlowViews, draw_views
from medosjepa.video.frames import Pixels
from medosjepa.video.images import read_image, write_image
from medosjepa.video.tensors import to_array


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
    # For a folder, each video's result as JSON. The size and the colour scale above are then 0.
    videos: dict[str, dict[str, Any]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by source name


def pair_flow(
    network: MCJEPA,
    quality: Quality,
    paths: list[Path],
    out: Path,
    save: Path | None,
    truth: Path | None,
    views: Path | None,
    warnings: list[str],
) -> FlowResult:
    """Draw the flow between the two pictures at `paths`. The rest are `flow`'s arguments."""
    first, second = map(read_image, paths)
    if first.shape != second.shape:
        raise UserError(
            f"The pictures differ in size: {paths[0]} is {_size_text(first)} and {paths[1]} is "
            f"{_size_text(second)}. Give two frames of one size."
        )
    true_flow = _read_truth(truth, first) if truth else None
    source, target = (FlowFrame.of(network, pixels) for pixels in (first, second))
    forward = source.flow_to(target, quality)
    metrics = {}
    baselines = {}
    if true_flow is not None:
        flows = {"epe": forward, "epe_patch_grid": source.patch_grid_flow_to(target, quality)}
        metrics = {key: _mean_error(each, true_flow) for key, each in flows.items()}
        zero_flow = torch.zeros(1).expand(true_flow.shape)
        baselines = {"zero_flow": dict.fromkeys(metrics, _mean_error(zero_flow, true_flow))}
        del flows, true_flow  # at 8K, each flow takes 265 MB
    final = to_array(forward)[0]
    forward = _as_tensor(final)
    height, width = final.shape[:2]
    scale = colour_scale(final)
    write_image(out, flow_colours(final, scale), drawn=True)
    if save:
        write_flow(save, final)
    if views:
        backward = target.flow_to(source, quality).cpu()
        drawn = draw_views(first, second, forward, backward)
        for path, pixels in zip(FlowViews.paths(views), drawn, strict=True):
            write_image(path, pixels, drawn=True)
    return FlowResult(
        out, width, height, 1, scale, warnings, save, metrics, baselines, final, views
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


def _size_text(array: np.ndarray) -> str:
    return f"{array.shape[1]}x{array.shape[0]}"
