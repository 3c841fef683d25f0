"""Trivial forecasts: typical training labels, overall, in the predicted step or at that time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from medosjepa.core.constants import STEP_CHANGE_CAP
from medosjepa.core.settings.medos import Vocabulary
from medosjepa.datasets.episode import class_indices
from medosjepa.datasets.forecasts import forecast_targets, next_step_indices
from medosjepa.datasets.labels import Labels
from medosjepa.datasets.predictions import Predictions

_NEIGHBOURS = 1 / 3  # the share of a step's training labels, nearest in time, that a guess uses
_CLOCK_POINTS = 64  # times within a step at which the guess is worked out


class _StepGuesses(NamedTuple):
    typical: float
    clock: np.ndarray  # (_CLOCK_POINTS,), seconds since the start
    by_clock: np.ndarray  # (_CLOCK_POINTS,), the typical value near each of those times


class ForecastBaselines:
    """Each guess is the median time, or the commonest next step, among some training samples.

    - "majority" uses them all.
    - "predicted_step" uses those in the step that the model has predicted.
    - "clock_and_step" uses those of them that are nearest in time since the start.

    The arguments are those of `Baselines`.
    """

    def __init__(
        self, labels: Sequence[Labels], times: Sequence[np.ndarray], vocabulary: Vocabulary
    ) -> None:
        self._vocabulary = vocabulary
        steps = [each.step for each in labels]
        ahead = [forecast_targets(t, s, vocabulary) for t, s in zip(times, steps, strict=True)]
        seconds = np.concatenate(times)
        order = seconds.argsort()
        seconds = seconds[order]
        classes = class_indices(np.concatenate(steps), vocabulary.steps)[order]
        targets = {
            name: np.concatenate([getattr(each, name) for each in ahead])[order]
            for name in vocabulary.forecasts
            if name != "until"
        }
        if "next_step" in targets:
            following = next_step_indices(targets["next_step"], vocabulary.steps)
            targets["next_step"] = np.where(following < 0, np.nan, following)
        self._overall: dict[str, float] = {}
        self._by_step: dict[str, dict[int, _StepGuesses]] = {}
        for name, values in targets.items():
            known = np.isfinite(values)
            self._overall[name] = _typical(name, values[known])
            self._by_step[name] = {}
            for step in np.unique(classes[known]):
                rows = known & (classes == step)
                self._by_step[name][step] = _step_guesses(name, seconds[rows], values[rows])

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
        if count := len(self._vocabulary.anticipated):  # nothing is ever about to begin
            guesses["majority"]["until"] = np.full((len(times), count), STEP_CHANGE_CAP)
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
