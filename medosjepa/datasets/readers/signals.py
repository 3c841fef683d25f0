"""The columns that `--signals` makes inputs, and adverse events as the risk's target."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from medosjepa.core.constants import RISK_SECONDS
from medosjepa.core.errors import UserError
from medosjepa.core.keys import class_key, column_name
from medosjepa.core.settings.medos import Vocabulary
from medosjepa.core.text import clock_text, first_few
from medosjepa.datasets.episode import Dataset, Signals, TimeSeries, Warn
from medosjepa.datasets.readers.overlaps import joined_names, without_overlaps
from medosjepa.datasets.tables.headings import label_headings
from medosjepa.datasets.tables.reshaping import is_one_class, presence
from medosjepa.datasets.tables.table import Table
from medosjepa.datasets.tables.timeline import Timeline
from medosjepa.video.frames import NoVideo, Source

_NO_EVENT = re.compile(r"|-+|0|none|nil|false|n/?a|ok|normal|uneventful|(no|without)([ _-].*)?")
_LATEST_START = 3600  # seconds. A short log that begins later is taken to give the time of day


def check_start(source: Source, signals: Signals) -> None:
    """Refuses a table without video whose rows begin hours in, as they do by the wall clock."""
    if not isinstance(source, NoVideo) or not signals.columns:
        return
    first = min(series.start[0] for series in signals.columns.values())
    if first > max(_LATEST_START, source.seconds - first):
        raise UserError(
            f"The signals of {source.name} begin at {clock_text(first)}, which looks like the time "
            "of day. Count the times from the operation's start."
        )


def signal_series(table: Table, column: str, timeline: Timeline) -> TimeSeries | None:
    """Numbers, or else categories. Each holds over its row's interval, or until the next."""
    if is_one_class(table, column):
        values = presence(table, column)
    elif table.is_numeric(column):
        values = table.numbers(column)
    else:
        values = np.array(
            [" ".join(cell.split()) or None for cell in table.columns[column]], object
        )
    if not timeline.has_intervals:
        return timeline.input_series(values, np.inf)
    series = timeline.label_series(values)
    return series and without_overlaps(series, joined_names if values.dtype == object else np.max)


def risk_of_events(table: Table, column: str, timeline: Timeline) -> TimeSeries | None:
    """1 where an adverse event starts within RISK_SECONDS, and else 0.

    It is None if the column is empty, since nobody may have looked for events.
    """
    cells = table.columns[column]
    if not any(cells):
        return None
    if is_flag := is_one_class(table, column):
        is_event = presence(table, column) == 1
    else:
        is_event = np.array([not _NO_EVENT.fullmatch(class_key(cell)) for cell in cells])
    starts = timeline.starts_of(is_event, are_states=is_flag)
    edges = np.unique(np.concatenate([[0], starts, (starts - RISK_SECONDS).clip(0)]))
    following = np.append(starts, np.inf)[np.searchsorted(starts, edges, "right")]
    risks = (following - RISK_SECONDS <= edges).astype(float)
    rows = [table.rows[int(np.argmax(is_event))]] * len(edges)
    return TimeSeries(table.path, rows, edges, np.append(edges[1:], np.inf), risks)


def with_signals(dataset: Dataset, headings: Sequence[str], warn: Warn) -> Dataset:
    """The dataset with these as signals. A label that becomes one is no longer a target."""
    for heading in headings:
        name = column_name(heading)
        if not any(name in episode.signals.columns for episode in dataset.episodes):
            dataset = _from_labels(dataset, heading)
        if without := [e.name for e in dataset.episodes if name not in e.signals.columns]:
            warn(f"{len(without)} episode(s) have no {heading}: {first_few(without)}.")
    if "ap_ivt" in dataset.action_groups and dataset.action_classes:
        instruments = set(map(column_name, _instruments(dataset)))
        if instruments.intersection(map(column_name, headings)):  # those would give them away
            dataset = _without_actions(dataset, dataset.action_classes)
    elif dataset.action_classes:
        asked = set(map(column_name, headings))
        dataset = _without_actions(
            dataset, [c for c in dataset.action_classes if column_name(c) in asked]
        )
    return dataset


def _instruments(dataset: Dataset) -> list[str]:
    groups = {key: tuple(each) for key, each in dataset.action_groups.items()}
    return Vocabulary(actions=tuple(dataset.action_classes or ()), action_groups=groups).instruments


def _from_labels(dataset: Dataset, heading: str) -> Dataset:
    """A signal that no table has a column for: the step of a public set, or one instrument."""
    name = column_name(heading)
    instruments = list(map(column_name, _instruments(dataset)))
    if name in instruments:
        groups = np.array(dataset.action_groups["ap_i"])
        own = groups == np.unique(groups)[instruments.index(name)]
        for episode in dataset.episodes:
            if action := episode.action:
                values = action.values[:, own].max(1).astype(float)
                ends = np.append(action.start[1:], np.inf)  # public sets label a frame a second
                episode.signals.columns[name] = replace(action, values=values, end=ends)
    elif label_headings([name], "step") and not dataset.columns:
        for episode in dataset.episodes:
            if episode.step:
                episode.signals.columns[name], episode.step = episode.step, None
    if not any(name in episode.signals.columns for episode in dataset.episodes):
        read = (each for names in dataset.columns.values() for each in names)
        known = list(dict.fromkeys([*read, *_instruments(dataset)]))
        close = difflib.get_close_matches(heading, known, 1)
        raise UserError(
            f"--signals names {heading}, and no episode has values under it. "
            + (f"Did you mean {close[0]}? " if close else "Check the heading. ")
            + f"What was read: {', '.join(known) or 'the steps'}."
        )
    return dataset


def _without_actions(dataset: Dataset, dropped: Sequence[str]) -> Dataset:
    if not dropped:
        return dataset
    classes = dataset.action_classes or []
    kept = [index for index, name in enumerate(classes) if name not in dropped]
    for episode in dataset.episodes:
        action = episode.action
        episode.action = replace(action, values=action.values[:, kept]) if action and kept else None
    groups = {"ap_i": list(range(len(kept)))} if kept else {}
    return replace(dataset, action_classes=[classes[n] for n in kept] or None, action_groups=groups)
