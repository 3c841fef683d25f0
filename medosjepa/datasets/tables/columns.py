"""Deciding what each column of a label table means, from its heading, its cells and --columns."""

import re
from dataclasses import dataclass, replace

from medosjepa.core.errors import UserError
from medosjepa.core.keys import column_name
from medosjepa.datasets.episode import NO_CLASS, NotLabels, Warn
from medosjepa.datasets.readers import patients
from medosjepa.datasets.tables import events, headings, marks, reshaping
from medosjepa.datasets.tables.headings import METADATA, STATUSES, is_own, label_headings
from medosjepa.datasets.tables.layout import HEADS, OTHER_ROLES, TIME_ROLES, Layout
from medosjepa.datasets.tables.table import Table, is_time
from medosjepa.datasets.tables.time_columns import TimeColumn, choose_times, time_candidates


@dataclass(frozen=True)
class LabelTable:
    """A table whose labels and inputs stand under our own headings, and the roles of the rest."""

    table: Table
    layout: Layout
    times: dict[str, TimeColumn]  # "start" and, for intervals, "end" or "duration"
    status: str | None  # the column that says whether a row starts or stops its label
    video_columns: list[str]  # those that may name each row's video, the likeliest first
    patient_columns: dict[str, str]  # whether each holds a "patient" or a "case"
    origins: dict[str, list[str]]  # the file's own headings, by role
    is_multi_label: bool  # whether the actions have a column each

    def select(self, indices: list[int]) -> "LabelTable":
        """Some of the rows."""
        return replace(self, table=self.table.select(indices))


def interpret(table: Table, layout: Layout, warn: Warn) -> LabelTable:
    """Finds the role of each column, and changes `table` to have our own headings.

    Raises:
        NotLabels: if no column gives times, or none gives labels or inputs.
    """
    roles = _Roles(table, layout, warn)
    roles.take_asked([*TIME_ROLES, *OTHER_ROLES])
    patient_columns = roles.find_patients()
    roles.take_status()
    times = roles.take_times()
    # With "end=", the user says that each row holds until the next.
    may_be_events = len(times) == 1 and "end" not in layout.columns
    if may_be_events:
        roles.take_worded_status()
    roles.take_tiers()
    roles.take_asked(list(filter(is_own, layout.columns)))
    for name in list(filter(is_own, roles.free)):
        roles.take(name, [name])
    roles.take_videos(list(patient_columns))
    roles.take_other_labels()
    roles.check_what_is_left()
    if may_be_events and not roles.first("status"):
        roles.refuse_unread_ends(times["start"].name)

    own = {role: names for role, names in roles.sources.items() if is_own(role) and names}
    shown = {role: [column.name] for role, column in times.items()} | own
    if patient_columns:
        shown["patient"] = list(patient_columns)
    origins = {role: [table.headings[name] for name in names] for role, names in shown.items()}
    marks.refuse_unsaved(table, [name for names in roles.sources.values() for name in names])
    marks.refuse_unsaved(table, [column.name for column in times.values()])
    for name in (*roles.sources["video"], *patient_columns):
        marks.repeat_dittos(table, name)
    for name in (name for head in HEADS for name in own.get(head, [])):
        marks.repeat_dittos(table, name)
        marks.empty_errors(table, name, warn)
    is_multi_label = any(_stands_for_a_class(table, name) for name in own.get("action", []))
    _rename(table, own)
    for name in patient_columns:
        patients.fill_down(table, name)
    video_columns = list(roles.sources["video"])
    for column in times.values():
        if column.unit == "pictures":
            video_columns.append(reshaping.split_pictures(table, column.name))
    status = roles.first("status") or None
    heads = [head for head in HEADS if head in own]
    if may_be_events and not status:
        for head in heads:
            status = events.split_events(table, head, len(heads) == 1, warn)
    # A row with nothing but a remark or a video's name says nothing about any time.
    used = [table.columns[name] for name in (*own, *(column.name for column in times.values()))]
    filled = [index for index, cells in enumerate(zip(*used, strict=True)) if any(cells)]
    if not filled:
        raise NotLabels(f"{table.path} has no rows with times or labels. Add them.")
    part = table.select(filled)
    return LabelTable(
        part, layout, times, status, video_columns, patient_columns, origins, is_multi_label
    )


