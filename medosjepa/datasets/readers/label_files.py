"""Opening a label file of any format as tables whose columns have roles.

Text must be UTF-8, of up to 200 MB and 2 million lines. XML may have 100 MB and a workbook 50 MB,
whose hidden sheets are not read. A column may have 1,000 classes.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from medosjepa.core.errors import UserError
from medosjepa.core.keys import column_name
from medosjepa.core.settings.reading import ReadingConfig
from medosjepa.datasets.episode import EPISODES, NotLabels, Warn, place_name, read_label_text
from medosjepa.datasets.readers.label_formats import TEXT, TOOL_FILES, TOOL_TABLES
from medosjepa.datasets.tables import headings
from medosjepa.datasets.tables.columns import LabelTable, interpret
from medosjepa.datasets.tables.csv_table import find_header, parse_csv
from medosjepa.datasets.tables.headerless import read_headerless
from medosjepa.datasets.tables.layout import TIME_ROLES, Layout
from medosjepa.datasets.tables.table import Table, count_filled
from medosjepa.datasets.tables.tiers import tier_table
from medosjepa.datasets.tables.workbook import read_sheets

WORKBOOKS = (".xlsx", ".xlsm")
_PREDICTED = ("frame", "time", "step", "action", "risk")
_FILE_TYPES = {suffix: tool.file_type for tool in TOOL_FILES for suffix in tool.file_type.suffixes}
LABEL_SUFFIXES = (*WORKBOOKS, *_FILE_TYPES)
# What a parser or a reader raises on a file that lacks a key, or has a value of the wrong kind.
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)
# Files that may well hold labels, but that are not read, and what to do with each.
CONVERSIONS = {
    **dict.fromkeys([".xls", ".ods", ".numbers"], "Save it as .xlsx or CSV"),
    **dict.fromkeys([".zip", ".gz", ".tar", ".7z"], "Unpack it"),
    ".boris": "In BORIS, export its aggregated events as CSV",
    **dict.fromkeys(
        ".pkl .pickle .mat .npy .h5 .parquet .jsonl .yaml .srt .vtt .textgrid .docx".split(),
        "Convert it to CSV",
    ),
}


@dataclass(frozen=True)
class Sheet:
    """One table of a label file."""

    labels: LabelTable
    kind: str  # the format, as `Dataset.kind`
    title: str = ""  # in a workbook
    uses_label_fps: bool = False  # as in `ToolFile`


def open_label_file(
    path: Path, warn: Warn, reading: ReadingConfig | None = None, layout: Layout | None = None
) -> list[Sheet]:
    """The file's table or, for a workbook, those of its sheets that hold labels.

    Args:
        reading: The user's flags.
        layout: What the dataset's format says of its tables.

    Raises:
        NotLabels: if the file is in no format that we know.
    """
    reading = reading or ReadingConfig()
    layout = (layout or Layout()).overridden(reading)
    suffix = path.suffix.lower()
    if suffix in CONVERSIONS and suffix not in _FILE_TYPES:
        raise NotLabels(f"{path} is not read. {CONVERSIONS[suffix]}.")
    if suffix not in WORKBOOKS:
        return [_file_sheet(path, layout, reading, warn)]
    sheets = []
    refusals = {}
    for title, text in read_sheets(path).items():
        try:
            table = _parse(path, text, layout)
            table.rows = [f"sheet {title}, {place_name(row)}" for row in table.rows]
            sheets.append(replace(_sheet(table, layout, warn), title=title))
        except NotLabels as refusal:
            if text.strip(",\n"):
                refusals[title] = refusal
    if not sheets:
        raise next(iter(refusals.values()), NotLabels(f"{path} is empty."))
    if refusals:
        warn(f"No labels were found in the sheet(s) {', '.join(refusals)} of {path}.")
    return sheets


def table_texts(path: Path) -> dict[str, str]:
    """The text of each sheet of a workbook, by its title, or of any other file under ""."""
    return read_sheets(path) if path.suffix.lower() in WORKBOOKS else {"": read_label_text(path)}


def _parse(path: Path, text: str, layout: Layout) -> Table:
    """The table in a text. Of the lines that could be its header, one with labels comes first."""
    asked = {name for name in layout.asked_names() if not name.isdecimal()}
    asked_times = {column_name(layout.columns.get(role, "")) for role in TIME_ROLES} & asked

    def has_times(names: list[str]) -> bool:
        if {"time", "frame", *asked_times} & {*names}:
            return count_filled(names) > 1
        # A row of data may have a label such as "start", but it also has a number.
        if count_filled(names) < 2 or any(re.fullmatch("[0-9_]+", name) for name in names):
            return False
        bounds = {heading.bound for heading in headings.time_headings(names).values()}
        return bool(bounds & {"", "start"} or {*names} & {*headings.PICTURE})

    def has_labels(names: list[str]) -> bool:
        labels = (n for n in names if headings.is_own(n) or headings.is_label_heading(n))
        return has_times(names) and (any(labels) or bool({*names} & asked - asked_times))

    header = find_header(text, has_labels) or find_header(text, has_times)
    if not header and not re.search("[,;\t|]", text):
        header = find_header(text, has_labels, " ")
    table = parse_csv(path, text, *header) if header else read_headerless(path, text, layout)
    if not table.rows:
        raise NotLabels(f"{path} has no rows under its header. Add them, or remove its video.")
    return table


def _is_our_predictions(table: Table) -> bool:
    first, others = [*table.columns][:2], [*table.headings.values()]
    return first == ["frame", "time"] and any(re.match("(step|action):", each) for each in others)


def _sheet(table: Table, layout: Layout, warn: Warn) -> Sheet:
    """Interprets a table, which its headings may show to be a tool's export."""
    layout.prepare(table)
    if _is_our_predictions(table) and not layout.columns:
        # These are `predict`'s, whose other answers would pass for classes or for unread columns.
        table.columns = {name: c for name, c in table.columns.items() if name in _PREDICTED}
    tool = next((each for each in TOOL_TABLES if each.matches(table)), None)
    if tool is None:
        return Sheet(interpret(table, layout, warn), EPISODES)
    if tool.prepare:
        tool.prepare(table, layout, warn)
    return Sheet(interpret(table, replace(layout, unit="s", is_exact=True), warn), tool.name)


def _file_sheet(path: Path, layout: Layout, reading: ReadingConfig, warn: Warn) -> Sheet:
    """The one table of a tool's own file, or else of a text file."""
    file_type = _FILE_TYPES.get(path.suffix.lower(), TEXT)  # --labels may name any file
    tool = None
    try:
        content = file_type.parse(path)
        candidates = (each for each in TOOL_FILES if each.file_type == file_type)
        if tool := next((each for each in candidates if each.matches(content)), None):
            table, layout = tier_table(path, tool.read(path, content, layout, warn), tool.unit)
    except _MALFORMED as error:
        name = tool.name if tool else "its tool"
        raise UserError(
            f"{path} is not as {name} writes it ({str(error)[:100]}). Export it again."
        ) from error
    if tool:
        labels = interpret(table, layout.overridden(reading), warn)
        return Sheet(labels, tool.name, uses_label_fps=tool.uses_label_fps)
    if file_type.expected:
        raise NotLabels(f"{path} is not {file_type.expected}.")
    return _sheet(_parse(path, content, layout), layout, warn)
