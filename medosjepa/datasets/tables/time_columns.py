"""Choosing the columns that say when each row of a label table holds, and their units."""

from typing import NamedTuple

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.datasets.episode import NotLabels
from medosjepa.datasets.tables import headings
from medosjepa.datasets.tables.headings import TimeHeading
from medosjepa.datasets.tables.reshaping import holds_pictures
from medosjepa.datasets.tables.table import Table


class TimeColumn(NamedTuple):
    name: str
    unit: str  # as --time-unit spells it, "pictures" for their names, or "" if it is not stated


def time_candidates(table: Table) -> dict[str, TimeHeading]:
    """The columns whose heading or cells say that they hold times or frames."""
    names = list(table.columns)
    pictures = [name for name in names if name in headings.PICTURE and holds_pictures(table, name)]
    return headings.time_headings(names) | dict.fromkeys(pictures, TimeHeading("", "frames"))


def choose_times(
    table: Table, candidates: dict[str, TimeHeading], asked: dict[str, str], is_events: bool
) -> dict[str, TimeColumn]:
    """The column of "start" and, if the rows are intervals, of "end" or "duration".

    Args:
        candidates: From `time_candidates`.
        asked: The column that the format or the user gives each role, or "" for none.
        is_events: Whether rows start and stop labels, so that no row has an end of its own.
    """
    filled = {name: heading for name, heading in candidates.items() if any(table.columns[name])}

    def choose(roles: list[str], bounds: list[str], by_frame: bool = False) -> str:
        for role in roles:
            if role in asked:
                return asked[role]
        # Of several columns, we want the right kind, then our own heading, then a stated unit.
        ranks = {
            name: (
                (unit_of(table, name, heading) == "frames") != by_frame,
                bounds.index(heading.bound),
                name not in ("time", "frame"),
                not unit_of(table, name, heading),
            )
            for name, heading in filled.items()
            if heading.bound in bounds
        }
        best = [name for name, rank in ranks.items() if rank == min(ranks.values())]
        if len(best) > 1 and not headings.is_elan_time(best[0]):
            first, second = (table.headings[name] for name in best[:2])
            if _are_parts(table, {unit_of(table, name, filled[name]): name for name in best}):
                raise UserError(
                    f"{table.path} has both {first} and {second}, which are parts of one time. "
                    "Join them in one column, as 1:10 or as 70 seconds."
                )
            raise UserError(
                f"{table.path} has both {first} and {second}. Merge them, or say which to read, as "
                f"in --columns '{roles[0]}={first}'."
            )
        return best[0] if best else ""

    end = "" if is_events or asked.get("duration") else choose(["end"], ["end"])
    duration = "" if is_events or end else choose(["duration"], ["duration"])
    if end or duration:  # seconds are safer than frames, whose rate the file does not give
        start = choose(["start", "time", "frame"], ["start", ""])
    else:
        start = choose(["time", "frame", "start"], ["", "start"], by_frame="frame" in filled)
    if not start:
        raise NotLabels(
            f"{table.path} has no time or frame in any row. {table.listed()} Name the right one, "
            "as in --columns start=Onset."
        )
    names = {"start": start, "end": end, "duration": duration}
    units = {name: unit_of(table, name, candidates.get(name)) for name in names.values() if name}
    if start == asked.get("frame"):
        units[start] = "frames"
    # In "Start (min), End", the unit applies to both. A duration may have a unit of its own.
    shared = units[start] or units.get(end, "")
    return {
        role: TimeColumn(name, "pictures" if holds_pictures(table, name) else units[name] or shared)
        for role, name in names.items()
        if name
    }


def _are_parts(table: Table, by_unit: dict[str, str]) -> bool:
    """Whether columns of minutes and of seconds add up to a time, and do not each give it."""
    if not {"min", "s"} <= by_unit.keys():
        return False
    minutes, seconds = (np.nan_to_num(table.seconds(by_unit[unit])) for unit in ("min", "s"))
    return bool((seconds < 60).all() and not (minutes % 1).any())


def unit_of(table: Table, name: str, heading: TimeHeading | None) -> str:
    """The unit in a column's heading. One that we do not know is given as it is written."""
    heading = heading or headings.time_heading(name) or TimeHeading("", "")
    if heading.unit == "frames":  # its brackets may give the rate or the first number
        return heading.unit
    return headings.unit_named(table.units[name]) or table.units[name] or heading.unit
