"""Opening a label file of any format as tables whose columns have roles."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from medosjepa.core.errors import UserError
from medosjepa.core.settings.reading import ReadingConfig
from medosjepa.datasets.episode import (
    NotLabels,
    Unparsable,
    Warn,
    place_name,
    read_label_text,
)
from medosjepa.datasets.readers import annotation_tools, via
from medosjepa.datasets.readers.boris import prepare_boris, read_modifiers
from medosjepa.datasets.readers.cvat import cvat
from medosjepa.datasets.tables import headings
from medosjepa.datasets.tables.columns import LabelTable, interpret
from medosjepa.datasets.tables.csv_table import find_header, parse_csv
from medosjepa.datasets.tables.headerless import read_headerless
from medosjepa.datasets.tables.layout import TIME_ROLES, Layout
from medosjepa.datasets.tables.table import Table, column_name, count_filled
from medosjepa.datasets.tables.tiers import read_xml, tier_table
from medosjepa.datasets.tables.workbook import read_sheets

EPISODES = "episodes"  # the kind of dataset that plain tables make
WORKBOOKS = (".xlsx", ".xlsm")
_XML = (".eaf", ".anvil", ".xml")
LABEL_SUFFIXES = (".csv", ".tsv", ".txt", ".json", *WORKBOOKS, *_XML)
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
    if suffix in CONVERSIONS:
        raise NotLabels(f"{path} is not read. {CONVERSIONS[suffix]}.")
    if suffix in (*_XML, ".json"):
        kind, table, layout = _exported_table(path, layout, reading.label_fps, warn)
        return [Sheet(interpret(table, layout.overridden(reading), warn), kind)]
    if suffix not in WORKBOOKS:
        text = read_label_text(path)
        if not (header := find_header(text, via.is_header)):
            return [_sheet(_parse(path, text, layout), layout, warn)]
        segments = via.exported_segments(parse_csv(path, text, *header), layout, warn)
        table, layout = tier_table(path, segments)
        return [Sheet(interpret(table, layout.overridden(reading), warn), "VIA")]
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
    """The text of a CSV file, or of each sheet of a workbook. Any other file has none."""
    if path.suffix.lower() in WORKBOOKS:
        return read_sheets(path)
    return {"": read_label_text(path)} if path.suffix.lower() in (".csv", ".tsv") else {}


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


def _sheet(table: Table, layout: Layout, warn: Warn) -> Sheet:
    """Interprets a table, which its headings may show to be a tool's export."""
    kind = EPISODES
    layout.prepare(table)
    names = table.columns.keys()
    media = [name for name in names if name.startswith("media_file")]
    if "behavior" in names and (media or "observation_id" in names):
        kind = "BORIS"
        prepare_boris(table, media)
        read_modifiers(table, layout, warn)
    elif any(headings.is_elan_time(name) and " - " in table.headings[name] for name in names):
        kind = "ELAN"
    if kind != EPISODES:
        layout = replace(layout, unit="s", is_exact=True)
    return Sheet(interpret(table, layout, warn), kind)


def _exported_table(
    path: Path, layout: Layout, fps: float | None, warn: Warn
) -> tuple[str, Table, Layout]:
    """The tool that wrote an XML or JSON file, the table of its annotations, and their layout."""
    kind = "its tool"
    annotations: Iterator
    try:
        if path.suffix.lower() == ".json":
            content = json.loads(read_label_text(path))
            tasks = content if isinstance(content, list) else [content]
            keys = tasks[0].keys() if tasks and isinstance(tasks[0], dict) else set()
            if keys >= {"data", "annotations"}:
                kind = "Label Studio"
                annotations = annotation_tools.label_studio(path, tasks, fps, warn)
            elif keys >= {"phases", "steps"}:
                kind = "MultiBypass140"
                annotations = annotation_tools.multibypass(content)
            elif keys >= {"attribute", "file", "metadata", "view"}:
                kind = "VIA"
                annotations = via.project_segments(path, content, layout, warn)
            else:
                raise NotLabels(
                    f"{path} is not Label Studio's full JSON, a project of VIA 3, or "
                    "MultiBypass140's JSON."
                )
        else:
            root = read_xml(path)
            tools: dict[str, tuple[str, Callable[..., Iterator]]] = {
                "ANNOTATION_DOCUMENT": ("ELAN", annotation_tools.elan),
                "annotation": ("Anvil", annotation_tools.anvil),
                "annotations": ("CVAT", partial(cvat, layout=layout)),
            }
            if root.tag not in tools:
                raise NotLabels(f"{path} is not the XML of ELAN, Anvil or CVAT.")
            kind, reader = tools[root.tag]
            annotations = reader(path, root, warn)
        return kind, *tier_table(path, annotations, "frames" if kind == "CVAT" else "s")
    except json.JSONDecodeError as error:
        raise Unparsable(f"{path}, row {error.lineno}: {error.msg}. Export it again.") from error
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise UserError(
            f"{path} is not as {kind} writes it ({str(error)[:100]}). Export it again."
        ) from error
