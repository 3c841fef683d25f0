"""One video's labels and inputs from its rows of a table. docs/datasets.md has the columns."""

import re
from pathlib import Path

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.keys import class_key
from medosjepa.core.settings.reading import ReadingConfig
from medosjepa.datasets.episode import BOX, Episode, Signals, TimeSeries, Warn, row_error
from medosjepa.datasets.kinematics import Kinematics, rotation_matrices
from medosjepa.datasets.readers.label_files import open_label_file
from medosjepa.datasets.readers.overlaps import (
    Combine,
    joined_boxes,
    joined_names,
    single_steps,
    without_overlaps,
)
from medosjepa.datasets.readers.signals import check_start, risk_of_events, signal_series
from medosjepa.datasets.spans import Span
from medosjepa.datasets.tables.columns import LabelTable
from medosjepa.datasets.tables.table import Table
from medosjepa.datasets.tables.timeline import Timeline
from medosjepa.video.frames import Source

# The units that a pose's heading may name, by column. Any other is refused, not converted.
_UNITS = {r"[xyz]2?": ("mm",), r"r[xyz]2?": ("rad", "radians")}
_POSE_COLUMNS = [  # of each tool: position, rotation vector and gripper
    (["x", "y", "z"], ["rx", "ry", "rz"], ["gripper"]),
    (["x2", "y2", "z2"], ["rx2", "ry2", "rz2"], ["gripper2"]),
]
_BOX = re.compile(r"box[0-9]*_(left|top|width|height)")
_VITAL_HOLD_SECONDS = 60  # how long a vital sign's value holds if no other follows


def episode_of(
    name: str, source: Source, labels: LabelTable, warn: Warn
) -> tuple[Episode, Span | None]:
    """The video `source` with what these rows say of it, and its labels' span if it has any."""
    table = labels.table
    timeline = Timeline(labels, source, warn)
    surgeon = next(filter(None, table.columns.get("surgeon", [])), None)
    episode = Episode(name, source, _signals(table, timeline), surgeon and class_key(surgeon))

    def series(values: np.ndarray, combine: Combine) -> TimeSeries | None:
        overlapping = timeline.label_series(values)
        return overlapping and without_overlaps(overlapping, combine)

    if "step" in table.columns:
        episode.step = series(_texts(table, "step"), joined_names)
    if "action" in table.columns:
        episode.action = series(_texts(table, "action"), joined_names)
    if "risk" in table.columns:
        episode.risk = series(_fractions(table, ["risk"])[:, 0], np.max)
    if (boxes := _boxes(table)) is not None:
        episode.boxes = series(boxes, joined_boxes)
    found = list(episode.label_series().values())
    if "adverse_event" in table.columns:
        risk = risk_of_events(table, "adverse_event", timeline)
        if risk and episode.risk:
            raise UserError(f"{table.path} has both a risk and adverse events. Keep one of them.")
        episode.risk = risk or episode.risk
    if episode.step:
        if "end" in labels.times:
            _warn_of_marked_changes(episode.step, warn)
        episode.step = single_steps(episode.step, "+".join(labels.origins["step"]), warn)
    return episode, timeline.span(found) if found else None


def _warn_of_marked_changes(steps: TimeSeries, warn: Warn) -> None:
    """Warns if the steps are short and far apart, as when only their first frames are tagged."""
    longest = (steps.end - steps.start).max()
    gaps = np.diff(steps.start)
    if longest <= 1 and gaps.size and np.median(gaps) > max(2, 5 * longest):
        warn(
            f"The steps of {steps.file} last a second at most, and the time between them has no "
            "label. If each holds until the next, give --columns end=."
        )


def read_signals(source: Source, path: Path, warn: Warn, reading: ReadingConfig) -> Signals:
    """Reads an episode's inputs from the file at `path`, and leaves its labels unread."""
    labels = open_label_file(path, warn, reading)[0].labels
    if any(len(labels.table.values(name)) > 1 for name in labels.video_columns):
        raise UserError(f"{path} has the rows of several operations. Give each a file of its own.")
    signals = _signals(labels.table, Timeline(labels, source, warn))
    check_start(source, signals)
    return signals


