"""Readers for CholecT50 (Nwoye et al., Medical Image Analysis 2022) and its subset CholecT45.

Both have frames at 1 fps, labelled with (instrument, verb, target) triplets.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.settings.reading import ReadingConfig
from medosjepa.datasets.episode import (
    Dataset,
    Episode,
    OfficialSplit,
    Signals,
    Warn,
    is_count,
    per_frame,
    read_label_cells,
    read_label_text,
    row_error,
)
from medosjepa.video.discovery import discover, natural_order
from medosjepa.video.images import ImageSequence

_TRIPLETS = 100  # classes in CholecT45; CholecT50's files list their own
_MAX_LABELS_PER_FRAME = 100
# The mapping file's columns, each named for the AP score that groups the triplets by it.
_GROUP_COLUMNS = ("ap_ivt", "ap_i", "ap_v", "ap_t", "ap_iv", "ap_it")
# A CholecT50 label is a vector of numbers, of which we read three parts.
_LABEL_LENGTH = 15
_TRIPLET = 0
_BOX = slice(3, 7)  # left, top, width and height
_PHASE = 14

# CholecT50's official cross-validation folds. Their order picks the validation videos, and
# CholecT45 lacks the last video of each.
_FOLDS = [
    [79, 2, 51, 6, 25, 14, 66, 23, 50, 111],
    [80, 32, 5, 15, 40, 47, 26, 48, 70, 96],
    [31, 57, 36, 18, 52, 68, 10, 8, 73, 103],
    [42, 29, 60, 27, 65, 75, 22, 49, 12, 110],
    [78, 43, 62, 35, 74, 1, 56, 4, 13, 92],
]


def _held_out(name: str, val: list[int], test: list[int]) -> OfficialSplit:
    """A split of CholecT50 that trains on every video not listed."""
    train = [video for fold in _FOLDS for video in fold if video not in val + test]
    return OfficialSplit(name, train, val, test, ignore_null=name == "challenge")


def _cross_validation(videos_in_fold: int) -> Iterator[OfficialSplit]:
    """Five splits. Each tests on one fold, and validates on the last five of the other videos."""
    folds = [fold[:videos_in_fold] for fold in _FOLDS]
    for number, test in enumerate(folds, 1):
        others = [video for fold in folds if fold is not test for video in fold]
        yield OfficialSplit(f"fold{number}", others[:-5], others[-5:], test)


CHOLECT50_SPLITS = [
    _held_out("rdv", [8, 12, 29, 50, 78], [6, 10, 14, 32, 42, 51, 73, 74, 80, 111]),
    _held_out("challenge", [5, 18, 36, 65, 74], [92, 96, 103, 110, 111]),
    *_cross_validation(videos_in_fold=10),
]
CHOLECT45_SPLITS = list(_cross_validation(videos_in_fold=9))


def read_cholect50(root: Path, top: Path, reading: ReadingConfig, warn: Warn) -> Dataset:
    """Reads phases, triplets and boxes from the JSON file of each video, in `top`/labels."""
    episodes = []
    categories = None
    for name, source in _frame_folders(root / "videos", top / "labels"):
        path = top / "labels" / f"{name}.json"
        try:
            labels = json.loads(read_label_text(path))
            phases = _class_names(labels["categories"]["phase"])
            triplets = _class_names(labels["categories"]["triplet"])
            if categories not in (None, (phases, triplets)):
                raise UserError(
                    f"{path} names its classes unlike the files before it. Use one release."
                )
            categories = phases, triplets
            episodes.append(_episode(name, source, path, labels["annotations"], phases, triplets))
        except json.JSONDecodeError as error:
            raise row_error(path, error.lineno, f"{error.msg}. Download the file again.") from error
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise UserError(
                f"{path} is not in CholecT50's layout ({error!r}). Download it again."
            ) from error
    assert categories is not None
    phases, triplets = categories
    return Dataset(
        episodes,
        sample_rate=1,
        step_classes=phases,
        action_classes=triplets,
        action_groups=_triplet_groups(top / "label_mapping.txt", len(triplets)),
    )


def read_cholect45(root: Path, top: Path, reading: ReadingConfig, warn: Warn) -> Dataset:
    """Reads each video's table in `top`/triplet: a frame number, then 0 or 1 for each triplet."""
    episodes = []
    for name, source in _frame_folders(root / "data", top / "triplet"):
        path = top / "triplet" / f"{name}.txt"
        rows, table = _integer_table(path, 1 + _TRIPLETS)
        frames = table[:, 0].tolist()
        present = table[:, 1:]
        invalid = np.flatnonzero(~np.isin(present, (0, 1)).all(1))
        if invalid.size:
            raise row_error(path, rows[invalid[0]], "a triplet's label must be 0 or 1.")
        _require_images(source, path, rows, frames)
        action = per_frame(path, rows, frames, 1, present.astype(np.float32))
        episodes.append(Episode(name, source, Signals(frame_rate=1), action=action))
    dictionary = read_label_text(top / "dict/triplet.txt")
    listed = re.findall(r"(?m)^[ \t]*([0-9]{1,9})[ \t]*:(.+)$", dictionary)
    names = {int(number): name.strip() for number, name in listed}
    triplets = [names.get(number, f"triplet {number}") for number in range(_TRIPLETS)]
    groups = _triplet_groups(top / "dict/maps.txt", _TRIPLETS)
    return Dataset(episodes, sample_rate=1, action_classes=triplets, action_groups=groups)


