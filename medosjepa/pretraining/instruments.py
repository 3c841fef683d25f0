"""The last stage of `pretrain`: the instrument segmenter's length, its frames, and its report."""

from pathlib import Path

import numpy as np
import torch

from medosjepa.archive.store import PreparedCopy
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.pretraining.data.timelines import Place, Timelines, spread_places
from medosjepa.reporting.mask_overlays import MaskPainter, thumbnail
from medosjepa.reporting.page import Page
from medosjepa.segmenter.model import Segmenter
from medosjepa.video.frames import Pixels, resize_pixels

MIN_STEPS = 150  # fewer give no usable masks
_MAX_STEPS = 2000
# Its steps for each of the run's, at a content batch of this size or more. They cost far less.
_STEPS_A_STEP = 1.5
_FULL_BATCH = 24
_STEPS_A_FRAME = 4
_MAX_FRAMES = 400
_SHOWN_ROWS = 3
_SHOWN_COLUMNS = 6


def segmenter_steps(config: PretrainConfig, run_steps: int) -> int:
    """The user's `segmenter_steps`, or as many as add under a fifth to the run's time, or none."""
    if config.segmenter_steps is not None:
        return config.segmenter_steps
    steps = round(run_steps * _STEPS_A_STEP * min(config.content_frames / _FULL_BATCH, 1))
    return min(steps, _MAX_STEPS) if steps >= MIN_STEPS else 0


def training_frames(timelines: Timelines, steps: int, size: tuple[int, int]) -> list[Pixels]:
    """Whole frames at `size`, (H, W). Patients count nearly alike, for their variety."""
    count = min(steps // _STEPS_A_FRAME + 1, _MAX_FRAMES)
    weights = np.sqrt(timelines.worth())
    quotas = np.diff(np.rint(count * np.cumsum(weights) / weights.sum()), prepend=0).astype(int)
    return [
        resize_pixels(_read(place), size[::-1])
        for patient, quota in zip(timelines.training, quotas, strict=True)
        if quota
        for place in spread_places(patient, quota)
    ]


@torch.no_grad()
def add_instrument_masks(
    page: Page, segmenter: Segmenter, timelines: Timelines, names: dict[PreparedCopy, str]
) -> None:
    page.section(
        "Instrument masks",
        "On held-out frames, learned with no labels. medosjepa segment gives them for any picture "
        "or video.",
    )
    painter = MaskPainter(segmenter.classes.names)
    shown = []
    for place in spread_places(timelines.held_out, _SHOWN_ROWS * _SHOWN_COLUMNS):
        frame = _read(place)
        mask = segmenter(torch.from_numpy(frame)[None].to(segmenter.device))[0].cpu().numpy()
        shown.append((painter.overlay(thumbnail(frame), mask), caption_of(place, names)))
    for start in range(0, len(shown), _SHOWN_COLUMNS):
        page.frames(shown[start : start + _SHOWN_COLUMNS])


def caption_of(place: Place, names: dict[PreparedCopy, str]) -> str:
    track, row = place
    return f"{Path(names[track.copy]).name} at {track.copy.table()['time'][row]:.0f} s"


def _read(place: Place) -> Pixels:
    track, row = place
    entry = track.copy.table()[row]
    return track.copy.read(int(entry["part"]), [int(entry["offset"])])[0]