def _signals(table: Table, timeline: Timeline) -> Signals:
    signals = Signals(timeline.frame_rate, robot=_kinematics(table, timeline))
    for column, unit in table.units.items():
        for pattern, allowed in _UNITS.items():
            if unit and re.fullmatch(pattern, column) and unit not in allowed:
                raise UserError(
                    f"{table.path} gives {column} in {unit}. Convert it to {allowed[0]}."
                )
        kind, _, name = column.partition("_")
        if not name and kind in ("vital", "context"):
            continue
        if kind == "vital":
            if series := timeline.input_series(table.numbers(column), _VITAL_HOLD_SECONDS):
                signals.vitals[name] = series
        elif kind == "context":
            values = table.numbers(column) if table.is_numeric(column) else _texts(table, column)
            if series := timeline.input_series(values, np.inf):
                signals.context[name] = series
        elif kind == "signal" and (series := signal_series(table, column, timeline)):
            signals.columns[name] = series
        if unit and kind in ("vital", "context", "signal", "gripper", "gripper2"):
            signals.units[column] = unit
    return signals


def _texts(table: Table, name: str) -> np.ndarray:
    """A column as (rows,) strings with single spaces, and None where it is empty."""
    return np.array([" ".join(cell.split()) or None for cell in table.columns[name]], object)


def _vectors(table: Table, names: list[str]) -> np.ndarray:
    """(rows, names) from columns that only make sense together. An incomplete row is all NaN."""
    missing = [name for name in names if name not in table.columns]
    if missing:
        raise UserError(
            f"{table.path} lacks {missing[0]}. Give all of {', '.join(names)}, or none."
        )
    values = np.stack([table.numbers(name) for name in names], 1)
    values[np.isnan(values).any(1)] = np.nan
    return values


def _fractions(table: Table, names: list[str]) -> np.ndarray:
    """As `_vectors`, for values that must be from 0 to 1."""
    values = _vectors(table, names)
    out_of_range = np.argwhere((values < 0) | (values > 1))
    if out_of_range.size:
        index, column = out_of_range[0]
        problem = f"{names[column]} is {values[index, column]:g}. Write it from 0 to 1."
        raise row_error(table.path, table.rows[index], problem)
    return values


def _boxes(table: Table) -> np.ndarray | None:
    """(rows, max_boxes, 4) from box_left to box_height, box2_left and so on, or None."""
    prefixes = dict.fromkeys(name.split("_")[0] for name in table.columns if _BOX.fullmatch(name))
    names = [[name.replace("box", prefix) for name in BOX] for prefix in prefixes]
    return np.stack([_fractions(table, box) for box in names], 1) if names else None


def _kinematics(table: Table, timeline: Timeline) -> Kinematics | None:
    """The rows in which every tool's pose is complete, or None if there are none."""
    found = (_tool_poses(table, *columns) for columns in _POSE_COLUMNS)
    tools = [tool[timeline.order] for tool in found if tool is not None]
    if not tools:
        return None
    poses = np.stack(tools, 1)
    complete = ~np.isnan(poses).any((1, 2))
    if not complete.any():
        return None
    poses = poses[complete]
    return Kinematics(
        time=timeline.times[complete],
        position=poses[..., :3],
        rotation=rotation_matrices(poses[..., 3:6]),
        gripper=poses[..., 6],
    )


def _tool_poses(
    table: Table, position: list[str], rotation: list[str], gripper: list[str]
) -> np.ndarray | None:
    """(rows, 7): one tool's position, rotation vector and gripper, or None if it has no column.

    The position is required. A rotation or a gripper without columns is zero.
    """
    if not any(name in table.columns for name in position + rotation + gripper):
        return None
    parts = [_vectors(table, position)]
    for names in (rotation, gripper):
        if any(name in table.columns for name in names):
            parts.append(_vectors(table, names))
        else:
            parts.append(np.zeros((len(table.rows), len(names))))
    return np.concatenate(parts, 1)
