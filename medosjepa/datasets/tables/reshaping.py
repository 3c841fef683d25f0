"""Turning the other shapes in which labels are kept into one column of names for each head."""

import re

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.keys import column_name
from medosjepa.datasets.episode import CLASS_SEPARATOR, NO_CLASS, row_error
from medosjepa.datasets.tables.table import Table, refuse_too_many_cells
from medosjepa.video.images import IMAGE_SUFFIXES

# The cells of a column that stands for one class.
_PRESENT = {"1", "1.0", "1,0", "true", "yes", "y", "x"}
_ABSENT = {"0", "0.0", "0,0", "false", "no", "n"}
# The words before the last number in a picture's name, and that number.
_PICTURE = re.compile(
    rf"(.*[^0-9]|)([0-9]{{1,15}})[^0-9]*(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})",
    re.IGNORECASE,
)
_MAX_NAME = 500  # characters; a longer cell is no picture's path


def is_picture(cell: str) -> bool:
    """Whether a cell names a numbered picture, such as video01/000025.png."""
    return len(cell) < _MAX_NAME and bool(_PICTURE.fullmatch(cell))


def holds_pictures(table: Table, name: str) -> bool:
    return is_picture(next(filter(None, table.columns[name]), ""))


def split_pictures(table: Table, name: str) -> str:
    """Turns picture names into their numbers. Returns a new column, of the videos they name."""
    numbers = []
    videos = []
    for cell in table.columns[name]:
        match = _PICTURE.fullmatch(cell) if len(cell) < _MAX_NAME else None
        folder, _, prefix = (match[1] if match else "").replace("\\", "/").rpartition("/")
        numbers.append(match[2] if match else cell)
        videos.append(folder or prefix)
    table.columns[name] = numbers
    table.columns[f"video of {name}"] = videos
    return f"video of {name}"


def spread_tiers(table: Table, tiers: str, labels: str) -> list[str]:
    """Replaces the column `labels` by one for each value in `tiers`. Returns their names."""
    cells = table.columns.pop(labels)
    names = [column_name(tier) or "other" for tier in table.columns[tiers]]
    spellings = dict(zip(names, table.columns[tiers], strict=True))
    refuse_too_many_cells(table.path, len(spellings) * len(cells))
    for name, spelled in spellings.items():
        if name in table.columns:
            raise UserError(f"{table.path} has a tier and a column called {name}. Rename one.")
        rows = zip(cells, names, strict=True)
        table.columns[name] = [cell if tier == name else "" for cell, tier in rows]
        table.headings[name] = spelled or name
        table.units[name] = ""
    return list(spellings)


def is_one_class(table: Table, name: str) -> bool:
    """Whether a column says only whether the class in its heading is present."""
    values = table.values(name)
    return bool(values) and values <= _PRESENT | _ABSENT


def presence(table: Table, name: str) -> np.ndarray:
    """Such a column as (rows,) of 1, 0 and NaN. If it only has marks, an empty cell is 0."""
    empty = 0 if table.values(name) <= _PRESENT else np.nan
    return np.array([c.casefold() in _PRESENT if c else empty for c in table.columns[name]], float)


def merged_classes(table: Table, names: list[str], when_absent: str) -> list[str]:
    """Each row's classes in several columns, which hold names, or 0 and 1 for their own heading.

    Args:
        when_absent: The result for a row that says that no class is present.
    """
    columns = []
    for name in names:
        cells = table.columns[name]
        if table.values(name) & (_PRESENT | _ABSENT) - {"1"} or is_one_class(table, name):
            for row, cell in zip(table.rows, cells, strict=True):
                if cell and cell.casefold() not in _PRESENT and cell.casefold() not in _ABSENT:
                    raise row_error(table.path, row, f"{name} is '{cell}'. Write 0 or 1.")
            heading = re.sub(r"(?i)^(step|phase|action|tool)[ _:]+", "", table.headings[name])
            cells = [c and (heading if c.casefold() in _PRESENT else NO_CLASS) for c in cells]
        columns.append(cells)
    # If the columns only have marks, and absence is never written out, an empty row is absence.
    marks_only = all(table.values(name) <= _PRESENT for name in names)
    merged = []
    for row_cells in zip(*columns, strict=True):
        present = [cell for cell in row_cells if cell not in ("", NO_CLASS)]
        absent = when_absent if marks_only or any(row_cells) else ""
        merged.append(CLASS_SEPARATOR.join(present) or absent)
    return merged
