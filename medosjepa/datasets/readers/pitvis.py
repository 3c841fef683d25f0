"""What the tables of PitVis-2023 need before they are read like any other."""

from pathlib import Path

from medosjepa.core.errors import UserError
from medosjepa.datasets.episode import CLASS_SEPARATOR, NO_CLASS, row_error
from medosjepa.datasets.tables.csv_table import read_columns
from medosjepa.datasets.tables.table import Table, column_name

# The file that names each kind's numbers, its column of numbers, and its column of names.
_MAPS = {
    "step": ("map_step", "int_step", "str_step"),
    "instrument": ("map_instrument", "int_instrument", "str_instrument"),
}


def prepare_pitvis(table: Table) -> None:
    """Names the steps and instruments by the maps, and joins the two columns of instruments.

    -1 is outside the patient, and has no label. Instrument 0 is none in view, and -2 no second one.
    """

    def named(column: str, kind: str) -> list[str]:
        numbers = list(table.numbers(column)) if column in table.columns else [-1] * len(table.rows)
        names = _names(table.path.parent, kind, {number for number in numbers if number > 0})
        names[0] = NO_CLASS if kind == "instrument" else "0"
        return [names.get(number, "") for number in numbers]

    first, second = (named(name, "instrument") for name in ("int_instrument1", "int_instrument2"))
    pairs = zip(first, second, strict=True)
    table.columns["int_instrument1"] = [CLASS_SEPARATOR.join(filter(None, pair)) for pair in pairs]
    table.columns["int_step"] = named("int_step", "step")
    for name in ("int_instrument2", "int_video"):  # the file's name gives the video
        table.columns.pop(name, None)


def _names(folder: Path, kind: str, numbers: set[float]) -> dict[float, str]:
    """The names of some numbers of a "step" or an "instrument". Without a map, they are numbers."""
    file, key, value = _MAPS[kind]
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
