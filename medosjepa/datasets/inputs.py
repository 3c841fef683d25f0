"""Vitals, robot state, context and signals as arrays, and warnings of inputs that go unused."""

from dataclasses import replace

import numpy as np

from medosjepa.core.constants import TOOL_STATE
from medosjepa.core.errors import UserError
from medosjepa.core.keys import category_flags, class_key, listed_keys
from medosjepa.core.settings.medos import Vocabulary
from medosjepa.core.text import first_few
from medosjepa.datasets.episode import NO_CLASS, Signals, TimeSeries, Warn, class_indices, row_error

_MAX_CATEGORIES = 200


def signals_at(signals: Signals, vocabulary: Vocabulary, clock: np.ndarray) -> list[np.ndarray]:
    """The model's inputs besides the image, at each sample.

    Args:
        signals: One episode's inputs.
        vocabulary: Names the inputs that the model reads, in its order.
        clock: (N,) seconds, from `Signals.clock`.

    Returns:
        Vitals (N, vitals), robot state (N, tools * TOOL_STATE), context and signals
        (N, columns), in float32 with NaN where absent. A number takes one column, and categories
        take one each.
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
    others = [_signal_columns(name, signals, vocabulary, clock) for name in vocabulary.signals]
    no_columns = np.empty((count, 0))  # hstack refuses an empty list
    return [
        np.hstack([no_columns, *columns]).astype(np.float32)
        for columns in (vitals, [robot], context, others)
    ]


def categories_of(column: list[TimeSeries]) -> tuple[str, ...]:
    """The categories of one context column over several episodes; none if it is all numbers."""
    if all(series.values.dtype != object for series in column):
        return ()
    return tuple(sorted({key for series in column for key in _category_keys(series)}))


def signal_categories(name: str, column: list[TimeSeries]) -> tuple[str, ...]:
    """The same for a signal, of whose categories a cell may list several.

    The last is NO_CLASS. Without a column of its own, a pause would look like an absent signal.
    """
    categories = {each for key in categories_of(column) for each in listed_keys(key)} - {NO_CLASS}
    if len(categories) > _MAX_CATEGORIES:
        raise UserError(
            f"The signal {name} has text, and over {_MAX_CATEGORIES} different values. If it is a "
            "quantity, write only numbers."
        )
    return (*sorted(categories), NO_CLASS) if categories else ()


def warn_of_unmatched_inputs(
    signals: Signals, vocabulary: Vocabulary, remedy: str, warn: Warn
) -> None:
    """Warns of inputs that training had and `signals` lack, and of categories new to the model.

    `remedy` is a sentence, without its full stop, that says how to supply the missing inputs.
    """
    missing = _missing_inputs(signals, vocabulary)
    if missing:
        warn(f"The model was trained with {', '.join(missing)}, and goes without. {remedy}.")
    for name in vocabulary.switches:
        own = signals.columns.get(name)
        if own and own.values.dtype != object and not np.isin(own.values, (0, 1)).all():
            warn(f"{name} was 0 or 1 in training, and {own.file} has other values. Check its unit.")
    columns = [(name, signals.columns.get(name), each) for name, each in vocabulary.signals.items()]
    for name, categories in () if "context" in vocabulary.without else vocabulary.context.items():
        columns.append((f"context_{name}", signals.context.get(name), categories))
    for name, series, categories in columns:
        if not categories or series is None:
            continue
        keys = _category_keys(series)
        known = {*categories, NO_CLASS}
        unknown = np.flatnonzero(
            [key not in known and not listed_keys(key) <= known for key in keys]
        )
        if unknown.size:
            index = unknown[0]
            problem = (
                f"no training video has the {name} '{keys[index]}', so it counts as "
                f"absent. They have: {first_few(categories)}."
            )
            warn(str(row_error(series.file, series.rows[index], problem)))


def warn_of_late_inputs(signals: Signals, video: str, last_second: float, warn: Warn) -> None:
    """Warns of inputs that start after the video has ended.

    A patient monitor's export often gives the time of day, which puts all its rows too late.
    """
    starts = {f"vital_{name}": series.start[0] for name, series in signals.vitals.items()}
    starts |= {f"context_{name}": series.start[0] for name, series in signals.context.items()}
    starts |= {name: series.start[0] for name, series in signals.columns.items()}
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
    missing = [name for name in vocabulary.signals if name not in signals.columns]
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


def _signal_columns(
    name: str, signals: Signals, vocabulary: Vocabulary, clock: np.ndarray
) -> np.ndarray:
    """(N, categories) or (N, 1). Between a table's intervals, a category or a switch is off."""
    series, categories = signals.columns.get(name), vocabulary.signals[name]
    if series is None:
        return np.full((len(clock), len(categories) or 1), np.nan)
    if categories:
        keys, rows = np.unique(_category_keys(series), return_inverse=True)
        is_on = np.array([category_flags(key, categories) for key in (*keys, NO_CLASS)])
        return is_on[replace(series, values=rows).at(clock, len(keys))]
    if series.values.dtype == object:
        raise UserError(f"{name} in {series.file} must be a number, as it was in training.")
    return series.at(clock, 0 if name in vocabulary.switches else np.nan)[:, None]


def _category_keys(series: TimeSeries) -> np.ndarray:
    """The values as class keys. Numbers become text, since another episode's may be text."""
    keys = [class_key(value) if isinstance(value, str) else f"{value:g}" for value in series.values]
    return np.array(keys, object)
