"""Vitals, robot state and context as input arrays, and warnings about inputs that go unused."""

from dataclasses import replace

import numpy as np

from medosjepa.core.constants import TOOL_STATE
from medosjepa.core.errors import UserError
from medosjepa.core.settings.medos import Vocabulary
from medosjepa.datasets.episode import (
    Signals,
    TimeSeries,
    Warn,
    class_indices,
    class_key,
    row_error,
)


def signals_at(signals: Signals, vocabulary: Vocabulary, clock: np.ndarray) -> list[np.ndarray]:
    """The model's inputs besides the image, at each sample.

    Args:
        signals: One episode's inputs.
        vocabulary: Names the inputs that the model reads, in its order.
        clock: (N,) seconds, from `Signals.clock`.

    Returns:
        Vitals (N, vitals), robot state (N, tools * TOOL_STATE) and context (N, columns), in
        float32 with NaN where absent. A numeric context takes one column; a category is one-hot.
    """
    count = len(clock)
    vitals = [_numeric_column(signals.vitals.get(name), clock) for name in vocabulary.vitals]
    if signals.robot and signals.robot.tools == vocabulary.tools:
        robot = signals.robot.state(clock).reshape(count, -1)
    else:
        robot = np.full((count, vocabulary.tools * TOOL_STATE), np.nan)
    context = [
        _context_columns(name, signals.context.get(name), categories, clock)
        for name, categories in vocabulary.context.items()
    ]
    no_columns = np.empty((count, 0))  # hstack refuses an empty list
    return [
        np.hstack([no_columns, *columns]).astype(np.float32)
        for columns in (vitals, [robot], context)
    ]


def categories_of(column: list[TimeSeries]) -> tuple[str, ...]:
    """The categories of one context column over several episodes; none if it is all numbers."""
    if all(series.values.dtype != object for series in column):
        return ()
    return tuple(sorted({key for series in column for key in _category_keys(series)}))


def warn_of_unmatched_inputs(
    signals: Signals, vocabulary: Vocabulary, remedy: str, warn: Warn
) -> None:
    """Warns of inputs that training had and `signals` lack, and of categories new to the model.

    `remedy` is a sentence, without its full stop, that says how to supply the missing inputs.
    """
    missing = _missing_inputs(signals, vocabulary)
    if missing:
        warn(f"The model was trained with {', '.join(missing)}, and goes without. {remedy}.")
    if "context" in vocabulary.without:
        return
    for name, categories in vocabulary.context.items():
        series = signals.context.get(name)
        if not categories or series is None:
            continue
        keys = _category_keys(series)
        unknown = np.flatnonzero(class_indices(keys, categories) < 0)
        if unknown.size:
            index = unknown[0]
            problem = (
                f"no training video has the context_{name} '{keys[index]}', so it counts as "
                f"absent. They have: {', '.join(categories[:10])}."
            )
            warn(str(row_error(series.file, series.rows[index], problem)))


def warn_of_late_inputs(signals: Signals, video: str, last_second: float, warn: Warn) -> None:
    """Warns of inputs that start after the video has ended.

    A patient monitor's export often gives the time of day, which puts all its rows too late.
    """
    starts = {f"vital_{name}": series.start[0] for name, series in signals.vitals.items()}
    starts |= {f"context_{name}": series.start[0] for name, series in signals.context.items()}
    if signals.robot:
        starts["the pose"] = signals.robot.time[0]
    late = [name for name, start in starts.items() if start > last_second]
    if late:
        warn(
            f"The values of {', '.join(late)} start after {video} ends, at {last_second:.0f} s, so "
            "none is used. Count the times from the video's start."
        )


def _missing_inputs(signals: Signals, vocabulary: Vocabulary) -> list[str]:
    """The inputs that the model reads and `signals` lack, named as a warning names them."""
    missing = []
    if "vitals" not in vocabulary.without:
        missing += [f"vital_{name}" for name in vocabulary.vitals if name not in signals.vitals]
    if "context" not in vocabulary.without:
        missing += [f"context_{name}" for name in vocabulary.context if name not in signals.context]
    has_robot = signals.robot is not None and signals.robot.tools == vocabulary.tools
    if "robot" not in vocabulary.without and vocabulary.tools and not has_robot:
        missing.append(f"the pose of {vocabulary.tools} tool(s)")
    return missing


def _numeric_column(series: TimeSeries | None, clock: np.ndarray) -> np.ndarray:
    """(N, 1), with NaN where the input is absent."""
    if series is None:
        return np.full((len(clock), 1), np.nan)
    return series.at(clock, np.nan)[:, None]


def _context_columns(
    name: str, series: TimeSeries | None, categories: tuple[str, ...], clock: np.ndarray
) -> np.ndarray:
    """(N, categories) one-hot or, without categories, (N, 1). NaN where absent or unknown."""
    if not categories:
        if series is not None and series.values.dtype == object:
            raise UserError(
                f"context_{name} in {series.file} must be a number, as it was in training."
            )
        return _numeric_column(series, clock)
    if series is None:
        return np.full((len(clock), len(categories)), np.nan)
    keys = replace(series, values=_category_keys(series)).at(clock, "")
    indices = class_indices(keys, categories)[:, None]
    return np.where(indices < 0, np.nan, indices == np.arange(len(categories)))


def _category_keys(series: TimeSeries) -> np.ndarray:
    """The values as class keys. Numbers become text, since another episode's may be text."""
    keys = [class_key(value) if isinstance(value, str) else f"{value:g}" for value in series.values]
    return np.array(keys, object)
