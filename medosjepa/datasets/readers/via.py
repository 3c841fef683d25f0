"""The temporal segments of the VGG Image Annotator 3, in its project's JSON and its CSV exports."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from medosjepa.core.errors import UserError
from medosjepa.core.keys import column_name
from medosjepa.datasets.episode import CLASS_SEPARATOR, Warn, row_error
from medosjepa.datasets.readers.patients import heading_kind
from medosjepa.datasets.tables.csv_table import SEPARATORS, find_header, parse_csv
from medosjepa.datasets.tables.headings import METADATA, is_label_heading, is_own, label_headings
from medosjepa.datasets.tables.layout import Layout
from medosjepa.datasets.tables.table import Table
from medosjepa.datasets.tables.tiers import Annotation

_TEXT = 1  # the type of an attribute whose value is free text, and no option's key
_NO_VALUE = "_DEFAULT"  # the timeline of segments that the user has given no value
_SEGMENT_TIMES = ("temporal_segment_start", "temporal_segment_end")


class _Entry(NamedTuple):
    """What VIA calls metadata: a segment, a region in one frame, or facts about a whole video."""

    place: str
    video: str
    times: list[float]  # in seconds: two for a segment, one for a frame, none for a video
    is_region: bool
    cells: dict[str, str]  # by the attribute's name


def project_segments(
    path: Path, project: dict[str, Any], layout: Layout, warn: Warn
) -> Iterator[Annotation]:
    """The segments of a saved project. Each belongs to a view, which lists its files."""
    entries = []
    for key, entry in project["metadata"].items():
        file = project["file"][str(project["view"][str(entry["vid"])]["fid_list"][0])]
        video = file.get("fname") or file["src"]
        cells = _cells(entry["av"], project["attribute"])
        times = list(map(float, entry["z"]))
        entries.append(_Entry(f"segment {key}", video, times, bool(entry.get("xy")), cells))
    return _segments(path, entries, layout, warn)


def is_csv_export(text: str) -> bool:
    return bool(find_header(text, _is_header))


def _is_header(names: list[str]) -> bool:
    """Whether these are the columns of either export. VIA writes them in a comment."""
    has_times = "temporal_coordinates" in names or {*_SEGMENT_TIMES} <= {*names}
    return has_times and {"file_list", "metadata"} <= {*names}


def exported_segments(path: Path, text: str, layout: Layout, warn: Warn) -> Iterator[Annotation]:
    """The segments of a CSV export, whose cells hold JSON.

    The export of temporal segments names attributes and options. The general one numbers them.
    """
    header = find_header(text, _is_header)
    assert header
    table = parse_csv(path, text, *header)
    is_general = "temporal_coordinates" in table.columns
    attributes = _listed_attributes(table) if is_general else None
    bounds = [] if is_general else [table.seconds(name) for name in _SEGMENT_TIMES]
    entries = []
    for index, row in enumerate(table.rows):
        cells = {name: column[index] for name, column in table.columns.items()}
        try:
            video = str(json.loads(cells["file_list"])[0])
            times = [each[index] for each in bounds] or json.loads(cells["temporal_coordinates"])
            is_region = bool(json.loads(cells.get("spatial_coordinates") or "[]"))
            values = _cells(json.loads(cells["metadata"]), attributes)
            entries.append(_Entry(f"row {row}", video, [*map(float, times)], is_region, values))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            problem = f"it is not as VIA writes it ({str(error)[:100]}). Export it again."
            raise row_error(path, row, problem) from error
    return _segments(path, entries, layout, warn)


def _listed_attributes(table: Table) -> dict[str, Any]:
    """The attributes in the comments above a general export. Early versions give only names."""
    line = re.search(r'(?m)^("?)# *ATTRIBUTES? *= *(.*)', table.title)
    text = line[2].rstrip(f"\r {SEPARATORS}") if line else ""
    if line and line[1]:  # a spreadsheet has quoted the line
        text = text.removesuffix('"').replace('""', '"')
    try:
        listed = json.loads(text)
        return {key: {"aname": a} if isinstance(a, str) else a for key, a in listed.items()}
    except (ValueError, AttributeError, RecursionError) as error:
        raise UserError(
            f"{table.path} has no whole line '# ATTRIBUTE =', which names its labels. Export it "
            "again from VIA, or give the project's JSON."
        ) from error


def _cells(values: dict[str, Any], attributes: dict[str, Any] | None) -> dict[str, str]:
    """An entry's values by name. With `attributes`, their keys and options are looked up."""
    cells = {}
    for key, value in values.items():
        attribute: Any = {"aname": key} if attributes is None else attributes.get(key)
        text = "" if value in (None, _NO_VALUE) else str(value)
        if not (attribute and text):  # deleting an attribute may leave its values behind
            continue
        options = {} if attribute.get("type") == _TEXT else attribute.get("options") or {}
        ticked = [text] if text in options else text.split(",")  # check boxes list their keys
        if all(each in options for each in ticked):
            text = CLASS_SEPARATOR.join(str(options[each]) for each in ticked)
        cells[str(attribute["aname"])] = text
    return cells


def _segments(
    path: Path, entries: Iterable[_Entry], layout: Layout, warn: Warn
) -> Iterator[Annotation]:
    """The entries that are segments, each with its video's patient and surgeon."""
    segments = []
    facts: dict[str, dict[str, str]] = {}
    unread = []
    for entry in entries:
        if len(entry.times) == 2 and not entry.is_region:
            segments.append(entry)
        elif entry.times or entry.is_region:
            unread.append(entry.place)
        else:
            facts.setdefault(entry.video, {}).update(
                (name, text) for name, text in entry.cells.items() if _is_fact(column_name(name))
            )
    if unread:
        warn(
            f"Left out {len(unread)} region(s) or single frame(s) of {path}, such as {unread[0]}. "
            "Only temporal segments are read."
        )
    steps = _step_attribute({name for each in segments for name in each.cells}, layout)
    for place, video, (start, end), _, cells in segments:
        cells = {"step" if name == steps else name: text for name, text in cells.items()}
        yield Annotation(place, unquote(video), start, end, facts.get(video, {}) | cells)


def _is_fact(name: str) -> bool:
    return name == "surgeon" or bool(heading_kind(name))


def _step_attribute(attributes: set[str], layout: Layout) -> str | None:
    """The one attribute whose name says nothing, such as TEMPORAL-SEGMENTS, if steps need one."""
    names = {column_name(each): each for each in attributes}
    if "step" in layout.columns or label_headings(list(names), "step"):
        return None
    unknown = [
        spelled
        for name, spelled in names.items()
        if not (is_own(name) or is_label_heading(name) or _is_fact(name))
        and not (METADATA.fullmatch(name) and len(names) > 1)
        and name not in layout.asked_names()
    ]
    return unknown[0] if len(unknown) == 1 else None
