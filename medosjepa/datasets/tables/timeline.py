"""When each row of a label table holds: for its frame, until the next row, or over an interval."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from typing import get_args

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.keys import class_key
from medosjepa.core.settings.reading import TimeUnit
from medosjepa.datasets.episode import TimeSeries, Warn, place_name, row_error
from medosjepa.datasets.kinematics import TIME_TOLERANCE
from medosjepa.datasets.sampling import FRAME_LABEL_SECONDS
from medosjepa.datasets.spans import Shape, Span, first_time
from medosjepa.datasets.tables.columns import LabelTable
from medosjepa.datasets.tables.headings import EDGES, is_own
from medosjepa.datasets.tables.layout import HEADS
from medosjepa.datasets.tables.table import CLOCK
from medosjepa.datasets.tables.time_columns import TimeColumn, unit_of
from medosjepa.video.frames import NoVideo, Source
from medosjepa.video.images import ImageSequence

_HOUR = 3600
_LOG_GAPS = 4  # a table needs this many gaps between rows to count as a regular log
_DENSE_ROWS = 20  # a log with this many rows was made by a program, so it should not stop early
# Single-frame labels at most this many seconds apart also label the frames between them.
_LOGGED_GAP = 1.05
_LOGGED_BOX_GAP = 0.25  # an instrument soon leaves its box
_SAMPLE_HEADINGS = ["video", "frame", "time", "step", "action", "risk", "box_left"]
_DOTTED = re.compile(r"(?i)(?<![a-z:.])(mm?|min(ute)?s?)[.,](ss?|sec(ond)?s?)\W*$")  # as in mm.ss


class Timeline:
    """The times of one video's rows, which may stand in any order. It turns columns into series.

    Attributes:
        frame_rate: The video's, if the table counts the video's own frames; otherwise None.
        order: (K,) indices of the rows that begin a label or an input, sorted by time.
        times: (K,) seconds at which they begin.
        has_intervals: Whether the rows say when they end.
    """

    def __init__(self, labels: LabelTable, source: Source, warn: Warn) -> None:
        table = labels.table
        has_rate = labels.layout.fps or not isinstance(source, NoVideo)
        by_frame = [each.name for each in labels.times.values()] == ["frame"]
        if by_frame and not has_rate and any(table.columns.get("time", ())):
            seconds = TimeColumn("time", unit_of(table, "time", None))
            labels = replace(labels, times={"start": seconds})
        self._labels = labels
        self._table = table
        self._source = source
        self._units = {role: self._unit(role) for role in labels.times}
        self._rate = None
        self.frame_rate = None
        if "frames" in self._units.values():
            if not has_rate:
                raise UserError(
                    f"{self._table.path} counts frames, and has no video. Give their rate with "
                    "--label-fps."
                )
            own_rate = source.frame_rate()
            names_pictures = labels.times["start"].unit == "pictures"
            is_folder = names_pictures and isinstance(source, ImageSequence)
            self._rate = own_rate if is_folder else labels.layout.fps or own_rate
            is_own_rate = self._rate == own_rate and not isinstance(source, NoVideo)
            if is_own_rate and self._units["start"] == "frames":
                self.frame_rate = own_rate
        self._first_frame = self._find_first_frame()
        self._starts = self._seconds("start")
        self._refuse_dotted_minutes()

        ends = self._ends()
        self._shape: Shape = "changes" if ends is None else "intervals"
        self.has_intervals = ends is not None
        self._is_start = np.full(len(self._starts), True) if ends is None else ends >= self._starts
        if isinstance(source, NoVideo):
            source.last_until(self._starts.max() + 1 if ends is None else np.nanmax(ends))
        kept = np.arange(len(self._starts))
        if ends is not None:
            kept = np.flatnonzero(ends > self._starts)
            # An adverse event needs only its start.
            is_event = np.array(self._table.columns.get("adverse_event", ""), object).astype(bool)
            self._warn_of_points((ends == self._starts) & ~is_event, warn)
        self.order = kept[self._starts[kept].argsort(kind="stable")]
        self.times = self._starts[self.order]
        self._rows = [self._table.rows[index] for index in self.order]
        if ends is not None:
            self._label_ends = self._box_ends = ends[self.order]
            return
        # A box labels a single frame, unless "--columns end=" makes each row hold until the next.
        may_be_single = labels.layout.columns.get("end") != ""
        columns = self._table.columns
        lefts = [columns[n] for n in columns if is_own(n) and re.fullmatch("box[0-9]*_left", n)]
        has_box = np.array([any(cells) for cells in zip(*lefts, strict=True)], bool)
        are_boxes = may_be_single and 2 * has_box.sum() > len(self.times)
        self._label_ends = self._box_ends = self._nexts(allow_repeats=are_boxes)
        if may_be_single and has_box.any():
            self._box_ends = self._frame_ends(_LOGGED_BOX_GAP)
        if are_boxes or (may_be_single and self._describes_frames()):
            self._label_ends = self._frame_ends(_LOGGED_GAP)
        if may_be_single and self._lists_moved_samples():
            self._label_ends = self._box_ends = self._frame_ends(0)

    def label_series(self, values: np.ndarray) -> TimeSeries | None:
        """A label column, or (rows, boxes, 4). Intervals may overlap; an empty cell gives none."""
        return self._series(values, self._box_ends if values.ndim == 3 else self._label_ends)

    def input_series(self, values: np.ndarray, hold_seconds: float) -> TimeSeries | None:
        """An input column, whose values hold until the next one, for at most `hold_seconds`."""
        return self._series(values, self.times + hold_seconds)

    def starts_of(self, is_marked: np.ndarray, are_states: bool) -> np.ndarray:
        """The seconds, in order, at which the marked among (rows,) begin.

        A run of marked rows begins only once in a log, or if they `are_states`, such as 0 and 1.
        """
        order = self._starts.argsort(kind="stable")
        marked = (is_marked & self._is_start)[order]
        if not self.has_intervals and (are_states or self._shape == "log"):
            marked &= ~np.append(False, marked[:-1])
        return self._starts[order][marked]

    def span(self, labels: list[TimeSeries]) -> Span:
        """How far these labels of the table reach, and in what unit that was read."""
        lasts = [each.end if self._shape == "intervals" else each.start for each in labels]
        series, times = max(zip(labels, lasts, strict=True), key=lambda pair: pair[1].max())
        written = self._written()
        return Span(
            file=self._table.path,
            row=series.rows[int(times.argmax())],
            source=self._source,
            first=self.times[0],
            last=times.max(),
            reach=max(times.max(), self.times[-1]),
            written=written,
            fps=self._rate,
            shape=self._shape,
            wrap=self._wrap() if written in ("clock", "mm:ss") else None,
            units=frozenset(self._units_read()),
        )

    def _written(self) -> str:
        """How the times are written, as `Span.written`."""
        unit = self._units["start"]
        if self._labels.layout.is_exact:
            return "exact"
        if unit not in ("", "s", "mm:ss"):
            return unit
        cells = self._time_cells()
        clocks = list(filter(None, map(CLOCK.fullmatch, cells)))
        if with_hours := [clock for clock in clocks if clock[1]]:
            return "hh:mm:ss" if any(clock[3].strip("0.,") for clock in with_hours) else "h:mm:00"
        if clocks:
            return "mm:ss" if unit or not all(clock[3].isdecimal() for clock in clocks) else "clock"
        # A heading may say mm:ss over cells such as 1.30.
        return "s" if unit == "s" else "decimal" if self._dotted_seconds() else unit or "number"

    def _time_cells(self) -> set[str]:
        names = [column.name for role, column in self._labels.times.items() if role != "duration"]
        return {cell for name in names for cell in self._table.columns[name]}

    def _dotted_seconds(self) -> set[str]:
        """The distinct digits after the times' decimal marks, if all could be seconds in m.ss."""
        cells = self._time_cells()
        decimals = {cell.replace(",", ".").partition(".")[2].rstrip("0") for cell in cells} - {""}
        return decimals if all(len(each) <= 2 and each < "6" for each in decimals) else set()

    def _refuse_dotted_minutes(self) -> None:
        may_be_dotted = self._units["start"] == "min" and not self._labels.layout.unit
        if may_be_dotted and len(self._dotted_seconds() - {"25", "5"}) > 1:
            raise UserError(
                f"The times of {self._table.path} are minutes, and all could have seconds after "
                "the point. If 1.30 is 90 s, give --time-unit m.ss, and if 78 s, --time-unit min."
            )

    def _units_read(self) -> set[str]:
        """The units that were really applied. Clock times such as 1:15 ignore some units."""
        units = set(self._units.values())
        if all(map(CLOCK.fullmatch, self._time_cells())) and "duration" not in self._units:
            units -= {"ms", "min", "days", "m.ss"}
        return units

    def _unit(self, role: str) -> str:
        """A column's unit. Its heading wins over the layout, unless it only says seconds."""
        name, unit = self._labels.times[role]
        if unit == "pictures":
            return "frames"
        layout = self._labels.layout
        start = self._labels.times["start"]
        # A heading without a unit has the start's.
        source = start.name if unit == start.unit and not self._table.units[name] else name
        if any(_DOTTED.search(self._table.headings[each]) for each in (name, source)):
            return "m.ss"
        if unit == start.unit == "min" and layout.unit == "m.ss":  # a way to write minutes
            return "m.ss"
        if unit in ("", "s", "mm:ss") or unit not in get_args(TimeUnit):
            unit = layout.unit or unit
        if unit and unit not in get_args(TimeUnit):
            raise UserError(
                f"{self._table.path} gives {name} in {unit}. Convert it to seconds, or name its "
                "unit with --time-unit."
            )
        return unit

    def _find_first_frame(self) -> int:
        """The number that the table gives the video's first frame: 0 or 1."""
        if self._units["start"] != "frames":
            return 0
        source = self._source
        if self.frame_rate and isinstance(source, ImageSequence) and min(source.numbers, default=0):
            return 0  # the rows name pictures, which have their own numbers
        first = self._labels.layout.first_frame
        if not first and self.frame_rate:
            return 0
        frames = np.sort(self._table.whole_numbers(self._labels.times["start"].name))
        # Rows 1, 2, 3... at a rate of their own are the video's first, second and third samples.
        counts_rows = len(frames) > 2 and np.array_equal(frames, np.arange(len(frames)) + 1)
        return 1 if frames[0] >= 1 and (first or counts_rows) else 0

    def _seconds(self, role: str) -> np.ndarray:
        """(rows,) seconds of the video, or for "duration" (rows,) lengths."""
        name = self._labels.times[role].name
        if self._units[role] == "frames":
            assert self._rate
            first = 0 if role == "duration" else self._first_frame
            times = (self._table.whole_numbers(name) - first) / self._rate
            if not self.frame_rate and role != "duration":  # they will be looked up by time
                times += first_time(self._source)
        else:
            times = self._table.seconds(name, self._units[role])
            self._refuse_other_notation(name, self._units[role])
        is_shifted = self._labels.layout.is_exact and "time_offset" in self._table.columns
        if is_shifted and role != "duration":  # BORIS adds it to the video's own time
            times -= np.nan_to_num(self._table.numbers("time_offset"))
        if role != "start" and self._labels.status:  # a point's end is often left empty
            at_once = self._starts if role == "end" else 0
            times = np.where(self._statuses() == "point", at_once, times)
        invalid = np.flatnonzero(np.isnan(times) | (times < 0))
        if invalid.size:
            raise self._error(invalid[0], f"give a time or frame of 0 or more under {name}.")
        return times

    def _refuse_other_notation(self, name: str, unit: str) -> None:
        """Refuses 1.75 as m.ss, and 1.30 as h:mm."""
        pattern = {"m.ss": r"[0-9]*[.,][6-9][0-9]*", "h:mm": r"[0-9]*[.,]0*[1-9][0-9]*"}.get(unit)
        for index, cell in enumerate(self._table.columns[name]):
            if pattern and re.fullmatch(pattern, cell):
                problem = f"{name} is '{cell}', which is not {unit}. Write it as h:mm:ss."
                raise self._error(index, problem)

    def _statuses(self) -> np.ndarray:
        """(rows,) of "start", "stop", "point" and "state"."""
        assert self._labels.status
        cells = self._table.columns[self._labels.status]
        for index, cell in enumerate(cells):
            if cell.casefold() not in EDGES:
                raise self._error(index, f"{self._labels.status} is '{cell}'. Write start or stop.")
        return np.array([EDGES[cell.casefold()] for cell in cells])

    def _ends(self) -> np.ndarray | None:
        """(rows,) seconds at which each row's labels end, or None if the table does not say."""
        if self._labels.layout.columns.get("end") == "":
            return None
        if "duration" in self._units:
            return self._starts + self._seconds("duration")
        if "end" not in self._units:
            return self._ends_of_events() if self._labels.status else None
        ends = self._seconds("end")
        early = np.flatnonzero(ends < self._starts)
        if early.size:
            problem = (
                "it ends before it starts. Check its times, and that they have their hours. A "
                "column of lengths needs the heading duration."
            )
            raise self._error(early[0], problem)
        if self._units["end"] == "frames" and self._rate:
            # Whether the last frame belongs to an interval shows in how the next one begins.
            starts, lasts = (np.rint(times * self._rate) for times in (self._starts, ends))
            touches = np.isin(lasts[lasts > starts], starts).any()
            follows = np.isin(lasts + 1, starts).any()
            is_named = self._labels.times["end"].unit == "pictures"
            if self._labels.layout.inclusive or ((follows or is_named) and not touches):
                return (lasts + 1) / self._rate
        elif not self._labels.layout.is_exact:
            return np.where(self._includes_last_second(ends), ends + 1, ends)
        return ends

    def _includes_last_second(self, ends: np.ndarray) -> np.ndarray:
        """(rows,) bool: whether an end is inclusive, as in 0:00 to 0:29, then 0:30 to 0:59."""
        starts = self._starts
        touches = np.isin(ends, starts) & (ends > starts)
        follows = np.isin(ends + 1, starts) & ~touches
        is_whole = not (np.append(starts, ends) % 1).any()
        return ~touches & (is_whole and 2 * follows.sum() > (ends < ends.max()).sum())

    def _ends_of_events(self) -> np.ndarray:
        """(rows,) seconds: for a start, its stop; for a point, its own time; and NaN for a stop."""
        statuses = self._statuses()
        names = [
            name for name in (*HEADS, "adverse_event", "subject") if name in self._table.columns
        ]
        events: dict[tuple[str, ...], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index in self._starts.argsort(kind="stable"):
            label = tuple(class_key(self._table.columns[name][index]) for name in names)
            events[label][statuses[index]].append(index)
        ends = np.where(statuses == "stop", np.nan, self._starts)
        remedy = "Give each start one stop with the same label."
        for by_status in events.values():
            starts = by_status["start"]
            stops = by_status["stop"]
            for number in range(max(len(starts), len(stops))):
                start, following = [*self._starts[starts[number : number + 2]], np.inf, np.inf][:2]
                stop = self._starts[stops[number]] if number < len(stops) else np.inf
                if stop < start:
                    raise self._error(stops[number], f"this stop has no start. {remedy}")
                if stop > following or stop == np.inf:
                    raise self._error(starts[number], f"this start has no stop. {remedy}")
                ends[starts[number]] = stop
        return ends

    def _warn_of_points(self, is_point: np.ndarray, warn: Warn) -> None:
        if is_point.any():
            first = place_name(self._table.rows[is_point.argmax()])
            remedy = " If each holds until the next, give --columns end=." if is_point.all() else ""
            warn(
                f"{is_point.sum()} event(s) of {self._table.path}, from {first} on, have no length "
                f"and are left out.{remedy}"
            )

    def _describes_frames(self) -> bool:
        """Whether the rows name pictures, or say which instruments are present in some frames."""
        if self._labels.times["start"].unit == "pictures":
            return True
        if not self._labels.is_multi_label:
            return False
        # A list of changes gives times, begins with the video, and changes something in each row.
        columns = [self._table.columns[head] for head in HEADS if head in self._table.columns]
        rows = [[cells[index] for cells in columns] for index in self.order]
        repeats = any(row == following for row, following in pairwise(rows))
        return self._units["start"] == "frames" or self.times[0] > 0 or repeats or len(rows) < 2

    def _frame_ends(self, max_gap: float) -> np.ndarray:
        """(K,) seconds: the ends of rows that each label their own frame.

        In a log whose usual gap is at most `max_gap`, each holds for that gap. Its rows would
        otherwise miss every sample, if they lie a frame beside them.
        """
        times, places = np.unique(self.times, return_inverse=True)
        if self._units["start"] == "frames":
            assert self._rate
            seconds = 1 / self._rate
            if not isinstance(self._source, ImageSequence):  # --label-fps may be a low rate
                seconds = min(seconds, FRAME_LABEL_SECONDS)
        else:  # the frame that follows the time, which a container may round by a millisecond
            seconds = 1 / self._source.frame_rate() + TIME_TOLERANCE / 2
        gaps = np.diff(times)
        if len(gaps) >= _LOG_GAPS and np.median(gaps) <= max_gap:
            seconds = max(seconds, np.median(gaps))
        # Rounded times make a log's gaps uneven, which must not leave holes in it.
        follows = np.append(gaps <= seconds + TIME_TOLERANCE / 2, False)
        return np.where(follows, np.roll(times, -1), times + seconds)[places]

    def _lists_moved_samples(self) -> bool:
        """Whether this is the output of `labels`, with samples moved onto single-frame labels."""
        if list(self._table.positions.values())[:7] != _SAMPLE_HEADINGS or not self._rate:
            return False
        gaps = np.diff(self.times)
        return bool(gaps.size and gaps.max() < 2 and np.ptp(gaps) > 1.5 / self._rate)

    def _nexts(self, allow_repeats: bool) -> np.ndarray:
        """(K,) seconds: the ends of rows that each hold until the next."""
        gaps = np.diff(self.times)
        duplicates = np.flatnonzero(gaps == 0)
        if duplicates.size and not allow_repeats:  # a frame may have a row for each of its boxes
            index = duplicates[0]
            problem = (
                f"{place_name(self._rows[index])} has the same {self._labels.times['start'].name}. "
                "Merge them, with several actions as 'a | b', or add decimals."
            )
            raise self._error(self.order[index + 1], problem)
        # Dense rows are a log, which says nothing of what follows it, so its last labels hold for
        # one more gap. Sparse rows are a list of changes, whose last labels hold to the end.
        is_log = len(gaps) >= _LOG_GAPS and np.median(gaps) <= 2
        is_log = is_log and not self._labels.layout.lists_changes
        self._shape = "log" if is_log and len(self.times) >= _DENSE_ROWS else "changes"
        return np.append(self.times[1:], self.times[-1] + np.median(gaps) if is_log else np.inf)

    def _wrap(self) -> tuple[int | str, float] | None:
        """If mm:ss times may have lost their hours: the first such row, and the true last time."""
        drops = np.flatnonzero(np.diff(self._starts) < 0)
        if not drops.size or self._starts.max() >= _HOUR:
            return None
        return self._table.rows[drops[0] + 1], self._starts[-1] + _HOUR * drops.size

    def _series(self, values: np.ndarray, ends: np.ndarray) -> TimeSeries | None:
        """The rows that have a value, or None. `values` is in file order, `ends` in time order."""
        values = values[self.order]
        if values.dtype == object:
            filled = values.astype(bool)
        else:
            filled = ~np.isnan(values).all(tuple(range(1, values.ndim)))
        return TimeSeries(self._table.path, self._rows, self.times, ends, values).where(filled)

    def _error(self, index: int | np.integer, problem: str) -> UserError:
        return row_error(self._table.path, self._table.rows[index], problem)
