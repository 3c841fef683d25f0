"""A fine-tuned model's predictions for one video, from its features and its signals."""

import numpy as np
import torch

from medosjepa.core.constants import MOVEMENT
from medosjepa.datasets.episode import Signals
from medosjepa.datasets.inputs import signals_at
from medosjepa.datasets.predictions import Predictions
from medosjepa.features.extraction import Chunk
from medosjepa.medos.model import MedOS
from medosjepa.medos.network import HeadOutputs, Inputs
from medosjepa.medos.operation import Operation


class OnlinePredictor:
    """It is given one video's chunks in order, and uses no later frame.

    Args:
        signals: the video's other inputs, any of which may be absent.
        starts_at: the seconds of the operation that have passed at the video's time 0, if known.
    """

    def __init__(self, model: MedOS, signals: Signals, starts_at: float | None) -> None:
        self.operation = Operation(model, starts_at)
        self._model = model
        self._signals = signals
        self._last_clock: np.ndarray | None = None

    def __call__(self, chunk: Chunk) -> Predictions:
        """The predictions for the chunk's samples."""
        return self.answer(self.observe(chunk), chunk)

    def answer(self, outputs: HeadOutputs, chunk: Chunk) -> Predictions:
        answers = self.operation.answer(outputs, torch.from_numpy(chunk.times))
        return {"frame": chunk.frames, "time": chunk.times, **answers.arrays()}

    def observe(self, chunk: Chunk) -> HeadOutputs:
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
        inputs = Inputs(*(torch.from_numpy(each).to(self._model.device) for each in arrays))
        return self.operation.observe(chunk.features, torch.from_numpy(chunk.times), inputs)
