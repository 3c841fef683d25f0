"""`segment`: masks for pictures, videos and arrays."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from medosjepa.compute.devices import choose_device, without_tf32
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.settings.choices import choice
from medosjepa.core.storage.default_paths import default_folder
from medosjepa.core.storage.files import StrPath, sole_writer
from medosjepa.datasets.sources import one_source
from medosjepa.mcjepa.backbone import hash_with_weights
from medosjepa.segmenting.inputs import find_items
from medosjepa.segmenting.job import SegmentJob, SegmentResult, array_result, masks_of_frames
from medosjepa.segmenting.truth import Truth
from medosjepa.video.arrays import Frames, as_array, frames_of
from medosjepa.video.viewing import Viewing
from medosjepa.weights.store import STARTER, load_segmenter, read_card
from medosjepa.workflows.arguments import Paths, as_paths, check_fps, split_names
from medosjepa.workflows.carry import carry_in_array, carry_in_video

_MAX_PICKS = 1000


@without_tf32()
def segment(
    inputs: Paths | Frames,
    *,
    model: StrPath | None = None,
    from_mask: StrPath | np.ndarray | None = None,
    frame: int | None = None,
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

    With `from_mask`, that mask is carried from its `frame` through one video, by any model.

    For RGB uint8 arrays, (H, W, 3) or (N, H, W, 3), nothing is written, and the result has their
    `masks`. With `fps` they are a video at that rate, whose masks are steadied.
    """
    recorder = WarningRecorder(observer)
    torch_device = choose_device(device, recorder.warn)
    format = choice("segment --format", format)
    check_fps(fps)
    viewing = Viewing.of(layout, tone)
    if pick is not None and not 1 <= pick <= _MAX_PICKS:
        raise UserError(f"--pick is {pick}. Give a number of frames from 1 to {_MAX_PICKS}.")
    if truth and pick:
        raise UserError("--pick is for frames without labels, so leave --truth out.")
    names = split_names(instruments)
    if names and not truth:
        raise UserError("--instruments names classes of the true masks. Give those with --truth.")
    pixels = as_array(inputs)
    if pixels is not None and (out or overlay or pick or truth or format != "png"):
        raise UserError("Nothing is written for arrays. Leave out all that names or draws files.")
    paths = as_paths(inputs) if pixels is None else []  # type: ignore[arg-type]

    if from_mask is not None:
        if pick or truth or len(paths) > 1:
            raise UserError("--from takes one video, and neither --pick nor --truth.")
        mask = from_mask if isinstance(from_mask, np.ndarray) else Path(from_mask)
        how = (fps, mask, frame, model or STARTER, torch_device)
        if pixels is not None:
            return carry_in_array(pixels, *how, recorder)
        source = one_source(paths[0], folder_fps, viewing)
        named = [*paths, mask] if isinstance(mask, Path) else paths
        out = Path(out or default_folder("segment", named))
        return carry_in_video(paths[0], source, *how, out, format, overlay, recorder)
    if frame is not None:
        raise UserError("--frame is the frame of a drawn mask. Give that with --from.")
    if model is None:
        raise UserError("Give --model, a run that has a segmenter, or --from, a mask to carry.")

    segmenter = load_segmenter(model)
    model_hash = hash_with_weights(segmenter.classes.model_dump_json(), segmenter)
    segmenter.to(torch_device)
    if pixels is not None:
        masks = (mask for _, _, mask in masks_of_frames(segmenter, frames_of(pixels, fps)))
        return array_result(masks, pixels, segmenter.classes)
    out = Path(out or default_folder("pick" if pick else "segment", paths))
    items, skipped = find_items(paths, out, fps, folder_fps, viewing)
    true_masks = None
    if truth:
        true_masks = Truth.read(Path(truth), items, read_card(model), names, recorder)
    with sole_writer(out / "segment"):
        job = SegmentJob(segmenter.classes, model_hash, out, format, pick, recorder)
        job.check_folder(items, fps)
        for name, reason in skipped.items():
            job.skipped.add(name, reason)
        done = job.segment(segmenter, job.pick(segmenter, items, pick) if pick else items)
        result = job.finish(done, overlay)
        if not true_masks:
            return result
        metrics, baselines = true_masks.scores(
            [item for item, _ in done], lambda each: next(job.store.read(each)), recorder
        )
        return replace(result, metrics=metrics, baselines=baselines)
