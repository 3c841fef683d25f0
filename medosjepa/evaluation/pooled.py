"""Scores of several videos that come from their summed counts, and are no mean of theirs."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any


class Pooled(float):
    """A score that keeps the counts that it came from, so that several can be pooled.

    A few samples always seem miscalibrated, and a few pixels of a class give a wild IoU.
    """

    counts: Any  # an array or a Counter
    _formula: Callable[[Any], float]

    @classmethod
    def of(cls, formula: Callable[[Any], float], counts: Any) -> "Pooled":
        score = cls(formula(counts))
        score.counts = counts
        score._formula = formula
        return score

    @classmethod
    def together(cls, scores: Sequence["Pooled"]) -> "Pooled":
        return cls.of(scores[0]._formula, reduce(add, (score.counts for score in scores)))
