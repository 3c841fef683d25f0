"""What AutoLaparo, Cataract-101 and PitVis-2023 keep beside their tables: names and surgeons."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.keys import class_key, column_name
from medosjepa.datasets.episode import (
    CLASS_SEPARATOR,
    NO_CLASS,
    Episode,
    read_label_text,
    row_error,
)
from medosjepa.datasets.tables.csv_table import lookup, read_columns
from medosjepa.datasets.tables.table import Table

# The file that names each kind's numbers, its column of numbers, and its column of names.
_PITVIS_MAPS = {
    "step": ("map_step", "int_step", "str_step"),
    "instrument": ("map_instrument", "int_instrument", "str_instrument"),
}


def _name_steps(episodes: list[Episode], names: dict[str, str]) -> None:
    """Replaces the steps' numbers by their names."""
    names = {class_key(number): name for number, name in names.items() if name}
    for episode in episodes:
        if episode.step:
            named = [names.get(class_key(number), number) for number in episode.step.values]
            episode.step = replace(episode.step, values=np.array(named, object))


def complete_autolaparo(folder: Path, episodes: list[Episode]) -> None:
    """The README lists the phases, each as its number and its name on a line."""
    for path in filter(Path.is_file, [folder.parent / "README.txt", folder / "README.txt"]):
        names = dict(re.findall(r"(?m)^([1-7])[ \t]+(\w[\w ]*\w)[ \t]*$", read_label_text(path)))
        if len(names) == 7:
            _name_steps(episodes, names)


def complete_cataract101(folder: Path, episodes: list[Episode]) -> None:
    """phases.csv names the phases, and videos.csv gives each video's surgeon."""
    _name_steps(episodes, lookup(folder / "phases.csv", "phase", "meaning"))
    surgeons = lookup(folder / "videos.csv", "videoid", "surgeon")
    for episode in episodes:
        episode.surgeon = surgeons.get(episode.name.rpartition("_")[2]) or None


def prepare_pitvis(table: Table) -> None:
    """Names the steps and instruments by the maps, and joins the two columns of instruments.

    -1 is outside the patient, and has no label. Instrument 0 is none in view, and -2 no second one.
    """

    def named(column: str, kind: str) -> list[str]:
        numbers = list(table.numbers(column)) if column in table.columns else [-1] * len(table.rows)
        names = _pitvis_names(table.path.parent, kind, {number for number in numbers if number > 0})
        names[0] = NO_CLASS if kind == "instrument" else "0"
        return [names.get(number, "") for number in numbers]

    first, second = (named(name, "instrument") for name in ("int_instrument1", "int_instrument2"))
    pairs = zip(first, second, strict=True)
    table.columns["int_instrument1"] = [CLASS_SEPARATOR.join(filter(None, pair)) for pair in pairs]
    table.columns["int_step"] = named("int_step", "step")
    for name in ("int_instrument2", "int_video"):  # the file's name gives the video
        table.columns.pop(name, None)


def _pitvis_names(folder: Path, kind: str, numbers: set[float]) -> dict[float, str]:
    """The names of some numbers of a "step" or an "instrument". Without a map, they are numbers."""
    file, key, value = _PITVIS_MAPS[kind]
    maps = [path for path in folder.iterdir() if column_name(path.stem).rstrip("s") == file]
    if not maps:
        return {number: f"{number:g}" for number in numbers}
    path = min(maps, key=lambda path: (path.suffix.lower() != ".csv", path))
    try:
        table = read_columns(path, key, value)
    except UserError as error:  # as NotLabels, it would silently skip the annotations
        raise UserError(str(error)) from error
    names: dict[float, str] = {}
    for row, number, name in zip(table.rows, table.numbers(key), table.columns[value], strict=True):
        if name and number in numbers and names.setdefault(number, name) != name:
            raise row_error(path, row, f"{kind} {number:g} has a second name. Keep one.")
    if unnamed := numbers - names.keys():
        raise UserError(f"{path} has no name for {kind} {min(unnamed):g}. Add a row for it.")
    return names
