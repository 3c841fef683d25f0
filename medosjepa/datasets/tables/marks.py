"""Cells that stand where a name should: ditto marks, question marks and a spreadsheet's errors."""

import re

from medosjepa.datasets.episode import Warn, place_name, row_error
from medosjepa.datasets.tables.table import Table

UNSAVED = "#UNSAVED!"  # stands for a workbook's formula that has no saved value
_DITTO = re.compile(r"(?i)-?[\"'\u201c\u201d\u201e\u2019\u2033\u3003]+-?|ditto|(same )?as above")
_NO_NAME = re.compile(r"(?i)\?+|#{3,}|#(ref|value|div/0|num|null|spill|calc|error)!|#name\?")


def refuse_unsaved(table: Table, names: list[str]) -> None:
    for name in names:
        if UNSAVED in table.columns[name]:
            problem = (
                f"{table.headings[name]} is a formula without a saved value. Open the file in "
                "Excel or LibreOffice, and save it again."
            )
            raise row_error(table.path, table.rows[table.columns[name].index(UNSAVED)], problem)


def repeat_dittos(table: Table, name: str) -> None:
    """Replaces each ditto mark in a column by the cell above it."""
    cells = table.columns[name]
    dittos = set(filter(_DITTO.fullmatch, set(cells)))
    for index, cell in enumerate(cells):
        if cell in dittos:
            if not index or not cells[index - 1]:
                problem = f"{name} is a ditto mark with nothing above it. Write the name."
                raise row_error(table.path, table.rows[index], problem)
            cells[index] = cells[index - 1]


def empty_errors(table: Table, name: str, warn: Warn) -> None:
    """Empties the cells of a label column that name no class."""
    cells = table.columns[name]
    if errors := set(filter(_NO_NAME.fullmatch, set(cells))):
        first = place_name(table.rows[min(map(cells.index, errors))])
        warn(
            f"{table.headings[name]} has {', '.join(sorted(errors))} in {table.path}, from {first} "
            "on. Those rows are left without this label. Write their class."
        )
        table.columns[name] = ["" if cell in errors else cell for cell in cells]
