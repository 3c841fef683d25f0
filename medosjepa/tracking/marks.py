"""Marked points: the CSV files that say where points start, and where they truly are."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.keys import class_key
from medosjepa.core.storage.files import require_file
from medosjepa.datasets.episode import read_label_text, row_error
from medosjepa.datasets.tables.csv_table import read_csv
from medosjepa.datasets.tables.table import Table
from medosjepa.tracking.deeplabcut import deeplabcut_table
from medosjepa.video.frames import Size

MAX_POINTS = 10_000
_GRID_POINTS = 150  # roughly, when no file gives any
# Each column's headings, of which the first is ours.
_HEADINGS = {
    "frame": "frame frames frame_id frame_index frame_idx frame_number frame_no frame_nr",
    "point": "point point_id point_name track track_id id name label keypoint landmark",
    "x": "x x_px x_pixels pos_x position_x",
    "y": "y y_px y_pixels pos_y position_y",
    "visible": "visible visibility is_visible",
    "hidden": "hidden occluded is_occluded",
}
# Without a frame column, all points start in the first frame. But a file is refused if it has a
# heading with one of these words, or any other numeric column, since that may hold the frames.
_OTHER_CLOCKS = ("time", "second", "sec", "frame", "slice", "image", "picture")
_PIXEL_UNITS = ("", "px", "pixel", "pixels")


@dataclass(frozen=True)
class Marks:
    """M sightings of N points. A point is hidden in a marked frame that has no sighting of it."""

    names: list[str]  # (N,)
    frames: np.ndarray  # (M,), frame numbers
    points: np.ndarray  # (M,), indices into `names`
    places: np.ndarray  # (M, 2), x and y in pixels
    marked_frames: np.ndarray  # the numbers of all frames that the file names, in order

    def first(self) -> "Marks":
        """Each point's earliest sighting, in the order of `names`."""
        order = np.lexsort((self.frames, self.points))
        rows = order[np.unique(self.points[order], return_index=True)[1]]
        frames = self.frames[rows]
        return Marks(self.names, frames, self.points[rows], self.places[rows], np.unique(frames))

    def in_frame(self, number: int) -> np.ndarray:
        """(N, 2), every point's place in one frame, and NaN where it has no sighting."""
        places = np.full((len(self.names), 2), np.nan)
        rows = self.frames == number
        places[self.points[rows]] = self.places[rows]
        return places


def grid_marks(frame: int, size: Size) -> Marks:
    """Evenly spaced points in one frame, named by their row and column."""
    width, height = size
    spacing = math.sqrt(width * height / _GRID_POINTS)
    rows, columns = (min(max(round(side / spacing), 1), _GRID_POINTS) for side in (height, width))
    cells = [(row, column) for row in range(rows) for column in range(columns)]
    places = (np.array(cells)[:, ::-1] + 0.5) / (columns, rows) * size - 0.5
    names = [f"r{row}c{column}" for row, column in cells]
    frames = np.full(len(cells), frame)
    return Marks(names, frames, np.arange(len(cells)), places, np.array([frame]))


def array_marks(points: object, frames: int, size: Size) -> Marks:
    """Points from rows of x, y, which start in the first of these `frames`, or of frame, x, y."""
    try:
        rows = np.array(points, float)
    except (TypeError, ValueError):
        rows = np.empty(0)
    if rows.ndim != 2 or rows.shape[1] not in (2, 3) or not 0 < len(rows) <= MAX_POINTS:
        raise UserError(f"points must be 1 to {MAX_POINTS:,} rows of x, y or of frame, x, y.")
    numbers = rows[:, 0] if rows.shape[1] == 3 else np.zeros(len(rows))
    places = rows[:, -2:]
    is_inside = np.isin(numbers, range(frames)) & ((places >= -0.5) & (places <= size)).all(1)
    if not is_inside.all():
        raise UserError(
            f"Point {is_inside.argmin()} lies outside the {frames} frames of {size[0]}x{size[1]}. "
            "Give its frame, counted from 0, and then x and y in pixels."
        )
    numbers, indices = numbers.astype(int), np.arange(len(rows))
    return Marks(list(map(str, indices)), numbers, indices, places, np.unique(numbers))


