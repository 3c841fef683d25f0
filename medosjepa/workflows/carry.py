"""`segment --from`: a mask that was drawn on one frame, carried through its video."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from medosjepa.core.errors import UserError
from medosjepa.core.observer import WarningRecorder
from medosjepa.core.storage.files import StrPath, sole_writer
from medosjepa.datasets.sources import relative_name
from medosjepa.segmenting.both_ways import Carrying, find_frame, rereader
from medosjepa.segmenting.drawn_mask import frame_in_name, read_drawn
from medosjepa.segmenting.inputs import Video
from medosjepa.segmenting.job import SegmentJob, SegmentResult, array_result
from medosjepa.video.arrays import frames_of
from medosjepa.video.frames import Source
from medosjepa.video.images import expected_end
from medosjepa.weights.backbones import open_backbone


def carry_in_array(
    pixels: np.ndarray,
    fps: float | None,
    mask: Path | np.ndarray,
    number: int | None,
    model: StrPath,
    device: torch.device,
    recorder: WarningRecorder,
) -> SegmentResult:
    frames = list(frames_of(pixels, fps))
    frame = find_frame(frames, number or 0, "The array")
    drawn = read_drawn(mask, frame.size)
    encoder = open_backbone(model, recorder).network.encoder.to(device)
    carrying = Carrying(encoder, drawn, frame, recorder)
    masks = carrying.masks(
        frames, lambda numbers, size: [frames[each].pixels(size) for each in numbers], len(frames)
    )
    result = array_result((mask for _, _, mask in masks), pixels, drawn.classes)
    return replace(result, lost=carrying.lost, warnings=recorder.warnings)


def carry_in_video(
    root: Path,
    source: Source,
    fps: float | None,
    mask: Path | np.ndarray,
    number: int | None,
    model: StrPath,
    device: torch.device,
    out: Path,
    format: str,
    overlay: bool,
    recorder: WarningRecorder,
) -> SegmentResult:
    video = Video(relative_name(source, root), source, fps)
    if root.is_dir() and root.resolve().is_relative_to(out.resolve()):
        raise UserError(f"{out} holds the inputs. Give the results a folder of their own.")
    if number is None:
        named = frame_in_name(mask, video.name.name) if isinstance(mask, Path) else None
        number = next(source.frames(recorder.warn)).number if named is None else named
        recorder.note(f"The mask is taken to be of frame {number}. --frame names another.")
    frame = find_frame(source.frames(recorder.warn), number, source.name)
    drawn = read_drawn(mask, frame.size)
    encoder = open_backbone(model, recorder).network.encoder
    carrying = Carrying(encoder.to(device), drawn, frame, recorder)
    with sole_writer(out / "segment"), ExitStack() as stack:
        job = SegmentJob(drawn.classes, carrying.key, out, format, None, recorder)
        job.check_folder([video], fps)
        frames = video.frames(recorder.warn)
        done = job.carry(
            video, carrying.masks(frames, rereader(source, stack), expected_end(source))
        )
        job.write_lost(video, carrying.lost)
        return replace(job.finish([(video, done)], overlay), lost=carrying.lost)
