"""Excel workbooks, whose sheets are turned into CSV text so that one parser reads all tables."""

import csv
import datetime
import io
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from medosjepa.core.errors import UserError
from medosjepa.datasets.episode import MAX_LABEL_LINES, check_label_file
from medosjepa.datasets.tables.marks import UNSAVED

MAX_WORKBOOK_BYTES = 50_000_000  # packed or unpacked
_MAX_CELLS = 5_000_000  # with the empty ones before the last of a row


def read_sheets(path: Path) -> dict[str, str]:
    """Each visible sheet as CSV text, by its title. A line of the text is a row of the sheet.

    A merged cell fills all its rows, and a formula without a saved value becomes `UNSAVED`.
    """
    import openpyxl

    check_label_file(path, MAX_WORKBOOK_BYTES)
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            # zipfile never unpacks more of a member than the size that the archive states.
            unpacked = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            if unpacked > MAX_WORKBOOK_BYTES:
                raise UserError(
                    f"{path} unpacks to over {MAX_WORKBOOK_BYTES // 10**6} MB. Save it as CSV."
                )
            # With defusedxml installed, openpyxl refuses entities, which could fill the memory.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            for sheet in sheets:
                sheet.reset_dimensions()  # some programs state a wrong size
            rows = {sheet.title: _shown_rows(sheet) for sheet in sheets}
            return _as_csv(path, rows, book.epoch)
    except (UserError, PermissionError):
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise UserError(
            f"{path} cannot be read as a workbook ({type(error).__name__}). Save it again as .xlsx "
            "without a password, or as CSV."
        ) from error


def _shown_rows(sheet: Any) -> Iterator[tuple]:
    """A sheet's rows, with each merged cell repeated downwards. Titles are merged sideways."""
    merged, unsaved = _merged_and_unsaved(sheet)
    held: dict[int, tuple[int, Any]] = {}  # by column: a merged cell's last row, and its value
    for number, row in enumerate(sheet.values, 1):
        if number not in unsaved and all(value is None for value in row):
            yield row
            continue
        cells = dict(enumerate(row, 1)) | dict.fromkeys(unsaved.get(number, []), UNSAVED)
        held = {column: each for column, each in held.items() if each[0] >= number}
        cells |= {column: value for column, (_, value) in held.items()}
        held |= {column: (last, cells.get(column)) for column, last in merged.get(number, [])}
        yield tuple(map(cells.get, range(1, max(cells) + 1)))


def _merged_and_unsaved(sheet: Any) -> tuple[dict[int, list[tuple]], dict[int, list[int]]]:
    """By row: each merged cell's column and last row, and the columns of valueless formulas."""
    from defusedxml.ElementTree import iterparse
    from openpyxl.utils.cell import coordinate_to_tuple

    merged: dict[int, list[tuple]] = {}
    unsaved: dict[int, list[int]] = {}
    # openpyxl tells of neither unless it loads a sheet whole, which no limit would bound.
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                corners = [coordinate_to_tuple(each) for each in element.get("ref").split(":")]
                merged.setdefault(corners[0][0], []).append((corners[0][1], corners[-1][0]))
            elif tag == "c" and element.find("{*}f") is not None and element.get("r"):
                # A formula that gave an empty text has the type "str".
                if not element.findtext("{*}v") and element.get("t") != "str":
                    row, column = coordinate_to_tuple(element.get("r"))
                    unsaved.setdefault(row, []).append(column)
            elif tag == "row":
                element.clear()
    return merged, unsaved


def _as_csv(
    path: Path, sheets: dict[str, Iterator[tuple]], epoch: datetime.datetime
) -> dict[str, str]:
    texts = {}
    lines = 0
    cells = 0
    characters = 0
    for title, rows in sheets.items():
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        for row in rows:
            # Skipped rows and shared strings take no room in the file, so the limits apply here.
            lines += 1
            cells += len(row)
            characters += sum(len(value) for value in row if isinstance(value, str))
            if lines > MAX_LABEL_LINES or cells > _MAX_CELLS or characters > MAX_WORKBOOK_BYTES:
                raise UserError(
                    f"{path} has over {MAX_LABEL_LINES:,} rows, {_MAX_CELLS:,} cells or "
                    f"{MAX_WORKBOOK_BYTES // 10**6} MB of text. Remove some, or save it as CSV."
                )
            writer.writerow([None if each is None else _cell_text(each, epoch) for each in row])
        texts[title] = text.getvalue()
    return texts


def _cell_text(value: Any, epoch: datetime.datetime) -> str:
    """A cell on one line. A time is written as h:mm:ss, whatever format the sheet shows it in."""
    from openpyxl.utils.datetime import to_excel

    # A time of a day or more comes as a date just after the workbook's epoch, in 1900 or 1904.
    is_long_time = isinstance(value, datetime.datetime) and (value - epoch).days <= 366
    if is_long_time or isinstance(value, datetime.time | datetime.timedelta):
        minutes, seconds = divmod(round(to_excel(value, epoch) * 86_400, 3), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}"
    return " ".join(str(value).split())