class _Roles:
    """Assigns roles to a table's columns, one kind of role at a time.

    Attributes:
        sources: The columns of each role. There are none if --columns leaves the role empty.
        free: The columns that have no role yet.
    """

    def __init__(self, table: Table, layout: Layout, warn: Warn) -> None:
        self._table = table
        self._layout = layout
        self._warn = warn
        self._missing: list[str] = []
        self._alternating: list[str] = []  # columns that may be a status
        self.sources: dict[str, list[str]] = {}
        self.free = list(table.columns)

    def take(self, role: str, names: list[str]) -> None:
        """Gives columns a role, unless it is given already."""
        if role in self.sources:
            return
        self.free = [name for name in self.free if name not in names]
        if not is_own(role):  # our own headings must be left for the labels and inputs
            names = [self._table.copy_column(name) if is_own(name) else name for name in names]
        self.sources[role] = names

    def first(self, role: str) -> str:
        return next(iter(self.sources.get(role, [])), "")

    def take_asked(self, roles: list[str]) -> None:
        """Gives these roles to the columns that the layout names for them."""
        table = self._table
        for role in roles:
            if (asked := self._layout.columns.get(role)) is None:
                continue
            parts = asked.split("+") if role in HEADS and not table.find(asked) else [asked]
            found = {part: table.find(part.strip()) for part in parts if part}
            if role.startswith("signal_") and role in table.columns:  # it has our own heading
                found = {asked: role}
            for part in (part for part, name in found.items() if not name):
                problem = f"{table.path} has no column {part} for {role}. {table.listed()}"
                if role in TIME_ROLES:
                    raise NotLabels(f"{problem} Check --columns.")
                if not role.startswith("signal_"):  # another file may have it
                    self._missing.append(f"{problem} Check --columns.")
            self.take(role, list(filter(None, found.values())))

    def take_status(self) -> None:
        """Takes the column that says whether a row starts or stops its label."""
        labels = set(filter(headings.is_label_heading, self.free))
        for name in (name for name in self.free if f"signal_{name}" not in self._layout.columns):
            values = self._table.values(name)
            statuses = set(map(STATUSES.get, values))
            if name in headings.STATUS and labels != {name}:
                # One mistyped word must not turn a list of events into a list of changes.
                is_status = (values and None not in statuses) or {"start", "stop"} <= statuses
            else:  # under any other heading, "on" and "off" may be labels or inputs
                is_status = (
                    statuses == {"start", "stop"} and "on" not in values and labels != {name}
                )
            if is_status:
                self.take("status", [name])
                return

    def take_worded_status(self) -> None:
        """Takes a status column with other words, such as in and out, if they alternate."""
        asked = self._layout.asked_names()
        unknown = [name for name in self._unknown() if name not in headings.VIDEO]
        named = [name for head in HEADS for name in label_headings(unknown, head)]
        ranked = [name for name in unknown if name in asked] + named + unknown
        for name in unknown:
            labels = next((other for other in ranked if other != name), None)
            if not labels or name in asked or "status" in self.sources:
                continue
            words = events.alternating_words(self._table, name, labels)
            is_plain = len(self._table.values(name) & headings.PLAIN_EDGES.keys()) > 1
            is_switch = name in headings.SWITCH and labels in (*named, *asked)
            if words == ("start", "stop") and (is_plain or is_switch):
                self.take("status", [name])
            elif words:
                self._alternating.append(name)

    def find_patients(self) -> dict[str, str]:
        """The columns that tell patients apart, each with its kind. They may name videos too."""
        if "patient" in self.sources:
            return dict.fromkeys(self.sources["patient"], "patient")
        found = patients.patient_columns(self._table)
        asked = self._layout.asked_names() - set(self.sources.get("video", []))
        found = {name: kind for name, kind in found.items() if name not in asked}
        self.free = [name for name in self.free if name not in found]
        return found

    def take_videos(self, patient_columns: list[str]) -> None:
        """Takes the columns that may name videos, by their heading or by their cells."""
        names = [name for name in headings.VIDEO if name in self.free]
        others = [name for name in self._unknown() if name not in names]
        is_video = self._layout.is_video
        texts = [name for name in others if not self._table.is_numeric(name)]
        names += [name for name in texts if any(map(is_video, self._table.values(name)))]
        # A patient may have several videos, so every other column is likelier to name one.
        self.take("video", names + patient_columns[::-1])

    def take_times(self) -> dict[str, TimeColumn]:
        """Takes all time columns, and returns those that are read, by role."""
        free = set(self.free) - self._layout.asked_names()
        candidates = {
            n: heading for n, heading in time_candidates(self._table).items() if n in free
        }
        if all(each.bound in ("", "start") for each in candidates.values()):
            for name in self._unknown():
                heading = headings.worded_end(name)
                if heading and name in free and self._holds_times(name):
                    candidates[name] = heading
        self.free = [name for name in self.free if name not in candidates]
        asked = {role: self.first(role) for role in TIME_ROLES if role in self.sources}
        status = self.first("status")
        is_events = bool(status) and "start" in map(STATUSES.get, self._table.values(status))
        return choose_times(self._table, candidates, asked, is_events)

    def take_tiers(self) -> None:
        """Gives each tier a column, where one column holds all labels and another their tiers."""
        asked = self._layout.asked_names()
        labels = label_headings(self.free, "step")
        if not labels or labels[0] in asked:
            return
        for name in (name for name in headings.TIER if name in self.free):
            tiers = set(map(column_name, self._table.values(name)))
            names_a_head = tiers & asked or any(map(headings.is_label_heading, tiers))
            if names_a_head or name.startswith("tier"):
                self.take("tier", [name])
        if tier := self.first("tier"):
            self.free.remove(labels[0])
            self.free += reshaping.spread_tiers(self._table, tier, labels[0])

    def take_other_labels(self) -> None:
        """Takes the steps and actions that stand under other headings than ours."""
        table = self._table
        events = [name for name in headings.ADVERSE_EVENT if name in self.free]
        # Alone, a column of events holds the steps.
        steps = [name for name in label_headings([*table.columns], "step") if "event" not in name]
        events += [name for name in ("event", "events") if steps and name in self.free]
        if events:
            self.take("adverse_event", events[:1])
        for head in HEADS:
            names = label_headings(self.free, head)
            if filled := [name for name in names if any(table.columns[name])] or names:
                self.take(head, filled[:1])
        unknown = self._unknown()
        classes = [name for name in unknown if reshaping.is_one_class(table, name)]
        steps = [name for name in classes if name.startswith(("step_", "phase_"))]
        actions = [name for name in classes if name not in steps]
        if len(steps) > 1:
            self.take("step", steps)
        if len(actions) > 1 or (actions and not self._has_content()):
            # A column of numbers beside them is one more class, with a cell that must be named.
            faulty = [n for n in unknown if n not in classes and {"0", "1"} <= table.values(n)]
            self.take("action", actions + [n for n in faulty if len(table.values(n)) == 3])
        texts = [name for name in unknown if not table.is_numeric(name)] or unknown
        likely = [name for name in texts if re.search("step|phase", name)] or texts
        if len(likely) == 1 and not self._has_content() and "step" not in self.sources:
            self.take("step", likely)
            self._warn(
                f"No heading of {table.path} is step or phase, so the steps are read from "
                f"{table.headings[likely[0]]}. If that is wrong, give --columns."
            )

    def check_what_is_left(self) -> None:
        """Refuses a table without labels or inputs, and warns of the columns that are not read."""
        table = self._table
        if not self._has_content():
            raise NotLabels(
                next(iter(self._missing), "")
                or f"{table.path} has no column that is called step, phase, action or the like. "
                f"{table.listed()} Name the right one, as in --columns step=Behavior."
            )
        for problem in self._missing:
            self._warn(problem)
        if unread := [table.headings[name] for name in self._unknown()]:
            self._warn(
                f"The column(s) {', '.join(unread[:20])} of {table.path} are not read. For labels, "
                f"give --columns 'action={unread[0]}'. For inputs, give --signals."
            )

    def refuse_unread_ends(self, start: str) -> None:
        """Refuses a list of changes with a column that seems to say when the labels stop."""
        table = self._table
        for name in self._unknown():
            heading = table.headings[name]
            if name in self._alternating and table.values(name) <= headings.EDGES.keys():
                cure = f"give --columns 'status={heading}'"
            elif name in self._alternating:
                cure = "write start and stop there"
            elif self._holds_times(name) and self._holds_times(start) and self._ends(name, start):
                cure = f"give --columns 'end={heading}'"
            else:
                continue
            raise UserError(
                f"The column {heading} of {table.path} seems to say when labels stop. If so, "
                f"{cure}. If each label holds until the next row, give --columns end=."
            )

    def _ends(self, name: str, start: str) -> bool:
        """Whether each of a column's times follows its row's start, and some leave a gap."""
        try:
            starts, ends = self._table.seconds(start), self._table.seconds(name)
        except UserError:  # a cell such as 1,234, which is no fault in a column that is not read
            return False
        gaps = (starts[1:] - ends[:-1])[starts[1:] > starts[:-1]]  # each video begins anew
        return not (ends <= starts).any() and not (gaps < 0).any() and bool((gaps > 0).any())

    def _holds_times(self, name: str) -> bool:
        values = self._table.values(name)
        return all(map(is_time, values)) and not values <= {"0", "1"}

    def _has_content(self) -> bool:
        return any(names for role, names in self.sources.items() if is_own(role))

    def _unknown(self) -> list[str]:
        """The free columns that hold something, and that no tool is known to add."""
        return [n for n in self.free if any(self._table.columns[n]) and not METADATA.fullmatch(n)]


def _stands_for_a_class(table: Table, name: str) -> bool:
    """Whether a column is one class's presence. Under "action", 0 and 1 are two classes."""
    return reshaping.is_one_class(table, name) and not headings.is_label_heading(name)


def _rename(table: Table, own: dict[str, list[str]]) -> None:
    """Renames the label and input columns to their roles, and drops others with such names."""
    columns = {}
    for role, names in own.items():
        if len(names) > 1 or (role == "action" and _stands_for_a_class(table, names[0])):
            when_absent = NO_CLASS if role == "action" else ""
            columns[role] = reshaping.merged_classes(table, names, when_absent)
        else:
            columns[role] = table.columns[names[0]]
    units = {role: table.units[names[0]] for role, names in own.items()}
    table.columns = {name: c for name, c in table.columns.items() if not is_own(name)} | columns
    table.units = {name: unit for name, unit in table.units.items() if not is_own(name)} | units