def read_marks(path: Path, size: Size, first_frame: int, video: str = "") -> Marks:
    """Read `frame,point,x,y` or DeepLabCut's CSV, for a video of this size, first frame and name.

    A row whose x and y are empty, or whose `visible` is 0, says that its point is hidden.
    """
    require_file(path, "a CSV file of points")
    table = deeplabcut_table(path, read_label_text(path), video)
    table = table or read_csv(path, _is_header, "the columns frame, point, x and y")
    columns = _columns(table)
    places = np.stack([table.numbers(columns[axis]) for axis in "xy"], 1)
    frames = np.full(len(places), float(first_frame))
    if "frame" in columns:
        frames = table.whole_numbers(columns["frame"])
    names = [f"p{number}" for number in range(len(places))]
    if "point" in columns:
        names = table.columns[columns["point"]]
    else:
        _refuse_other_names(table, columns, frames)
    is_seen = ~np.isnan(places).all(1)
    for role, hidden_value in (("visible", 0), ("hidden", 1)):
        if role in columns:
            is_seen &= table.numbers(columns[role]) != hidden_value

    # Names that differ only in letter case or spacing are one point, under its first spelling.
    spellings: dict[str, str] = {}
    names = [spellings.setdefault(class_key(name), name) for name in names]
    rows_by_mark: dict[tuple[float, str], int | str] = {}
    for row, frame, name, place, seen in zip(
        table.rows, frames, names, places, is_seen, strict=True
    ):
        is_empty = [math.isnan(frame), not name, *(seen & np.isnan(place))]
        if any(is_empty):
            role = ("frame", "point", "x", "y")[is_empty.index(True)]
            raise row_error(path, row, f"its {role} is empty. Fill that in, or remove the row.")
        if (earlier := rows_by_mark.setdefault((frame, name), row)) != row:
            problem = f"row {earlier} marks {name} in frame {frame:.0f} too. Keep one of them."
            raise row_error(path, row, problem)
        if seen and not ((place >= -0.5) & (place <= size)).all():
            problem = (
                f"{name} at x {place[0]:g}, y {place[1]:g} lies outside the {size[0]}x{size[1]} "
                "picture. Give pixels of this video, from its top left corner."
            )
            raise row_error(path, row, problem)
    _check_places(path, places[is_seen])
    seen_names = [name for name, seen in zip(names, is_seen, strict=True) if seen]
    index_of = {name: index for index, name in enumerate(dict.fromkeys(seen_names))}
    if len(index_of) > MAX_POINTS:
        raise UserError(f"{path} has over {MAX_POINTS:,} points. Track them in several files.")
    points = np.array([index_of[name] for name in seen_names])
    numbers = frames.astype(int)
    return Marks(list(index_of), numbers[is_seen], points, places[is_seen], np.unique(numbers))


def _is_header(names: list[str]) -> bool:
    return all(set(names) & set(_HEADINGS[axis].split()) for axis in "xy")


def _columns(table: Table) -> dict[str, str]:
    """The table's name for each column that it has."""
    columns = {}
    for role, headings in _HEADINGS.items():
        found = [name for name in headings.split() if name in table.columns]
        if len(found) > 1 and found[0] != role:
            raise UserError(
                f"{table.path} has both {found[0]} and {found[1]}. Call the right one {role}."
            )
        if found:
            columns[role] = found[0]
    clocks = [
        name
        for name in table.columns
        if any(clock in name for clock in _OTHER_CLOCKS)
        or (name not in columns.values() and table.values(name) and table.is_numeric(name))
    ]
    if clocks and "frame" not in columns:
        raise UserError(
            f"{table.path} has the column {clocks[0]}, but none called frame. Give each row's "
            "frame in one: counted from 0 in a video, or else the number in its picture's name."
        )
    for axis in "xy":
        if (unit := table.units[columns[axis]]) not in _PIXEL_UNITS:
            raise UserError(f"{table.path} gives {axis} in {unit}. Give pixels.")
    return columns


def _refuse_other_names(table: Table, columns: dict[str, str], frames: np.ndarray) -> None:
    """Refuse a column that behaves like the points' names, under a heading that is not known.

    Each row would become a point of its own, and one point's marks would be followed as several.
    """
    for name in table.columns:
        cells = table.columns[name]
        recurs = len(set(cells)) < len(cells) == len(set(zip(frames, cells, strict=True)))
        if name not in columns.values() and all(cells) and recurs:
            raise UserError(
                f"{table.path} has no column called point. If {table.headings[name]} names the "
                "points, call it point. If not, remove it."
            )


def _check_places(path: Path, places: np.ndarray) -> None:
    if not len(places):
        raise UserError(f"{path} marks no visible point. Add rows of frame, point, x and y.")
    if places.max() <= 1 and (places % 1).any():
        raise UserError(
            f"Every x and y of {path} lies between 0 and 1, like shares of the picture. "
            "Multiply them by its width and height, to give pixels."
        )
