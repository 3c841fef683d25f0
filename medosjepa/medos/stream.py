"""MedOS in real time: one frame in, one answer out."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from medosjepa.compute.devices import without_tf32
from medosjepa.core.constants import MAX_OPERATION_SECONDS, TAPS
from medosjepa.core.errors import UserError
from medosjepa.core.keys import category_flags, class_key, column_name, listed_keys
from medosjepa.mcjepa.encoder import Encoding
from medosjepa.mcjepa.frame_features import frame_features
from medosjepa.mcjepa.pictures import checked_pictures
from medosjepa.medos.answers import Answers
from medosjepa.medos.network import Inputs, Network
from medosjepa.medos.operation import Operation
from medosjepa.video.frames import Pixels, are_adjacent, resize_pixels, sample_interval
from medosjepa.video.tensors import to_pixels, to_tensor


@dataclass(frozen=True)
class StreamOutput:
    """The answers at one frame. Those of a head that was never trained are None."""

    time: float  # seconds
    is_sample: bool  # if not, the frame was not looked at, and these are the last sample's answers
    step: np.ndarray | None = None  # (steps,), probabilities
    action: np.ndarray | None = None  # (actions,), probabilities
    risk: float | None = None
    waypoints: np.ndarray | None = None  # (3, 6), mm and radians
    heatmap: np.ndarray | None = None  # (h, w)
    salience: np.ndarray | None = None  # (h, w), in place of the heatmap without box labels
    next_step: np.ndarray | None = None  # (steps + 1,); the last is the operation's end
    step_change: float | None = None  # minutes
    remaining: float | None = None  # minutes
    remaining_low: float | None = None  # the ends of its 80% interval
    remaining_high: float | None = None
    until: np.ndarray | None = None  # (anticipated,), minutes until each begins, up to 5
    until_low: np.ndarray | None = None
    until_high: np.ndarray | None = None
    surprise: float | None = None


class SampleStep:
    """A network's work on one sample. `states` has all that it knows, and starts as zeros."""

    def __init__(self, model: Network, starts_at: float | None) -> None:
        self._model = model
        self.operation = Operation(model, starts_at)
        config = model.config.backbone
        side, grid = config.image_size, config.image_size // config.patch_size
        # The last sample, from which the flow starts. Its taps save running the ViT on it again.
        self.state = {
            "image": torch.zeros(1, 3, side, side, device=model.device),
            "taps": torch.zeros(TAPS, 1, grid, grid, config.width, device=model.device),
        }

    def __call__(self, image: Tensor | None, time: Tensor, inputs: Inputs) -> Answers:
        """The answers for a (1, 3, S, S) image at the model's size, at (1,) float64 seconds."""
        model, state = self._model, self.state
        if image is None:
            features = frame_features(model.backbone, state["image"])
            return self.operation(
                replace(features, visual=features.visual + torch.nan), time, inputs
            )
        follows = are_adjacent(self.operation.gaps(time), model.config.vocabulary.sample_rate)
        own = model.backbone.encoder(image)
        taps = torch.stack(own.taps)
        both = Encoding(own.cls.expand(2, -1), list(torch.cat([state["taps"], taps], 1)))
        pair = torch.cat([state["image"], image])
        features = frame_features(model.backbone, pair, follows.to(model.device).expand(2), 1, both)
        state |= {"image": image, "taps": taps}
        return self.operation(features[1:], time, inputs)


class Stream:
    """One video's predictor, from `MedOS.stream`. Call it with each frame.

    It looks at frames at the model's sample rate, and its answers hold until the next of those.
    """

    def __init__(self, model: Network, starts_at: float | None) -> None:
        self._model = model
        self._rate = model.config.vocabulary.sample_rate
        self._step = SampleStep(model, starts_at)
        self._time: float | None = None  # of the last frame
        self._sample: StreamOutput | None = None  # the last one's answers
        self._has_frames: bool | None = None

    def __call__(
        self,
        frame: Pixels | Tensor | None = None,
        time: float | None = None,
        vitals: Sequence[float] | Tensor | None = None,
        signals: Mapping[str, float | str | None] | None = None,
    ) -> StreamOutput:
        """The answers at the next frame.

        Args:
            frame: RGB at any size: (H, W, 3) uint8, or a tensor (3, H, W) in [0, 1]. An operation
                without video has None throughout.
            time: in seconds. By default the frames are one sample apart, from 0.
            vitals: (vitals,), in their own units and the vocabulary's order, and NaN where absent.
            signals: a number or a category, by the signal's heading. One left out is absent.
        """
        if time is None:
            time = 0.0 if self._time is None else self._time + 1 / self._rate
        if not 0 <= time < math.inf or (self._time is not None and time <= self._time):
            raise UserError(f"The time {time} must be 0 or more, and later than the last frame's.")
        if self._time is None and time > MAX_OPERATION_SECONDS:
            # The memory's times are float32, which cannot resolve a wall clock's seconds.
            raise UserError(f"The first time is {time:g} s. Count seconds from the video's start.")
        last = self._sample
        if last and sample_interval(time, self._rate) <= sample_interval(last.time, self._rate):
            self._time = time
            return replace(last, time=time, is_sample=False)
        model = self._model
        if "picture" in model.config.vocabulary.without:
            frame = None
        elif frame is None and (signals is None or not len(signals)):
            raise UserError("Give a frame or, for an operation without video, its signals.")
        elif self._has_frames == (frame is None):
            raise UserError("Give a frame at every call of one stream, or at none.")
        image = None if frame is None else self._image(frame)
        inputs = model.absent_inputs(1)._replace(
            signals=self._signals({} if signals is None else signals)
        )
        if vitals is not None:
            inputs = inputs._replace(vitals=self._vitals(vitals))
        self._time, self._has_frames = time, frame is not None
        with torch.no_grad(), without_tf32():
            answers = self._step(image, torch.tensor([time], dtype=torch.float64), inputs)
        self._sample = StreamOutput(float(time), True, **_first_row(answers))
        return self._sample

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

    def _signals(self, signals: Mapping[str, float | str | None]) -> Tensor:
        known = self._model.config.vocabulary.signals
        if not isinstance(signals, Mapping):
            raise UserError(f"Give the signals as a dict, with the keys {', '.join(known)}.")
        given = {column_name(name): value for name, value in signals.items()}
        if unknown := given.keys() - known.keys():
            raise UserError(
                f"{min(unknown)} is not among this model's signals: {', '.join(known) or 'none'}."
            )
        row: list[float] = []
        for name, categories in known.items():
            if (value := given.get(name)) is None:
                row += [math.nan] * (len(categories) or 1)
            elif categories:
                key = class_key(str(value))
                if not listed_keys(key) <= {*categories}:
                    warnings.warn(f"No training operation had the {name} '{key}'.", stacklevel=3)
                row += category_flags(key, categories)
            elif isinstance(value, str):
                raise UserError(f"The signal {name} must be a number, as it was in training.")
            else:
                row.append(float(value))
        return torch.tensor([row], dtype=torch.float32, device=self._model.device)


def _first_row(answers: Answers) -> dict[str, Any]:
    """The first sample's answers that `StreamOutput` has a field for, as arrays and floats."""
    names = {each.name for each in fields(StreamOutput)}
    rows = {name: values[0] for name, values in answers.arrays().items() if name in names}
    return {name: row if row.ndim else float(row) for name, row in rows.items()}
