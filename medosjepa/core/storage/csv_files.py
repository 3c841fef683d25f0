"""Writing results as CSV files that are safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from medosjepa.core.storage.files import atomic_path

AddRows = Callable[[Mapping[str, Iterable]], None]  # it takes equally long columns, by heading
# Without the byte-order mark, Excel garbles every name that is not ASCII.
_FOR_SPREADSHEETS = "utf-8-sig"


@contextmanager
def csv_file(path: Path, encoding: str = _FOR_SPREADSHEETS) -> Iterator[AddRows]:
    """Yield a function that appends rows. The file appears only if the block ends without error."""
    with atomic_path(path) as partial, partial.open("w", newline="", encoding=encoding) as file:
        writer = csv.writer(file)

        def add(columns: Mapping[str, Iterable]) -> None:
            if not file.tell():
                writer.writerow(columns)
            writer.writerows(map(_cell, row) for row in zip(*columns.values(), strict=True))

        yield add


def csv_bytes(columns: Mapping[str, Iterable]) -> bytes:
    """A whole CSV file of equally long columns, by heading."""
    text = io.StringIO()
    rows = (map(_cell, row) for row in zip(*columns.values(), strict=True))
    csv.writer(text).writerows([columns, *rows])
    return text.getvalue().encode(_FOR_SPREADSHEETS)


def _cell(value: object) -> object:
    if isinstance(value, str):  # an apostrophe keeps a spreadsheet from running it as a formula
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    if isinstance(value, np.floating):
        return "" if np.isnan(value) else f"{value:.6g}"
    return value
