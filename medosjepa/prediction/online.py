"""A fine-tuned model's predictions for one video, from its features and its signals."""

import numpy as np
import torch

from medosjepa.core.constants import MOVEMENT
from medosjepa.datasets.episode import Signals
from medosjepa.datasets.inputs import signals_at
from medosjepa.datasets.predictions import Predictions
from medosjepa.features.extraction import Chunk
from medosjepa.medos.model import MedOS
from medosjepa.medos.network import HeadOutputs
from medosjepa.medos.operation import Operation


class OnlinePredictor:
    """It is given one video's chunks in order, and uses no later frame.

    Args:
        signals: the video's vitals, robot state and context, any of which may be absent.
        starts_at: the seconds of the operation that have passed at the video's time 0, if known.
    """

    def __init__(self, model: MedOS, signals: Signals, starts_at: float | None) -> None:
        self.operation = Operation(model, starts_at)
        self._model = model
        self._signals = signals
        self._last_clock: np.ndarray | None = None

    def __call__(self, chunk: Chunk, forecast: bool = True) -> Predictions:
        """The predictions for the chunk's samples. The step's are filtered over time."""
        answers = self.operation.answer(*self.observe(chunk), chunk.times, forecast)
        return {"frame": chunk.frames, "time": chunk.times, **answers.arrays()}

    def observe(self, chunk: Chunk) -> tuple[HeadOutputs, np.ndarray]:
        """The first half of a call: what `Operation.observe` gives for this chunk."""
        vocabulary = self._model.config.vocabulary
        clock = self._signals.clock(chunk.frames, chunk.times)
        before = np.append(clock[:1] if self._last_clock is None else self._last_clock, clock[:-1])
        self._last_clock = clock[-1:]
        robot = self._signals.robot
        moves = np.full((len(clock), vocabulary.tools * MOVEMENT), np.nan, np.float32)
        if robot and robot.tools == vocabulary.tools:
            moves[:] = robot.logged_movement(before, clock).reshape(moves.shape)
        arrays = [*signals_at(self._signals, vocabulary, clock), moves]
        inputs = [torch.from_numpy(each).to(self._model.device) for each in arrays]
        return self.operation.observe(chunk.features, chunk.times, inputs)