def _frame_folders(folder: Path, labels: Path) -> Iterator[tuple[str, ImageSequence]]:
    """The name and frames of each video that has either frames or labels."""
    names = {path.stem for parent in (folder, labels) for path in parent.glob("VID*")}
    for name in sorted(names, key=natural_order):
        sources = discover([folder / name]).footage
        if len(sources) != 1 or not isinstance(sources[0], ImageSequence):
            raise UserError(
                f"{folder / name} must hold one video's numbered frames, such as 000000.png."
            )
        yield name, sources[0]


def _class_names(categories: dict[str, str]) -> list[str]:
    """Class names in the order of their ids. The real files' negative ids stand for "none"."""
    named = {int(number): name for number, name in categories.items() if int(number) >= 0}
    return [named[number] for number in range(len(named))]


def _episode(
    name: str,
    source: ImageSequence,
    path: Path,
    annotations: dict[str, Any],
    phases: list[str],
    triplets: list[str],
) -> Episode:
    """A CholecT50 episode from `annotations`, which lists the label vectors of each frame."""
    frames = [int(key) for key in annotations]
    rows: list[int | str] = [f"frame {frame}" for frame in frames]
    _require_images(source, path, rows, frames)
    # This check comes first, because the fullest frame sets the size of `boxes`.
    for row, vectors in zip(rows, annotations.values(), strict=True):
        if len(vectors) > _MAX_LABELS_PER_FRAME:
            problem = f"it has over {_MAX_LABELS_PER_FRAME} labels. Download it again."
            raise row_error(path, row, problem)
    max_boxes = max([1, *map(len, annotations.values())])
    steps = np.full(len(frames), None, object)
    actions = np.zeros((len(frames), len(triplets)), np.float32)
    boxes = np.full((len(frames), max_boxes, 4), np.nan, np.float32)
    for index, vectors in enumerate(annotations.values()):
        for slot, vector in enumerate(vectors):
            _check_label(vector, path, rows[index], phases, triplets)
            triplet = int(vector[_TRIPLET])
            phase = int(vector[_PHASE])
            _, _, width, height = vector[_BOX]
            if triplet >= 0:
                actions[index, triplet] = 1
            if phase >= 0:
                steps[index] = phases[phase]
            if width > 0 and height > 0:
                boxes[index, slot] = vector[_BOX]
    return Episode(
        name,
        source,
        Signals(frame_rate=1),
        step=per_frame(path, rows, frames, 1, steps),
        action=per_frame(path, rows, frames, 1, actions),
        boxes=per_frame(path, rows, frames, 1, boxes),
    )


def _check_label(
    vector: list[Any], path: Path, row: int | str, phases: list[str], triplets: list[str]
) -> None:
    if len(vector) != _LABEL_LENGTH:
        raise row_error(path, row, f"a label has {len(vector)} numbers, not {_LABEL_LENGTH}.")
    if not all(isinstance(value, int | float) and abs(value) < 1e15 for value in vector):
        raise row_error(path, row, "a label must hold only finite numbers.")
    for kind, index, classes in (("triplet", _TRIPLET, triplets), ("phase", _PHASE, phases)):
        number = int(vector[index])
        if not -1 <= number < len(classes):
            problem = f"unknown {kind} {number}. Use 0 to {len(classes) - 1}, or -1 for none."
            raise row_error(path, row, problem)


def _require_images(
    source: ImageSequence, path: Path, rows: list[int | str], frames: list[int]
) -> None:
    present = set(source.numbers)
    for row, frame in zip(rows, frames, strict=True):
        if frame not in present:
            where = "beyond the end of" if frame > source.numbers[-1] else "missing from"
            problem = (
                f"frame {frame} is labelled, but is {where} {source.name}. Restore its picture."
            )
            raise row_error(path, row, problem)


def _integer_table(path: Path, columns: int) -> tuple[list[int | str], np.ndarray]:
    """The row numbers and the (rows, columns) values of a table of whole numbers."""
    rows: list[int | str] = []
    table: list[list[int]] = []
    for row, cells in read_label_cells(path, skip_comments=True):
        if not table and not cells[0].isdecimal():
            continue  # a header
        if len(cells) != columns or not all(map(is_count, cells)):
            raise row_error(path, row, f"expected {columns} whole numbers, separated by commas.")
        rows.append(row)
        table.append(list(map(int, cells)))
    return rows, np.array(table, int).reshape(-1, columns)


def _triplet_groups(path: Path, triplets: int) -> dict[str, list[int]]:
    """For each AP score, the group of each triplet, such as its instrument for "ap_i"."""
    _, table = _integer_table(path, len(_GROUP_COLUMNS))
    table = table[table[:, 0].argsort()]
    if table[:, 0].tolist() != list(range(triplets)):
        raise UserError(
            f"{path} must have one row for each of the {triplets} triplets. Restore it."
        )
    return dict(zip(_GROUP_COLUMNS, table.T.tolist(), strict=True))
