"""The reader for SurgVU: cases that are recorded in parts, with their tasks and installed tools.

A time counts from the start of its own part, and an interval may end in a later part.
"""

import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.keys import class_key
from medosjepa.core.settings.reading import ReadingConfig
from medosjepa.datasets.episode import (
    CLASS_SEPARATOR,
    NO_CLASS,
    Dataset,
    Episode,
    Signals,
    TimeSeries,
    Warn,
)
from medosjepa.datasets.readers.overlaps import joined_names, with_multi_label_actions
from medosjepa.datasets.readers.patients import join_patients
from medosjepa.datasets.spans import video_seconds
from medosjepa.datasets.tables.csv_table import read_columns
from medosjepa.video.frames import Source

_CASE = re.compile(r"(?i)case[\W_]*([0-9]{1,9})")
_PART = re.compile(r"(?i)case[\W_]*([0-9]{1,9}).*part[\W_]*([0-9]{1,9})")
# By file: the columns of the first part and time, of the last part and time, and of the label.
_COLUMNS = {
    "tasks": ("start_part", "start_time", "stop_part", "stop_time", "groundtruth_taskname"),
    "tools": (
        "install_case_part",
        "install_case_time",
        "uninstall_case_part",
        "uninstall_case_time",
        "groundtruth_toolname",
    ),
}
_CAMERA = "nan(camera in)"  # the endoscope is logged as a tool


class _Interval(NamedTuple):
    file: Path
    row: int | str
    start: tuple[float, float]  # a part, and seconds within it
    end: tuple[float, float]
    name: str


def read_surgvu(
    sources: list[Source], files: list[Path], reading: ReadingConfig, warn: Warn
) -> Dataset:
    """Reads each part as an episode. Only their folder names the case of two label files."""
    logs = _read_logs(files, warn)
    episodes = []
    cases = []
    for source in sources:
        name = Path(source.name).stem
        match = _PART.search(name)
        if not match or int(match[1]) not in logs:
            continue
        case, part = map(int, match.groups())
        seconds = video_seconds(source)
        steps = _series(logs[case].get("tasks", []), part, seconds, "")
        # The robot logs every tool, so between its rows none is installed.
        tools = _series(logs[case].get("tools", []), part, seconds, NO_CLASS)
        steps = steps and _single(steps, name, warn)
        episodes.append(Episode(name, source, Signals(), step=steps, action=tools))
        cases.append(case)
    lost = [f"case_{case:03d}" for case in sorted(logs.keys() - set(cases))]
    if lost and len(sources) > 1:  # the files near a single video are mostly those of others
        warn(f"Left out the labels of {', '.join(lost[:10])}: no such video is here.")
    join_patients(episodes, [{("case", str(case))} for case in cases])
    has_tools = any(set(e.action.values) != {NO_CLASS} for e in episodes if e.action)
    return with_multi_label_actions(Dataset(episodes, sample_rate=1), has_tools, warn)


def _read_logs(files: list[Path], warn: Warn) -> dict[int, dict[str, list[_Interval]]]:
    """The "tasks" and the "tools" of each case, by its number."""
    logs: dict[int, dict[str, list[_Interval]]] = {}
    faulty = []
    for path in files:
        if not (case := _CASE.search(path.absolute().parent.name)):
            raise UserError(f"{path} names no case. Keep it in its folder, such as case_001/.")
        log = logs.setdefault(int(case[1]), {})
        kind = path.stem.lower()
        if kind in log:
            raise UserError(f"{path} is its case's second {path.name}. Choose with --labels.")
        intervals = _intervals(path, _COLUMNS[kind])
        log[kind] = [each for each in intervals if _is_valid(each)]
        faulty += [each for each in intervals if not _is_valid(each)]
    if faulty:
        warn(
            f"Left out {len(faulty)} row(s) that lack a time or do not end after their start, such "
            f"as row {faulty[0].row} of {faulty[0].file}."
        )
    return logs


def _intervals(path: Path, columns: tuple[str, ...]) -> list[_Interval]:
    """The rows of one file that name a task or a tool."""
    table = read_columns(path, *columns)
    start_part, start_time, end_part, end_time, label = columns
    for name in (start_time, end_time):  # what began before the recording holds from its start
        table.columns[name] = [re.sub(r"^[-\u2212].*", "0", cell) for cell in table.columns[name]]
    starts = zip(table.numbers(start_part), table.seconds(start_time), strict=True)
    ends = zip(table.numbers(end_part), table.seconds(end_time), strict=True)
    rows = zip(table.rows, starts, ends, table.columns[label], strict=True)
    return [_Interval(path, *row) for row in rows if class_key(row[-1]) not in ("", _CAMERA)]


def _is_valid(interval: _Interval) -> bool:
    has_times = not any(map(math.isnan, (*interval.start, *interval.end)))
    return has_times and interval.start < interval.end


def _series(
    intervals: list[_Interval], part: int, seconds: float, between: str
) -> TimeSeries | None:
    """The names that hold in a part of `seconds`, with `between` where none does."""
    if not intervals:
        return None
    bounds = [bound for each in intervals for bound in (each.start, each.end)]
    edges = np.unique([0, seconds, *(min(time, seconds) for of, time in bounds if of == part)])
    rows = []
    names = []
    for time in edges[:-1]:
        holding = [each for each in intervals if each.start <= (part, time) < each.end]
        rows.append((holding or intervals)[-1].row)
        names.append(joined_names(np.array([each.name for each in holding], object)) or between)
    values = np.array(names, object)
    return TimeSeries(intervals[0].file, rows, edges[:-1], edges[1:], values).where(values != "")


def _single(steps: TimeSeries, video: str, warn: Warn) -> TimeSeries | None:
    """The steps without the times at which several tasks hold."""
    is_double = np.array([CLASS_SEPARATOR in name for name in steps.values])
    if is_double.any():
        seconds = (steps.end - steps.start)[is_double].sum()
        warn(f"Tasks of {steps.file} overlap for {seconds:g} s of {video}, which have no step.")
    return steps.where(~is_double)
