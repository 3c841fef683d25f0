"""Trivial forecasts: what the training labels say at a like time, or in the predicted step."""

from typing import NamedTuple

import numpy as np

from medosjepa.core.settings.medos import Vocabulary
from medosjepa.datasets.episode import class_indices
from medosjepa.datasets.forecasts import forecast_targets, next_step_indices
from medosjepa.datasets.predictions import Predictions
from medosjepa.features.labelled_video import LabelledVideo

_NEIGHBOURS = 1 / 3  # the share of a step's training labels, nearest in time, that are asked
_CLOCK_POINTS = 64  # times within a step at which the guess is worked out


class _StepGuesses(NamedTuple):
    typical: float
    clock: np.ndarray  # (_CLOCK_POINTS,), seconds since the start
    by_clock: np.ndarray  # (_CLOCK_POINTS,), the typical value near each of those times


class ForecastBaselines:
    """Each guess is the median time, or the commonest next step, among some training samples.

    - "majority" asks them all.
    - "predicted_step" asks those in the step that the model has just named.
    - "clock_and_step" asks those of them that are nearest in time since the start.
    """

    def __init__(self, train: list[LabelledVideo], vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        ahead = [forecast_targets(v.features.times, v.labels.step, vocabulary) for v in train]
        times = np.concatenate([video.features.times for video in train])
        order = times.argsort()
        times = times[order]
        steps = np.concatenate([video.labels.step for video in train])
        classes = class_indices(steps, vocabulary.steps)[order]
        targets = {
            name: np.concatenate([getattr(each, name) for each in ahead])[order]
            for name in vocabulary.forecasts
        }
        if vocabulary.forecasts:
            following = next_step_indices(targets["next_step"], vocabulary.steps)
            targets["next_step"] = np.where(following < 0, np.nan, following)
        self._overall: dict[str, float] = {}
        self._by_step: dict[str, dict[int, _StepGuesses]] = {}
        for name, values in targets.items():
            known = np.isfinite(values)
            self._overall[name] = _typical(name, values[known])
            asked = {step: known & (classes == step) for step in np.unique(classes[known])}
            self._by_step[name] = {
                step: _step_guesses(name, times[rows], values[rows]) for step, rows in asked.items()
            }

    def __call__(self, times: np.ndarray, steps: np.ndarray) -> dict[str, Predictions]:
        """Each baseline's forecasts, given (N,) seconds and the (N,) predicted class indices."""
        guesses: dict[str, Predictions] = {
            "majority": {},
            "predicted_step": {},
            "clock_and_step": {},
        }
        for name, typical in self._overall.items():
            overall = np.full(len(times), typical)
            by_step = overall.copy()
            by_clock = overall.copy()
            for step, known in self._by_step[name].items():
                here = steps == step
                by_step[here] = known.typical
                by_clock[here] = known.by_clock[abs(times[here, None] - known.clock).argmin(1)]
            for guess, values in zip(guesses.values(), (overall, by_step, by_clock), strict=True):
                classes = np.arange(len(self._vocabulary.steps) + 1)
                guess[name] = values[:, None] == classes if name == "next_step" else values
        return guesses


def _typical(name: str, values: np.ndarray) -> float:
    if not len(values):
        return np.nan
    return float(
        np.bincount(values.astype(int)).argmax() if name == "next_step" else np.median(values)
    )


def _step_guesses(name: str, times: np.ndarray, values: np.ndarray) -> _StepGuesses:
    """The guesses from one step's training samples, which are sorted by time."""
    count = max(round(_NEIGHBOURS * len(values)), 1)
    starts = np.linspace(0, len(values) - count, _CLOCK_POINTS).astype(int)
    by_clock = np.array([_typical(name, values[start : start + count]) for start in starts])
    return _StepGuesses(_typical(name, values), times[starts + count // 2], by_clock)
