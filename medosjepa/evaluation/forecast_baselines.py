"""Trivial forecasts: what the training labels say at a like time, or in the predicted step."""

import numpy as np

from medosjepa.core.config import Vocabulary
from medosjepa.datasets.episode import class_indices
from medosjepa.datasets.forecasts import forecast_targets, next_step_indices
from medosjepa.evaluation.labelled_video import LabelledVideo
from medosjepa.inference.predictions import Predictions

_NEIGHBOURS = 1 / 3  # the share of a step's training labels, nearest in time, that are asked
_CLOCK_POINTS = 64  # times within a step at which the guess is worked out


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
        self._times = times[order]
        steps = np.concatenate([video.labels.step for video in train])
        self._steps = class_indices(steps, vocabulary.steps)[order]
        self._targets = {
            name: np.concatenate([getattr(each, name) for each in ahead])[order]
            for name in vocabulary.forecasts
        }
        if vocabulary.forecasts:
            classes = next_step_indices(self._targets["next_step"], vocabulary.steps)
            self._targets["next_step"] = np.where(classes < 0, np.nan, classes)

    def __call__(self, times: np.ndarray, steps: np.ndarray) -> dict[str, Predictions]:
        """Each baseline's forecasts, given (N,) seconds and the (N,) predicted class indices."""
        guesses: dict[str, Predictions] = {
            "majority": {},
            "predicted_step": {},
            "clock_and_step": {},
        }
        for name, targets in self._targets.items():
            known = np.isfinite(targets)
            overall = np.full(len(times), _typical(name, targets[known]))
            by_step = overall.copy()
            by_clock = overall.copy()
            for step in np.intersect1d(steps, self._steps[known]):
                asked = known & (self._steps == step)
                here = steps == step
                by_step[here] = _typical(name, targets[asked])
                by_clock[here] = _nearest(name, self._times[asked], targets[asked], times[here])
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


def _nearest(
    name: str, known_times: np.ndarray, values: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """The typical value of the known samples nearest each of `times`. They are sorted by time."""
    count = max(round(_NEIGHBOURS * len(values)), 1)
    starts = np.linspace(0, len(values) - count, _CLOCK_POINTS).astype(int)
    typical = np.array([_typical(name, values[start : start + count]) for start in starts])
    return typical[abs(times[:, None] - known_times[starts + count // 2]).argmin(1)]
