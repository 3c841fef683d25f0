"""YOLO's polygons: a text file under labels/ for each picture under images/."""

import re
from pathlib import Path

import cv2
import numpy as np
import yaml

from medosjepa.core.errors import UserError
from medosjepa.datasets.episode import (
    Warn,
    check_label_file,
    is_count,
    read_label_cells,
    read_label_text,
    row_error,
)
from medosjepa.datasets.masks.classes import IGNORE
from medosjepa.datasets.masks.listing import Listing
from medosjepa.datasets.masks.shapes import (
    Drawing,
    Shape,
    malformed,
    shape_listing,
    warn_of_bare_boxes,
)
from medosjepa.datasets.masks.tree import Tree, contains, warn_left_out
from medosjepa.video.frames import Size

_MAX_YAML_BYTES = 1_000_000
_MAX_OVERHANG = 0.5  # a corner may lie this share of the picture outside it
_BOX_CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]], np.float32) / 2  # from its centre
_TRAINED_SPLIT = re.compile("train|val", re.IGNORECASE)


def find_yolo(tree: Tree) -> list[Path]:
    """The label files, if one belongs to a picture or a YAML file names their classes."""
    files = tree.find(r"(.*/)?labels/(?!(.*/)?classes\.txt).*\.txt")
    if not files or _yaml_files(tree):
        return files
    labelled = {_place(tree, path, "labels") for path in files}
    return files if any(_place(tree, path, "images") in labelled for path in tree.pictures) else []


def read_yolo(tree: Tree, files: list[Path], warn: Warn) -> Listing:
    """As in Ultralytics, the smaller object lies on top, and a picture without a file is empty."""
    source, names = _class_names(tree)
    by_place = {_place(tree, path, "labels"): path for path in files}
    labelled_folders = {place[:-1] for place in by_place}
    drawings = []
    empty = []
    unlabelled = []
    for image in tree.pictures:
        place = _place(tree, image, "images")
        if path := by_place.get(place):
            drawings.append(Drawing(path, image.name, image, None, _shapes(path, names), True))
        # A folder without any labels, such as images/test, is not known to be empty.
        elif place and (
            place[:-1] in labelled_folders or any(map(_TRAINED_SPLIT.match, place[:-1]))
        ):
            empty.append(Drawing(image, image.name, image, None, []))
        elif place:
            unlabelled.append(image)
    warn_left_out(unlabelled, "in a folder without labels", warn)
    paired = {each.file for each in drawings}
    missing = [Drawing(path, path.stem, None, None, []) for path in files if path not in paired]
    if drawings and empty:
        warn(
            f"{len(empty)} picture(s) without a label file, such as {empty[0].image}, are "
            "read as all background."
        )
        drawings += empty
    warn_of_bare_boxes(drawings, warn)
    return shape_listing(tree, names.values(), drawings + missing, source, warn)


def _place(tree: Tree, path: Path, kind: str) -> tuple[str, ...]:
    """What a picture's path shares with its label file's, or () if it has no folder `kind`."""
    folders = [name.casefold() for name in reversed(tree.folders(path))]
    if kind not in folders:
        return ()
    folders.remove(kind)
    return (*folders, path.stem.casefold())


def _yaml_files(tree: Tree) -> list[Path]:
    return [path for path in tree.find(r"[^/]+\.ya?ml") if contains(path, rb"\bnames\W*:")]


def _class_names(tree: Tree) -> tuple[Path, dict[int, str]]:
    """The file that names the classes, and the names by number. There may be none."""
    listed = {path: _yaml_names(path) for path in _yaml_files(tree)}
    for path in [] if listed else tree.find(r"(labels/)?classes\.txt")[:1]:
        listed[path] = dict(enumerate(read_label_text(path).rstrip().splitlines()))
    source, names = next(iter(listed.items()), (tree.root, {}))
    for path, others in listed.items():
        if others != names:
            raise UserError(f"{source} and {path.name} name different classes. Keep one.")
    return source, names


def _yaml_names(path: Path) -> dict[int, str]:
    check_label_file(path, _MAX_YAML_BYTES)
    with malformed(path, "YOLO"):
        try:
            content = yaml.load(path.read_bytes(), yaml.BaseLoader)  # which leaves "no" a name
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from error
        if "kpt_shape" in content:
            raise UserError(f"{path} is for keypoints. Export the labels for segmentation.")
        listed = content["names"]
        pairs = enumerate(listed) if isinstance(listed, list) else listed.items()
        names = {int(number): name.strip() for number, name in pairs}
    return dict(sorted(names.items()))


def _shapes(path: Path, names: dict[int, str]) -> list[Shape]:
    shapes = []
    for row, (number, *cells) in read_label_cells(path, r"\S+", skip_comments=True):
        number = re.sub(r"\.0*$", "", number)
        if not is_count(number) or (names and int(number) not in names):
            raise row_error(
                path,
                row,
                f"{number[:20]} is not the number of a class. Add it to the names, or "
                "correct the row.",
            )
        with malformed(f"{path}, row {row},", "YOLO"):
            if len(cells) < 4 or len(cells) % 2:
                raise ValueError("a class must be followed by pairs of x and y")
            points = np.array(cells, np.float32).reshape(-1, 2)
        if not np.abs(points - 0.5).max() <= 0.5 + _MAX_OVERHANG:
            raise row_error(
                path,
                row,
                "its corners are not fractions of the picture. Divide them by its width and "
                "height.",
            )
        label = names.get(int(number), number)
        if len(points) == 2:  # a box's centre and size
            label = IGNORE
            points = points[0] + points[1] * _BOX_CORNERS
        shapes.append(Shape(label, _fill, points.tobytes()))
    return shapes


def _fill(fractions: bytes, size: Size) -> np.ndarray:
    """Fills float32 pairs of x and y. Ultralytics rounds the corners down, and fills the edges."""
    points = np.frombuffer(fractions, np.float32).reshape(-1, 2) * np.array(size, np.float32)
    return cv2.fillPoly(np.zeros(size[::-1], np.uint8), [points.astype(np.int32)], (1,))
