"""Indices into a sequence: evenly spaced ones, and the bounds of its runs."""

import numpy as np


def evenly_spaced(total: int, count: int) -> list[int]:
    """Up to `count` distinct indices into `total` items, from the first to the last."""
    return np.unique(np.linspace(0, total - 1, count).astype(int)).tolist()


def run_bounds(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The runs of equal neighbours in (N,) values: their first indices, and one past their last."""
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return np.append(0, changes), np.append(changes, len(values))
