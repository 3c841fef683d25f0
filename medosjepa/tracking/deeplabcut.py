"""DeepLabCut's CSV files, which have a row for each picture and two columns for each point.

Their header rows are `scorer`, `individuals` if there are several animals, `bodyparts` and
`coords`. A row starts with its picture's path, in one cell or three, or with its frame's number.
"""

import itertools
import re
from pathlib import Path, PurePosixPath

from medosjepa.core.errors import UserError
from medosjepa.core.keys import column_name
from medosjepa.core.text import first_few
from medosjepa.datasets.episode import row_error
from medosjepa.datasets.tables.csv_table import find_header, first_lines, parse_csv, split_line
from medosjepa.datasets.tables.table import Table

_MIN_LIKELIHOOD = 0.6  # DeepLabCut's own `pcutoff`, below which it shows no point
_NO_ANIMAL = "single"  # the individual of the points that belong to none


def deeplabcut_table(path: Path, text: str, video: str) -> Table | None:
    """The file's marks as `frame,point,x,y`, or None if it is not DeepLabCut's.

    Args:
        video: its name without a suffix. It picks the rows of a file that joins several videos.
    """
    header = find_header(text, {"coords", "x", "y"}.issubset)
    if header is None:
        return None
    separator, above = header
    lines = itertools.islice(first_lines(text), above + 1)
    *titles, coords = (split_line(line, separator) for line in lines)
    coords = list(map(column_name, coords))
    levels = {column_name(next(filter(None, cells), "")): cells for cells in titles}
    if "bodyparts" not in levels:
        raise UserError(f"{path} has DeepLabCut's row coords, but no row bodyparts. Restore it.")
    wide = parse_csv(path, text, separator, above + 1, [f"c{i}" for i in range(len(coords))])
    names = list(wide.columns)
    columns = list(wide.columns.values())
    first = min(map(coords.index, "xy"))
    paths = zip(*columns[:first], strict=True)
    pictures = [PurePosixPath("/".join(filter(None, cells)).replace("\\", "/")) for cells in paths]
    frames = {i: _frame(wide, i, pictures[i]) for i in _rows_of_video(path, pictures, video)}

    points: dict[str, dict[str, int]] = {}  # each point's columns, by their coordinates
    for index in range(first, len(coords)):
        if coords[index] in ("x", "y", "likelihood"):
            point = _point_name(levels, index)
            if points.setdefault(point, {}).setdefault(coords[index], index) != index:
                raise UserError(f"{path} has {coords[index]} of '{point}' twice. Keep one column.")
    rows = []
    records = []
    for point, own in points.items():
        if not (point and {"x", "y"} <= own.keys()):
            raise UserError(
                f"Each body part of {path} needs a name, an x and a y. Check '{point}'."
            )
        likelihoods = wide.numbers(names[own["likelihood"]]) if "likelihood" in own else None
        for index, frame in frames.items():
            is_doubtful = likelihoods is not None and likelihoods[index] < _MIN_LIKELIHOOD
            place = ["" if is_doubtful else columns[own[axis]][index] for axis in "xy"]
            rows.append(wide.rows[index])
            records.append([frame, point, *place])
    return Table(
        path, ["frame", "point", "x", "y"], rows, records, "," if separator == ";" else "."
    )


def _point_name(levels: dict[str, list[str]], column: int) -> str:
    """The body part in this column, after its animal if there are several, as in `mouse1/nose`."""
    animal, part = (
        "".join(levels.get(level, [])[column : column + 1])
        for level in ("individuals", "bodyparts")
    )
    return part if not part or animal in ("", _NO_ANIMAL) else f"{animal}/{part}"


def _rows_of_video(path: Path, pictures: list[PurePosixPath], video: str) -> list[int]:
    """The indices of this video's rows. A picture's folder is named after its video."""
    folders = [picture.parent.name.casefold() for picture in pictures]
    if len(set(folders) - {""}) < 2:
        return list(range(len(pictures)))
    if video.casefold() not in folders:
        raise UserError(
            f"{path} has the marks of several videos ({first_few(sorted(set(folders)))}), and none "
            f"is called {video}. Give the file in that video's own folder."
        )
    return [index for index, folder in enumerate(folders) if folder == video.casefold()]


def _frame(table: Table, index: int, picture: PurePosixPath) -> str:
    if numbers := re.findall(r"[0-9]{1,15}", picture.stem):
        return str(int(numbers[-1]))
    problem = f"'{picture.name}' has no frame number. Name it as DeepLabCut does, like img020.png."
    raise row_error(table.path, table.rows[index], problem)
