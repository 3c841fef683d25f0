"""MedOS in real time: one frame in, one answer out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from medosjepa.compute.devices import without_tf32
from medosjepa.core.errors import UserError
from medosjepa.mcjepa.frame_features import FrameFeatures, frame_features, motion_of
from medosjepa.mcjepa.pictures import checked_pictures
from medosjepa.medos.answers import Answers
from medosjepa.medos.network import MAX_START_SECONDS, Network
from medosjepa.medos.operation import Operation
from medosjepa.video.frames import Pixels, are_adjacent, resize_pixels, sample_interval
from medosjepa.video.tensors import to_pixels, to_tensor


@dataclass(frozen=True)
class StreamOutput:
    """The answers at one frame. Those of a head that was never trained are None."""

    time: float  # seconds
    is_sample: bool  # whether System 2 took the frame into its memory
    step: np.ndarray | None = None  # (steps,), probabilities
    action: np.ndarray | None = None  # (actions,), probabilities
    risk: float | None = None
    waypoints: np.ndarray | None = None  # (3, 6), mm and radians
    heatmap: np.ndarray | None = None  # (h, w)
    salience: np.ndarray | None = None  # (h, w), in place of the heatmap without box labels
    next_step: np.ndarray | None = None  # (steps + 1,); the last is the operation's end
    step_change: float | None = None  # minutes
    remaining: float | None = None  # minutes
    surprise: float | None = None


class Stream:
    """One video's predictor, from `MedOS.stream`. Call it with each frame.

    System 1 answers at every frame. At the model's sample rate the flow is computed too, and System
    2 and the world model are updated; their answers hold until the next sample.
    """

    def __init__(self, model: Network, starts_at: float | None) -> None:
        self._model = model
        self._rate = model.config.vocabulary.sample_rate
        self._operation = Operation(model, starts_at)
        self._time: float | None = None  # of the last frame
        self._sample: tuple[Tensor, FrameFeatures, StreamOutput] | None = None  # the last one

    @torch.no_grad()
    @without_tf32()
    def __call__(
        self,
        frame: Pixels | Tensor,
        time: float | None = None,
        vitals: Sequence[float] | Tensor | None = None,
    ) -> StreamOutput:
        """The answers at the next frame.

        Args:
            frame: RGB at any size: (H, W, 3) uint8, or a tensor (3, H, W) in [0, 1].
            time: in seconds. By default the frames are one sample apart, from 0.
            vitals: (vitals,), in their own units and the vocabulary's order, and NaN where absent.
        """
        model = self._model
        if time is None:
            time = 0.0 if self._time is None else self._time + 1 / self._rate
        if not 0 <= time < math.inf or (self._time is not None and time <= self._time):
            raise UserError(f"The time {time} must be 0 or more, and later than the last frame's.")
        if self._time is None and time > MAX_START_SECONDS:
            # The memory's times are float32, which cannot resolve a wall clock's seconds.
            raise UserError(f"The first time is {time:g} s. Count seconds from the video's start.")
        image = self._image(frame)
        inputs = model.absent_inputs(1, None if vitals is None else self._vitals(vitals))
        self._time = time
        times = np.array([time])
        operation = self._operation
        if self._sample is None:
            features = frame_features(model.backbone, image)
        else:
            last_image, last_features, last = self._sample
            if sample_interval(time, self._rate) <= sample_interval(last.time, self._rate):
                # The heads learned the motion from one sample to the next, so that is held.
                motion = motion_of(last_features.visual), last_features.own_motion
                features = frame_features(model.backbone, image).with_motion(*motion)
                fast = _first_row(operation.peek(features, times, inputs))
                return replace(last, time=time, is_sample=False, **fast)
            follows = torch.tensor(are_adjacent(np.array([np.inf, time - last.time]), self._rate))
            pair = torch.cat([last_image, image])
            features = frame_features(model.backbone, pair, follows.to(model.device))[1:]
        answers = operation.answer(*operation.observe(features, times, inputs), times)
        output = StreamOutput(float(time), True, **_first_row(answers))
        self._sample = image, features, output
        return output

    def _image(self, frame: Pixels | Tensor) -> Tensor:
        """(1, 3, S, S) at the model's size, with the resize that `predict` uses."""
        if isinstance(frame, Tensor) and frame.shape[:-2] in ((3,), (1, 3)) and frame.numel():
            frame = to_pixels(checked_pictures(frame.reshape(1, *frame.shape[-3:])))[0]
        is_pixels = isinstance(frame, np.ndarray) and frame.dtype == np.uint8
        if not (is_pixels and frame.shape[2:] == (3,) and all(frame.shape)):
            raise UserError("A frame must be a uint8 array (H, W, 3), or a float tensor (3, H, W).")
        size = self._model.config.backbone.image_size
        return to_tensor([resize_pixels(np.asarray(frame), (size, size))], self._model.device)

    def _vitals(self, vitals: Sequence[float] | Tensor) -> Tensor:
        names = self._model.config.vocabulary.vitals
        values = torch.as_tensor(vitals, dtype=torch.float32, device=self._model.device).view(1, -1)
        if values.shape[1] != len(names):
            raise UserError(f"This model takes {len(names)} vitals: {', '.join(names) or 'none'}.")
        return values


def _first_row(answers: Answers) -> dict[str, Any]:
    """The first sample's answers that `StreamOutput` has a field for, as arrays and floats."""
    names = {each.name for each in fields(StreamOutput)}
    rows = {name: values[0] for name, values in answers.arrays().items() if name in names}
    return {name: row if row.ndim else float(row) for name, row in rows.items()}
