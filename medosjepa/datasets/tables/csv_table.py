"""A parser for CSV files as spreadsheets and people write them."""

import csv
import io
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from medosjepa.core.keys import class_key, column_name
from medosjepa.datasets.episode import NotLabels, read_label_text, row_error
from medosjepa.datasets.tables.table import Table, refuse_too_many_cells

SEPARATORS = ",;\t|"
_HEADER_SEARCH_LINES = 50  # the header must be among this many first lines
_END = "\N{END OF TEXT}"  # a sentinel that is appended as the last line

IsHeader = Callable[[list[str]], bool]  # it is given a line's column names


def read_csv(path: Path, is_header: IsHeader, expected: str) -> Table:
    """A CSV file's table. Its separator and decimal mark are detected.

    Args:
        is_header: Tells the header from any title lines above it.
        expected: Describes that header, for the error message if there is none.
    """
    text = read_label_text(path)
    if header := find_header(text, is_header):
        return parse_csv(path, text, *header)
    raise NotLabels(f"{path} has no header row with {expected}. Add one.")


def read_columns(path: Path, *names: str) -> Table:
    """A CSV file's table, under the first line that has these column names."""
    return read_csv(path, set(names).issubset, (" and " if len(names) == 2 else ", ").join(names))


def lookup(path: Path, key: str, value: str) -> dict[str, str]:
    """One column of a table by another, or nothing if the file is absent."""
    if not path.is_file():
        return {}
    table = read_columns(path, key, value)
    return dict(zip(map(class_key, table.columns[key]), table.columns[value], strict=True))


def find_header(
    text: str, is_header: IsHeader, separators: str = SEPARATORS
) -> tuple[str, int] | None:
    """The separator, and how many lines lie above the header. None if there is no header."""
    for above, line in enumerate(first_lines(text)):
        for separator in separators:
            if is_header(list(map(column_name, split_line(line, separator)))):
                return separator, above
    return None


def first_lines(text: str) -> Iterator[str]:
    """The lines among which a table must begin."""
    return itertools.islice(io.StringIO(text), _HEADER_SEARCH_LINES)


def split_line(line: str, separator: str) -> list[str]:
    """The cells at the start of one line."""
    reader = csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader, [])]


def parse_csv(
    path: Path, text: str, separator: str, title_lines: int, headings: list[str] | None = None
) -> Table:
    """The table below the first `title_lines` lines. Without `headings`, it starts with its own."""
    # An unclosed quote swallows the rest of the file, and the sentinel then ends up in a cell.
    lines = io.StringIO(f"{text}\n{_END}")
    title = "".join(itertools.islice(lines, title_lines))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows: list[int] = []
    records = []
    try:
        headings = headings or [cell.strip() for cell in next(reader)]
        refuse_too_many_cells(path, len(headings) * text.count("\n"))
        for record in reader:
            cells = [cell.strip() for cell in record]
            if cells and cells[-1].endswith(f"\n{_END}"):
                previous = rows[-1] if rows else title_lines + 1
                raise row_error(path, previous + 1, "a quote is never closed. Close it.")
            # Empty rows, repeats of the header and the sentinel hold no data.
            is_repeat = cells == headings and not cells[0].isdecimal()
            if not any(cells) or is_repeat or cells == [_END]:
                continue
            rows.append(title_lines + reader.line_num)
            if any(cells[len(headings) :]):
                problem = f"it has more cells than the header. Quote text that holds '{separator}'."
                raise row_error(path, rows[-1], problem)
            records.append(cells + [""] * (len(headings) - len(cells)))
    except csv.Error as error:
        problem = f"{error}. Check the quotes."
        raise row_error(path, title_lines + reader.line_num, problem) from error
    table = Table(path, headings, rows, records, "," if separator == ";" else ".")
    table.title = title
    return table
