"""What a model's heads give on a video that it was not trained on: whole, and in stretches."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from medosjepa.datasets.episode import Signals
from medosjepa.features.extraction import Chunk
from medosjepa.features.labelled_video import LabelledVideo
from medosjepa.finetuning.data.training_set import INPUT_DROPOUT, TrainingSet
from medosjepa.medos.model import MedOS
from medosjepa.medos.network import HeadOutputs
from medosjepa.prediction.online import OnlinePredictor

_STRETCHES = 6  # of each video
_TOLD_SHARE = 0.15  # of the stretches, whose place in the operation is given


@dataclass(frozen=True)
class HeldOut:
    """One pass over the `rows` of a video."""

    model: MedOS
    outputs: HeadOutputs
    labels: TrainingSet  # of this whole video alone
    rows: slice
    start: float  # what the model is told of the video's start: 0, or NaN for nothing

    @property
    def is_whole(self) -> bool:
        return self.rows == slice(None)


def hold_out(model: MedOS, video: LabelledVideo, chunks: Iterable[Chunk]) -> list[HeldOut]:
    """The whole video with its start given and without, since one calibration must serve both."""
    outputs = _outputs(model, video.episode.signals, chunks)
    labels = TrainingSet([video], model.config.vocabulary, model.device)
    return [HeldOut(model, outputs, labels, slice(None), start) for start in (0.0, math.nan)]


def stretches_of(whole: HeldOut, video: LabelledVideo, seed: int) -> Iterator[HeldOut]:
    """Passes that begin anywhere. A few seconds, a minute and an hour are about equally usual."""
    rng = np.random.default_rng([seed, int(video.features.video_hash, 16)])
    count = len(video.clock)
    for share in (np.arange(_STRETCHES) + rng.random(_STRETCHES)) / _STRETCHES:
        length = math.ceil(count ** (0.3 + 0.6 * share))
        first = int(rng.integers(count - length + 1))
        rows = slice(first, first + length)
        signals = video.episode.signals
        if rng.random() < INPUT_DROPOUT:
            signals = replace(signals, vitals={}, context={}, robot=None)
        outputs = _outputs(whole.model, signals, video.features.chunks(whole.model.device, rows))
        start = 0.0 if rng.random() < _TOLD_SHARE else math.nan
        yield replace(whole, outputs=outputs, rows=rows, start=start)


def _outputs(model: MedOS, signals: Signals, chunks: Iterable[Chunk]) -> HeadOutputs:
    predictor = OnlinePredictor(model, signals, None)
    parts = [
        (each.readouts, each.observed, each.switches) for each in map(predictor.observe, chunks)
    ]
    readouts, observed, switches = zip(*parts, strict=True)
    joined = {head: torch.cat([each[head] for each in readouts], 1) for head in readouts[0]}
    return HeadOutputs(joined, torch.empty(0), torch.cat(observed), torch.cat(switches))
