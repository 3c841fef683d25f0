"""Labels that hold at the same time: several actions or boxes, and steps that contradict."""

import heapq
import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.keys import class_key
from medosjepa.datasets.episode import (
    CLASS_SEPARATOR,
    NO_CLASS,
    Dataset,
    TimeSeries,
    Warn,
    row_error,
)
from medosjepa.datasets.labels import spelled_classes

MAX_AT_ONCE = 100  # labels of one kind
_SLIP_SECONDS = 0.25  # an overlap up to this is a slip of the hand, and the later label wins
_MAX_DOUBLE_STEPS = 0.1  # of the labelled time; with more, the column holds something else
_MAX_ACTION_CELLS = 200_000_000  # labelled rows times classes, in one dataset

Combine = Callable[[np.ndarray], object]  # it makes one value of the (n, ...) that hold together


def joined_names(names: np.ndarray) -> str:
    """Class names as one cell, in which each class stands once."""
    return CLASS_SEPARATOR.join({class_key(name): name for name in names}.values())


def joined_boxes(boxes: np.ndarray) -> np.ndarray:
    """(n, max_boxes, 4) as (boxes, 4), without the padding."""
    flat = boxes.reshape(-1, 4)
    return flat[~np.isnan(flat[:, 0])]


def without_overlaps(series: TimeSeries, combine: Combine) -> TimeSeries:
    """Cuts intervals that overlap into pieces that do not, each with its combined value."""
    start = series.start
    end = series.end.copy()
    if series.values.dtype == object:
        slipped = (end[:-1] <= start[1:] + _SLIP_SECONDS) & (end[:-1] < end[1:])
        slipped &= start[1:] - start[:-1] > _SLIP_SECONDS
        end[:-1][slipped] = np.minimum(end[:-1], start[1:])[slipped]
    if (end[:-1] <= start[1:]).all():
        return replace(series, end=end)

    edges = np.unique([start, end])
    holding: list[tuple[float, int]] = []  # a heap of each interval's end and index
    pieces = []
    following = 0
    for piece, time in enumerate(edges[:-1]):
        while following < len(start) and start[following] <= time:
            heapq.heappush(holding, (end[following], following))
            following += 1
        while holding and holding[0][0] <= time:
            heapq.heappop(holding)
        if len(holding) > MAX_AT_ONCE:
            problem = (
                f"over {MAX_AT_ONCE} labels hold at once. Check the ends, and the video column."
            )
            raise row_error(series.file, series.rows[following - 1], problem)
        if indices := sorted(index for _, index in holding):
            pieces.append((piece, series.rows[indices[-1]], combine(series.values[indices])))
    numbers, rows, combined = zip(*pieces, strict=True)
    if series.values.ndim == 3:  # boxes, whose number differs from piece to piece
        values = np.full((len(combined), max(map(len, combined)), 4), np.nan)
        for padded, boxes in zip(values, combined, strict=True):
            padded[: len(boxes)] = boxes
    else:
        values = np.array(combined, series.values.dtype)
    return TimeSeries(series.file, rows, edges[:-1][[*numbers]], edges[1:][[*numbers]], values)


def single_steps(series: TimeSeries, heading: str, warn: Warn) -> TimeSeries | None:
    """The steps without the times at which several hold. If those are many, it is an error."""
    is_double = np.array([CLASS_SEPARATOR in name for name in series.values])
    if not is_double.any():
        return series
    seconds = np.where(np.isinf(series.end), 1, series.end - series.start)
    index = int(is_double.argmax())
    problem = (
        f"several steps hold at {series.start[index]:g} s ({series.values[index]}), and for "
        f"{seconds[is_double].sum():g} s in all."
    )
    remedy = f"Correct the rows, or read them as actions with --columns 'action={heading}'."
    if seconds[is_double].sum() > _MAX_DOUBLE_STEPS * seconds.sum():
        raise row_error(series.file, series.rows[index], f"{problem} {remedy}")
    problem = f"{problem} That time is left without a step. {remedy}"
    warn(str(row_error(series.file, series.rows[index], problem)))
    return series.where(~is_double)


def with_multi_label_actions(
    dataset: Dataset, is_forced: bool, warn: Warn, splits_lists: bool = False
) -> Dataset:
    """Turns all actions into (K, classes) of 0 and 1, if several hold at once in any episode.

    Args:
        is_forced: Do so even if they never do, because the file has a column for each class.
        splits_lists: Whether a cell such as "hook; bag" names several classes too.
    """
    column = [episode.action for episode in dataset.episodes if episode.action]
    cells = dict.fromkeys(cell for series in column for cell in series.values)
    parts = {cell: [name for name in map(str.strip, cell.split("|")) if name] for cell in cells}
    if splits_lists:
        lists = _listed_classes({name for names in parts.values() for name in names}, warn)
        parts = {cell: [n for name in names for n in lists[name]] for cell, names in parts.items()}
    if not is_forced and all(len(names) < 2 for names in parts.values()):
        return dataset
    names = (name for series in column for cell in series.values for name in parts[cell])
    classes = spelled_classes(name for name in names if class_key(name) != NO_CLASS)
    if not classes:
        raise UserError(f"{column[0].file} marks no action as present. Check its columns.")
    if len(classes) * sum(len(series.start) for series in column) > _MAX_ACTION_CELLS:
        raise UserError(
            f"The actions have over {_MAX_ACTION_CELLS:,} rows times classes. Write intervals."
        )
    keys = np.array(list(map(class_key, classes)))
    present = {cell: np.isin(keys, [*map(class_key, names)]) for cell, names in parts.items()}
    for episode in dataset.episodes:
        if series := episode.action:
            values = np.array([present[cell] for cell in series.values], np.float32)
            episode.action = replace(series, values=values)
    groups = {"ap_i": list(range(len(classes)))}
    return replace(dataset, action_classes=classes, action_groups=groups)


def _listed_classes(names: set[str], warn: Warn) -> dict[str, list[str]]:
    """The classes in each name: two in "hook;bag" and "hook + bag".

    A class may itself have a comma or an "and", so those divide a name only into other classes.
    """
    lists = {name: re.split(r"\s*[;+]\s*(?=[^\s;+])", name.strip(";")) for name in sorted(names)}
    keys = {class_key(each) for listed in lists.values() for each in listed}
    doubtful = []
    for name in lists:
        pieces = re.split(r"\s*(?:[,&/]|\sand\s)\s*", name)
        are_classes = [class_key(piece) in keys for piece in pieces]
        if len(pieces) > 1 and all(are_classes):
            lists[name] = pieces
        elif len(pieces) > 1 and any(are_classes):
            doubtful.append(f"'{name}'")
    if doubtful:
        warn(
            f"The action(s) {', '.join(doubtful[:10])} are each read as one class, since not all "
            "of their parts occur alone. Write several as 'a | b'."
        )
    return {name: list(filter(None, listed)) for name, listed in lists.items()}
