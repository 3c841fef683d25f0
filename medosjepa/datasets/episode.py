"""Episodes: labelled recordings in one form for all datasets, and helpers for their readers."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.keys import class_key
from medosjepa.datasets.kinematics import TIME_TOLERANCE, Kinematics
from medosjepa.video.frames import Source

MAX_LABEL_BYTES = 200_000_000
MAX_LABEL_LINES = 2_000_000  # 18 hours at 30 Hz
# A label may start this long after its video ends: public datasets overrun by a few frames.
_OVERRUN_SECONDS = 1.0
LABEL_FIELDS = ("step", "action", "risk", "boxes")  # of an `Episode`
BOX = ("box_left", "box_top", "box_width", "box_height")  # the headings of a row's first box
# Several classes at once are written with this between them, and no class at all as NO_CLASS.
CLASS_SEPARATOR = " | "
NO_CLASS = "none"
EPISODES = "episodes"  # the name of our own format, and of any other plain table

Warn = Callable[[str], None]


class Unparsable(UserError):
    """A file that is not text, XML or JSON, so that nothing shows whether it holds labels."""


class NotLabels(UserError):
    """A file in no format that we know. It may be a list or a README that lies among the labels."""


def check_label_file(path: Path, max_bytes: int = MAX_LABEL_BYTES) -> None:
    """Refuses a label file that is missing or too large."""
    if not path.is_file():
        raise UserError(f"The label file {path} is missing. Restore it, or remove its video.")
    if path.stat().st_size > max_bytes:
        raise UserError(f"{path} is over {max_bytes // 10**6} MB. Thin out its rows.")


def read_label_text(path: Path) -> str:
    """A label file's text. One that is missing, too large or not UTF-8 is a `UserError`."""
    check_label_file(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise Unparsable(f"{path} is not UTF-8 text. Save it as UTF-8 (CSV UTF-8).") from error
    if text.count("\n") > MAX_LABEL_LINES:
        raise UserError(f"{path} has over {MAX_LABEL_LINES:,} lines. Thin out its rows.")
    return text


def read_label_cells(
    path: Path, cell_pattern: str = r"[^\s,;]+", skip_comments: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """The row number, counted from 1, and the cells of each line that has any.

    Args:
        path: A label file of plain columns, in which no cell holds a separator.
        cell_pattern: Matches one cell. By default spaces, commas and semicolons separate them.
        skip_comments: Whether to leave out the lines that start with `#`.
    """
    for row, line in enumerate(read_label_text(path).splitlines(), 1):
        if skip_comments and line.startswith("#"):
            continue
        if cells := re.findall(cell_pattern, line):
            yield row, cells


def is_count(cell: str) -> bool:
    """Whether a cell is a whole number that a frame or a class could have."""
    return cell.isdecimal() and len(cell) < 10


def place_name(row: int | str) -> str:
    """A place in a file, given as a row number or as words such as "frame 7"."""
    return f"row {row}" if isinstance(row, int) else row


def row_error(path: Path, row: int | str, problem: str) -> UserError:
    """An error that names a file and a place in it."""
    return UserError(f"{path}, {place_name(row)}: {problem}")


def class_indices(keys: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Class indices for class keys.

    Args:
        keys: (N,), from `class_key`, with "" where there is no label.
        classes: The class names in order, in any spelling.

    Returns:
        (N,) indices into `classes`: -1 where there is no label, and -2 for an unknown class.
    """
    indices = {"": -1} | {class_key(name): index for index, name in enumerate(classes)}
    return np.array([indices.get(key, -2) for key in keys], int)


@dataclass(frozen=True)
class TimeSeries:
    """A label or input over time. Each of its K values holds from `start` to just before `end`."""

    file: Path
    rows: Sequence[int | str]  # each value's place in the file, for error messages
    start: np.ndarray  # (K,) seconds, in order
    end: np.ndarray  # (K,) seconds
    values: np.ndarray  # (K, ...); text has dtype object

    def at(self, times: np.ndarray, absent: Any) -> np.ndarray:
        """The values that hold at some times.

        Args:
            times: (N,) seconds.
            absent: The fill value for times at which no value holds.

        Returns:
            (N, ...), with the dtype of `values`.
        """
        index = np.searchsorted(self.start, times + TIME_TOLERANCE, side="right") - 1
        values = self.values[index]
        values[(index < 0) | (times + TIME_TOLERANCE >= self.end[index])] = absent
        return values

    def later(self, seconds: float) -> "TimeSeries":
        """The same values, shifted later by `seconds`."""
        return replace(self, start=self.start + seconds, end=self.end + seconds)

    def where(self, kept: np.ndarray) -> "TimeSeries | None":
        """The values that a (K,) mask keeps, or None if it keeps none."""
        if not kept.any():
            return None
        rows = [self.rows[index] for index in np.flatnonzero(kept).tolist()]
        return TimeSeries(self.file, rows, self.start[kept], self.end[kept], self.values[kept])


def per_frame(
    file: Path, rows: Sequence[int | str], frames: Sequence[int], fps: float, values: np.ndarray
) -> TimeSeries | None:
    """A time series of labels that each hold for one frame, or None if there are no labels.

    Args:
        file: The label file, for error messages.
        rows: Each label's place in that file.
        frames: Each label's frame number, in any order. A repeated one is a `UserError`.
        fps: The rate at which those frames are counted.
        values: (K, ...), the labels.
    """
    order = np.argsort(frames, kind="stable")
    ordered = np.asarray(frames)[order]
    duplicates = np.flatnonzero(np.diff(ordered) == 0)
    if duplicates.size:
        index = duplicates[0]
        problem = f"frame {ordered[index]} is labelled twice. Keep one row."
        raise row_error(file, rows[order[index + 1]], problem)
    if not len(ordered):
        return None
    return TimeSeries(
        file, [rows[i] for i in order], ordered / fps, (ordered + 1) / fps, values[order]
    )


@dataclass
class Signals:
    """The model's inputs besides the image: vitals, context, other columns and robot kinematics."""

    # This is set if the label files count frames. It converts their frame numbers to seconds.
    frame_rate: float | None = None
    vitals: dict[str, TimeSeries] = field(default_factory=dict)
    context: dict[str, TimeSeries] = field(default_factory=dict)  # text, or numbers as floats
    columns: dict[str, TimeSeries] = field(default_factory=dict)  # likewise, those of --signals
    robot: Kinematics | None = None
    units: dict[str, str] = field(default_factory=dict)  # by column, where its heading gives one

    def clock(self, frames: np.ndarray, times: np.ndarray) -> np.ndarray:
        """The times at which to look frames up in the episode's time series.

        Args:
            frames: (N,) frame numbers, used if the label files count frames.
            times: (N,) the same frames' times in the video, in seconds, used otherwise.

        Returns:
            (N,) seconds.
        """
        return frames / self.frame_rate if self.frame_rate else times


@dataclass
class Episode:
    """One recording with its inputs and labels. A kind of label that it lacks is None."""

    name: str
    source: Source
    signals: Signals
    surgeon: str | None = None
    step: TimeSeries | None = None  # class names: phases or gestures
    action: TimeSeries | None = None  # class names or, if multi-label, (K, actions) of 0 and 1
    risk: TimeSeries | None = None  # (K,) from 0 to 1
    # (K, max_boxes, 4): left, top, width and height as fractions of the image, padded with NaN.
    boxes: TimeSeries | None = None
    # The name of its patient's first video, if known. A patient's own name is kept nowhere.
    patient: str | None = None

    def label_series(self) -> dict[str, TimeSeries]:
        """The kinds of label that the episode has, by their fields' names."""
        return {name: series for name in LABEL_FIELDS if (series := getattr(self, name))}

    def check_length(self, last_second: float) -> None:
        """Refuses labels that start well after `last_second`, the time of the last frame."""
        latest_start = last_second + _OVERRUN_SECONDS
        for series in self.label_series().values():
            if series.start[-1] > latest_start:
                first = int(np.argmax(series.start > latest_start))
                raise row_error(
                    series.file,
                    series.rows[first],
                    f"this label is at {series.start[first]:.1f} s, beyond the end of "
                    f"{self.source.name} at {last_second:.1f} s. Check the row, the unit of "
                    "time, and that the video is whole.",
                )


@dataclass(frozen=True)
class OfficialSplit:
    """A published split. A part is its videos' numbers, or a regex for their lower-case names."""

    name: str  # as --split takes it; "crossval" runs all whose names start with "fold"
    train: Sequence[int] | str
    val: Sequence[int] | str
    test: Sequence[int] | str
    ignore_null: bool = False  # whether AP_IVT leaves out the null triplets
    default_only_if_whole: bool = False  # set it if a lab's own files could pass for the set's

    @property
    def video_count(self) -> int:
        """How many videos it lists by number."""
        parts = (self.train, self.val, self.test)
        return sum(len(part) for part in parts if not isinstance(part, str))


@dataclass(frozen=True)
class Dataset:
    """The episodes of one labelled dataset, and the classes that its format fixes."""

    episodes: list[Episode]
    sample_rate: float  # samples a second, by default
    # A reader leaves these two alone: they come from its row in readers/label_formats.py.
    kind: str = EPISODES  # the format's name, such as "Cholec80"
    official_splits: Sequence[OfficialSplit] = ()  # the first is the default
    # The dataset's owners fix these classes. Where None, the training videos' labels give them.
    step_classes: list[str] | None = None
    action_classes: list[str] | None = None  # set only for multi-label actions
    # For each average precision (AP) score, such as "ap_i", the group of each action class.
    action_groups: dict[str, list[int]] = field(default_factory=dict)
    # For tables: the headings under which each role, such as "start" or "step", was found.
    columns: dict[str, list[str]] = field(default_factory=dict)
    untimed: list[str] = field(default_factory=list)  # the frame folders whose rate nothing shows

    def note_assumptions(self, note: Callable[[str], None]) -> None:
        """Reports the frame folders whose rate was assumed."""
        if self.untimed:
            note(
                f"{len(self.untimed)} folder(s) of pictures, such as {self.untimed[0]}, are taken "
                "to be numbered by the second. --folder-fps gives another rate."
            )
