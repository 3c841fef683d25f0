"""Indices into a sequence: evenly spaced ones, the bounds of its runs, and strips of rows."""

import numpy as np

_STRIP_PIXELS = 2**18


def evenly_spaced(total: int, count: int) -> list[int]:
    """Up to `count` distinct indices into `total` items, from the first to the last."""
    return np.unique(np.linspace(0, total - 1, count).astype(int)).tolist()


def even_slices(total: int, count: int) -> list[slice]:
    """`total` items in `count` slices, whose lengths differ by one at most."""
    return [slice(total * n // count, total * (n + 1) // count) for n in range(count)]


def run_bounds(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The runs of equal neighbours in (N,) values: their first indices, and one past their last."""
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return np.append(0, changes), np.append(changes, len(values))


def row_strips(height: int, width: int) -> list[slice]:
    """An image's rows in strips, so that the arithmetic on a huge one takes little memory."""
    rows = max(_STRIP_PIXELS // width, 1)
    return [slice(top, min(top + rows, height)) for top in range(0, height, rows)]
