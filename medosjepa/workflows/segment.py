"""`segment`: masks for pictures, videos and arrays."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from medosjepa.compute.devices import choose_device, without_tf32
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.settings.choices import choice
from medosjepa.core.storage.default_paths import default_folder
from medosjepa.core.storage.files import StrPath, sole_writer
from medosjepa.evaluation.scoring import Scores
from medosjepa.mcjepa.backbone import hash_with_weights
from medosjepa.segmenting.arrays import masks_of_array
from medosjepa.segmenting.inputs import find_items
from medosjepa.segmenting.job import SegmentJob, SegmentResult
from medosjepa.segmenting.truth import Truth
from medosjepa.video.viewing import Viewing
from medosjepa.weights.store import load_segmenter, read_card
from medosjepa.workflows.arguments import Paths, as_paths, split_names

_MAX_PICKS = 1000


@without_tf32()
def segment(
    inputs: Paths | np.ndarray | Sequence[np.ndarray],
    *,
    model: StrPath,
    out: StrPath | None = None,
    fps: float | None = None,
    format: str = "png",
    overlay: bool = False,
    pick: int | None = None,
    truth: StrPath | None = None,
    instruments: str | int | Sequence[str | int] = (),
    folder_fps: float | None = None,
    layout: str | None = "auto",
    tone: str | None = "auto",
    device: str | None = None,
    observer: Observer | None = None,
) -> SegmentResult:
    """Write the masks of pictures, videos and folders of them. The same call resumes.

    For RGB uint8 arrays, (H, W, 3) or (N, H, W, 3), nothing is written, and the result has their
    `masks`. With `fps` they are a video at that rate, whose masks are steadied.
    """
    recorder = WarningRecorder(observer)
    torch_device = choose_device(device, recorder.warn)
    format = choice("segment --format", format)
    if fps is not None and not 0 < fps < math.inf:
        raise UserError(f"--fps is {fps}. Give a rate above 0, or leave it out for every frame.")
    if pick is not None and not 1 <= pick <= _MAX_PICKS:
        raise UserError(f"--pick is {pick}. Give a number of frames from 1 to {_MAX_PICKS}.")
    if truth and pick:
        raise UserError("--pick is for frames without labels, so leave --truth out.")
    names = split_names([str(each) for each in np.atleast_1d(instruments)])
    if names and not truth:
        raise UserError("--instruments names classes of the true masks. Give those with --truth.")
    segmenter = load_segmenter(model)
    model_hash = hash_with_weights(segmenter.classes.model_dump_json(), segmenter)
    segmenter.to(torch_device)
    classes = dict(zip(segmenter.classes.names, segmenter.classes.values, strict=True))
    if (frames := _as_array(inputs)) is not None:
        if out or overlay or pick or truth or format != "png":
            raise UserError("Nothing is written for arrays. Give only model, fps and device.")
        masks = masks_of_array(segmenter, frames, fps)
        return SegmentResult(None, classes, math.prod(masks.shape[:-2]), masks=masks)

    paths = as_paths(inputs)  # type: ignore[arg-type]
    out = Path(out or default_folder("pick" if pick else "segment", paths))
    items, skipped = find_items(paths, out, fps, folder_fps, Viewing.of(layout, tone))
    true_masks = None
    if truth:
        true_masks = Truth.read(Path(truth), items, read_card(model), names, recorder)
    # Beside a tool's file, which people correct, a folder masks/ would pass for the labels.
    masks_folder = ".masks" if format != "png" else "masks" if pick else ""
    with sole_writer(out / "segment"):
        job = SegmentJob(segmenter, model_hash, out, masks_folder, recorder)
        batch = ascii([model_hash, format, pick, fps, [each.name.as_posix() for each in items]])
        job.check_folder(items, format, batch if masks_folder else None)
        for name, reason in skipped.items():
            job.skip(name, reason)
        done = job.segment(job.pick(items, pick) if pick else items)
        items = [item for item, _ in done]
        results = [
            replace(each, overlay=job.draw_overlay(item)) if overlay else each
            for item, each in done
        ]
        annotations = job.write_annotations(items, format) if format != "png" else None
        metrics: Scores = {}
        baselines: dict[str, Scores] = {}
        if true_masks:
            metrics, baselines = true_masks.scores(
                items, lambda each: next(job.store.read(each)), recorder
            )
    count = sum(each.frames for each in results)
    return SegmentResult(
        out,
        classes,
        count,
        results,
        annotations,
        metrics,
        baselines,
        job.skipped,
        recorder.warnings,
    )


def _as_array(inputs: object) -> np.ndarray | None:
    """The frames in an array or a list of arrays, or None for paths."""
    if isinstance(inputs, np.ndarray):
        return inputs
    listed: Sequence[Any] = inputs if isinstance(inputs, list | tuple) else [inputs]
    if all(isinstance(each, str | os.PathLike) for each in listed):
        return None
    if not all(isinstance(each, np.ndarray) for each in listed):
        raise UserError(
            "Give paths, a NumPy array or a list of either. np.asarray converts a picture."
        )
    if len({each.shape for each in listed}) > 1:
        raise UserError(
            "The frames differ in size. Give those of each size in a call of their own."
        )
    return np.stack(listed)
