"""A table of text cells, and their reading as numbers and times. It refuses what is ambiguous."""

import copy
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.keys import HEADING_UNIT, column_name
from medosjepa.datasets.episode import row_error

_MAX_CELLS = 50_000_000
_EMPTY = {"", "-", "na", "n/a", "#n/a", "nan", "null"}  # these cells count as empty
_BOOLEANS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)(e[-+]?[0-9]+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")  # such as 1,234 or 1.234
# Hours, which are optional, then minutes and seconds.
CLOCK = re.compile(r"(?:([0-9]{1,9}):)?([0-9]{1,9}):([0-5]?[0-9](?:[.,][0-9]+)?)")
_SECONDS_IN = {"ms": 1e-3, "min": 60, "h": 3600, "days": 86_400}
# Our CSV files guard a name that a spreadsheet would take for a formula with an apostrophe.
_GUARDED = ("'=", "'+", "'-", "'@")


def is_time(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or CLOCK.fullmatch(cell))


def count_filled(cells: Sequence[str]) -> int:
    return len([cell for cell in cells if cell])


def refuse_too_many_cells(path: Path, count: int) -> None:
    if count > _MAX_CELLS:
        raise UserError(f"{path} has over {_MAX_CELLS:,} cells. Remove rows, or unused columns.")


class Table:
    """Columns of text by their `column_name`, from a file of any format.

    Args:
        path: The file, for error messages.
        headings: As the file spells them. A column without one is dropped.
        rows: Each row's place in the file: its line number, or words such as "track 3".
        records: Each row's cells, one for each heading.
        usual_mark: The decimal mark to assume if no cell shows it.

    Attributes:
        columns: Each column's cells, with "" for an empty one.
        units: The unit in each column's heading, or "".
        headings: Each column's heading as the file spells it.
        positions: The columns' names by their positions, as text from "1".
        title: The lines above the header, if any.
    """

    def __init__(
        self,
        path: Path,
        headings: Sequence[str],
        rows: Sequence[int | str],
        records: Sequence[Sequence[str]],
        usual_mark: str = ".",
    ) -> None:
        self.path = path
        self.rows = list(rows)
        self.title = ""
        self.columns: dict[str, list[str]] = {}
        self.units: dict[str, str] = {}
        self.headings: dict[str, str] = {}
        self.positions: dict[str, str] = {}
        for index, heading in enumerate(headings):
            name = column_name(heading)
            bracket = HEADING_UNIT.search(heading)
            unit = bracket[1].strip().lower() if bracket else ""
            if self.units.get(name, unit) != unit:  # as in "Start (s)" beside "Start (frame)"
                name = f"{name}_{column_name(unit)}"
            if name in self.columns:
                raise UserError(f"{path}: two columns are called {name}. Keep one.")
            if name:
                self.columns[name] = [_cleaned(record[index]) for record in records]
                self.units[name] = unit
                self.headings[name] = heading
                self.positions[str(index + 1)] = name
        self._decimal_marks = self._find_decimal_marks() or {usual_mark}

    def select(self, indices: Sequence[int]) -> "Table":
        """A table of some of the rows."""
        part = copy.copy(self)
        part.rows = [self.rows[index] for index in indices]
        part.columns = {name: [cells[i] for i in indices] for name, cells in self.columns.items()}
        return part

    def copy_column(self, name: str) -> str:
        """Gives a column a second name, which no heading can have, and returns that."""
        second = f"'{name}'"
        self.columns[second] = self.columns[name]
        self.units[second] = self.units[name]
        self.headings[second] = self.headings[name]
        return second

    def find(self, heading: str) -> str | None:
        """The column that a user means by a heading, in any spelling, or by a position from 1."""
        for name, spelled in self.headings.items():
            if spelled.casefold() == heading.casefold() and name in self.columns:
                return name
        name = column_name(heading)
        name = name if name in self.columns else self.positions.get(name, "")
        return name if name in self.columns else None

    def listed(self) -> str:
        """A sentence for error messages, which lists the first columns."""
        names = [self.headings[name] for name in self.columns if name in self.headings]
        return f"Its columns are: {', '.join(names[:30])}."

    def values(self, name: str) -> set[str]:
        """The different cells of a column that are not empty, in lower case."""
        return {cell.casefold() for cell in set(self.columns[name]) if cell}

    def is_numeric(self, name: str) -> bool:
        """Whether every cell of a column is a number or empty."""
        return all(NUMBER.fullmatch(_as_number_text(cell)) for cell in self.columns[name] if cell)

    def numbers(self, name: str) -> np.ndarray:
        """A column as (rows,) floats: NaN where empty, 1 for yes or true, and 0 for no or false."""
        return np.array([self._number(name, row, cell) for row, cell in self._cells(name)])

    def seconds(self, name: str, unit: str = "s") -> np.ndarray:
        """A column of times as (rows,) seconds, from numbers in `unit`, mm:ss or hh:mm:ss.

        The units "h" and "h:mm" read 1:15 as 75 minutes. "m.ss" reads 1.15 as 75 seconds, and
        "mm:ss:00" so reads 1:15:00, which is what a spreadsheet makes of a typed 1:15.
        """
        times = []
        for row, cell in self._cells(name):
            if clock := CLOCK.fullmatch(cell):
                parts = [float(part.replace(",", ".")) for part in clock.groups(default="0")]
                hours, minutes, seconds = parts
                time = 3600 * hours + 60 * minutes + seconds
                if clock[1] is None and unit in ("h", "h:mm"):
                    time *= 60
                elif clock[1] is not None and unit == "mm:ss:00":
                    time /= 60
            else:
                time = self._number(name, row, cell, "seconds, mm:ss or hh:mm:ss")
                time *= _SECONDS_IN.get(unit, 1)
                if unit == "m.ss":
                    time = 60 * (time // 1) + round(100 * (time % 1), 6)
            times.append(time)
        return np.array(times)

    def whole_numbers(self, name: str) -> np.ndarray:
        """As `numbers`, for a column whose cells must be whole numbers from 0."""
        for row, cell in self._cells(name):
            if cell and not re.fullmatch(r"[0-9]+([.,]00?)?", cell):
                raise row_error(
                    self.path, row, f"{name} is '{cell}'. Write a whole number, in digits only."
                )
        return self.numbers(name)

    def _cells(self, name: str) -> list[tuple[int | str, str]]:
        return list(zip(self.rows, self.columns[name], strict=True))

    def _find_decimal_marks(self) -> set[str]:
        """The marks in the table's unambiguous numbers."""
        cells = {cell for column in self.columns.values() for cell in column}
        unambiguous = [
            cell
            for cell in cells
            if NUMBER.fullmatch(cell) and not _MAYBE_THOUSANDS.fullmatch(cell)
        ]
        return {mark for mark in ".," if any(mark in cell for cell in unambiguous)}

    def _number(
        self, name: str, row: int | str, cell: str, expected: str = "a number, or leave it empty"
    ) -> float:
        text = _as_number_text(cell)
        if not text:
            return math.nan
        if text in _BOOLEANS:
            return _BOOLEANS[text]
        value = float(text.replace(",", ".")) if NUMBER.fullmatch(text) else None
        if value is None or abs(value) >= 1e15:
            raise row_error(self.path, row, f"{name} is '{cell}'. Write {expected}.")
        # 1,234 is a decimal only if its mark, text[-4], is the file's one decimal mark.
        if _MAYBE_THOUSANDS.fullmatch(text) and self._decimal_marks != {text[-4]}:
            raise row_error(
                self.path,
                row,
                f"{name} is '{cell}', which may be a decimal or thousands. Write numbers with one "
                "kind of decimal mark, and no mark for thousands.",
            )
        return value


def _as_number_text(cell: str) -> str:
    return cell.lower().replace("\N{MINUS SIGN}", "-")


def _cleaned(cell: str) -> str:
    cell = cell.rstrip("\0")  # exports of a fixed width pad with these
    if cell.startswith(_GUARDED):
        return cell[1:]
    return "" if cell.lower() in _EMPTY else cell
