"""What BORIS' tables need before they are read like any other."""

import re

from medosjepa.core.keys import column_name
from medosjepa.datasets.episode import Warn, row_error
from medosjepa.datasets.tables.headings import is_label_heading
from medosjepa.datasets.tables.layout import Layout
from medosjepa.datasets.tables.table import Table

_OFFSET = re.compile(r"(?i)time offset \(s\)[\s,;\"]+(-?[0-9]+(?:[.][0-9]+|,[0-9]+)?)")


def is_boris(table: Table) -> bool:
    names = table.columns
    return "behavior" in names and ("observation_id" in names or bool(_media_columns(table)))


def prepare_boris(table: Table, layout: Layout, warn: Warn) -> None:
    """Rewrites an export's time offset, videos and modifiers as plain columns."""
    if offset := _OFFSET.search(table.title):  # older exports have it above the header
        table.columns["time_offset"] = [offset[1].replace(",", ".")] * len(table.rows)
    if media := _media_columns(table):
        _name_videos(table, media[0])
    _read_modifiers(table, layout, warn)


def _media_columns(table: Table) -> list[str]:
    return [name for name in table.columns if name.startswith("media_file")]


def _name_videos(table: Table, media: str) -> None:
    """Gives each row of the column `media` its observation's video, of which there must be one."""
    observations = table.columns.get("observation_id", [""] * len(table.rows))
    # BORIS writes this where it finds no video for an event's time, which may be 0.
    cells = ["" if cell.casefold() == "not found" else cell for cell in table.columns[media]]
    sources = table.columns.get("source", [""] * len(cells))
    videos: dict[str, str] = {}
    for row, observation, video, source in zip(
        table.rows, observations, cells, sources, strict=True
    ):
        is_later = video in _played(source)[1:]
        if video and (is_later or videos.setdefault(observation, video) != video):
            problem = (
                "BORIS counts this observation's time through several videos. Join them into "
                "one, or make an observation for each."
            )
            raise row_error(table.path, row, problem)
    table.columns[media] = [
        videos.get(observation) or _played(source)[0]
        for observation, source in zip(observations, sources, strict=True)
    ]


def _played(source: str) -> list[str]:
    """The first player's videos in a cell such as "player #1:a.mp4;b.mp4|player #2:c.mp4"."""
    first = re.sub(r"(?i)^player #[0-9]+:", "", source).partition("|")[0]
    return [video.strip() for video in first.split(";")]


def _read_modifiers(table: Table, layout: Layout, warn: Warn) -> None:
    """Makes a behaviour such as "Phase" the category of its modifier, and warns of the others."""
    asked = {table.find(part) for each in layout.columns.values() for part in each.split("+")}
    names = [name for name in table.columns if name.startswith("modifier")]
    for name in names:
        table.columns[name] = ["" if cell == "None" else cell for cell in table.columns[name]]
    unread = [name for name in names if name not in asked]
    if names and asked.isdisjoint([*names, "behavior"]):
        behaviors = table.columns["behavior"]
        kinds = {cell for cell in set(behaviors) if is_label_heading(column_name(cell))}
        categories = table.columns.get("behavioral_category", [""] * len(behaviors))
        for index, behavior in enumerate(behaviors):
            name = next((each for each in names if table.columns[each][index]), "")
            if name and behavior in kinds:
                categories[index] = behavior
                behaviors[index] = table.columns[name][index]
                table.columns[name][index] = ""
                table.columns["behavioral_category"] = categories
    for name in unread:
        if any(table.columns[name]):
            heading = table.headings[name]
            warn(
                f"The column {heading} of {table.path} is not read. For labels, give --columns "
                f"'action={heading}' or 'step={heading}'."
            )
