"""`frame_order`: how well an encoder puts the frames of operations that it never saw in order.

A ridge regression from CLS tokens to progress is fitted on training operations, afresh at each
scoring. So the start, which has no head for this, is scored in the same way as the model.
"""

import numpy as np
import torch
from torch import Tensor

from medosjepa.compute.devices import uses_bfloat16
from medosjepa.compute.ops import resize
from medosjepa.core.indices import evenly_spaced
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.evaluation.embedding_metrics import order_accuracy
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.pretraining.data.loader import read_once
from medosjepa.pretraining.data.sampler import ClipSampler
from medosjepa.pretraining.data.shuffle_buffer import Clips, Moments
from medosjepa.pretraining.data.timelines import Track, operations, spread_places
from medosjepa.pretraining.objectives.course import MIN_SECONDS_APART

# On each side, training and held out: the most operations, frames of one, and frames in all.
_MAX_OPERATIONS = 24
_MAX_FRAMES_OF_ONE = 96
_MAX_FRAMES = 384
# On the mean squared error of standardised tokens. A weaker penalty lets the regression use what
# the model has learned by heart of the training operations.
_RIDGE = 10.0
_BATCH_SIZE = 16


class FrameOrder:
    """Scores a model on the sampler's held-out operations, always with the same frames."""

    def __init__(self, sampler: ClipSampler, config: PretrainConfig) -> None:
        self._config = config
        self._training = self._read(sampler, sampler.timelines.training_tracks)
        self._held_out = self._read(sampler, sampler.timelines.held_out)

    def __call__(self, model: MCJEPA) -> float:
        """The mean over the held-out operations, in percent. NaN if the tokens are not finite."""
        train, test = (self._cls_tokens(model, each) for each in (self._training, self._held_out))
        if not (train.isfinite().all() and test.isfinite().all()):
            return float("nan")
        mean, deviation = train.mean(0), train.std(0) + 1e-6
        train, test = (train - mean) / deviation, (test - mean) / deviation
        progress = Moments(*self._training.moments.double().T).progress
        kernel = train @ train.T + _RIDGE * len(train) * torch.eye(len(train))
        lateness = test @ train.T @ torch.linalg.solve(kernel, progress - progress.mean())
        moments = Moments(*self._held_out.moments.T)
        by_operation = (moments.timeline == each for each in moments.timeline.unique())
        scores = [
            order_accuracy(lateness[rows], moments.seconds[rows], MIN_SECONDS_APART)
            for rows in by_operation
        ]
        return float(np.mean(scores))

    def _read(self, sampler: ClipSampler, tracks: list[Track]) -> Clips:
        whole = operations(tracks)
        chosen = [whole[index] for index in evenly_spaced(len(whole), _MAX_OPERATIONS)]
        count = min(_MAX_FRAMES // len(chosen), _MAX_FRAMES_OF_ONE)
        places = [place for parts in chosen for place in spread_places(parts, count)]
        return read_once(sampler.stills, places, self._config)

    def _cls_tokens(self, model: MCJEPA, stills: Clips) -> Tensor:
        """(N, width) in float64 on the CPU, of frames at the size at which the model is used."""
        device = next(model.parameters()).device
        size = [model.config.image_size] * 2
        bfloat16 = uses_bfloat16(device, self._config.precision)
        tokens = []
        for frames in stills.frames[:, 0].split(_BATCH_SIZE):
            images = resize(frames.to(device) / 255, size)
            with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
                tokens.append(model.encoder.cls(images).cpu().double())
        return torch.cat(tokens)
