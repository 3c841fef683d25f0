"""What the annotation tools' XML and JSON files share: safe parsing, and a table of their tiers."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from medosjepa.core.errors import UserError
from medosjepa.datasets.episode import (
    MAX_LABEL_LINES,
    NotLabels,
    Unparsable,
    check_label_file,
    read_label_text,
    row_error,
)
from medosjepa.datasets.tables.layout import Layout
from medosjepa.datasets.tables.table import Table, refuse_too_many_cells

MAX_XML_BYTES = 100_000_000
MAX_XML_TAGS = 4_000_000


class Annotation(NamedTuple):
    """The cells that hold over one interval of one video."""

    place: str  # in the file, for error messages
    video: str  # as the file names it, or ""
    start: float  # seconds, or frames if the layout counts those
    end: float
    cells: dict[str, str]  # by tier


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_label_text(path))
    except json.JSONDecodeError as error:
        raise Unparsable(f"{path}, row {error.lineno}: {error.msg}. Export it again.") from error


def read_xml(path: Path) -> Element:
    """An XML file's root. Entities are refused, since a few lines of them can fill the memory."""
    from defusedxml import DefusedXmlException, ElementTree

    check_label_file(path, MAX_XML_BYTES)
    content = path.read_bytes()
    if content.count(b"<") > MAX_XML_TAGS:
        raise UserError(f"{path} has over {MAX_XML_TAGS:,} tags. Export a part of it.")
    try:
        return ElementTree.fromstring(content)
    except DefusedXmlException as error:
        raise UserError(
            f"{path} declares XML entities, which are not read. Remove them."
        ) from error
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise Unparsable(f"{path} is not whole XML ({error}). Export it again.") from error


def tier_table(path: Path, annotations: Iterable[Annotation], unit: str) -> tuple[Table, Layout]:
    """A table with a row for each annotation and a column for each tier, and how to read it."""
    listed = []
    for annotation in annotations:
        if not (math.isfinite(annotation.start) and math.isfinite(annotation.end)):
            raise row_error(path, annotation.place, "its times are not finite. Export it again.")
        listed.append(annotation)
        if len(listed) > MAX_LABEL_LINES:
            raise UserError(
                f"{path} has over {MAX_LABEL_LINES:,} annotations. Export a part of it."
            )
    if not listed:
        raise NotLabels(f"{path} has no annotation that marks a span of time. Add some.")
    tiers = list(dict.fromkeys(tier for annotation in listed for tier in annotation.cells))
    refuse_too_many_cells(path, len(tiers) * len(listed))
    digits = 0 if unit == "frames" else 6
    records = [
        [each.video, f"{each.start:.{digits}f}", f"{each.end:.{digits}f}"]
        + [each.cells.get(tier, "").strip() for tier in tiers]
        for each in listed
    ]
    columns = {"video": "media file", "start": f"start ({unit})", "end": f"end ({unit})"}
    table = Table(path, [*columns.values(), *tiers], [each.place for each in listed], records)
    return table, Layout(columns, unit=unit, inclusive=True, is_exact=True)
