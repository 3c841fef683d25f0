"""COCO's JSON for segmentation: one file, one for each split, or Roboflow's beside the pictures."""

import json
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as rle

from medosjepa.datasets.episode import Warn, check_label_file
from medosjepa.datasets.masks.classes import IGNORE
from medosjepa.datasets.masks.listing import Listing
from medosjepa.datasets.masks.shapes import (
    Drawing,
    Shape,
    corners,
    label_text,
    malformed,
    shape_listing,
    stated_size,
    warn_of_bare_boxes,
)
from medosjepa.datasets.masks.tree import Tree, contains, warn_left_out
from medosjepa.video.frames import Size

# Each count ends in a character up to O. pycocotools would read on past one that does not.
_COMPRESSED = re.compile("(?:[P-o]{0,6}+[0-O])++")


def find_coco(tree: Tree) -> list[Path]:
    files = tree.find(r"([^/]+/){0,2}[^/]+\.json")
    return [path for path in files if contains(path, b'"file_name"', b'"categor(ies|y_id)"')]


def read_coco(tree: Tree, files: list[Path], warn: Warn) -> Listing:
    """COCO gives objects no order, so the smaller lies on top. A crowd counts as its class."""
    labels = {}
    drawings = {}
    for path in files:
        check_label_file(path)
        with malformed(path, "COCO"):
            labels[path], drawings[path] = _read_file(tree, path)
    # Datasets ship a file of boxes, or a test split's without answers, beside those with outlines.
    outlined = [
        path
        for path in files
        if any(shape.label != IGNORE for each in drawings[path] for shape in each.shapes)
    ] or files
    warn_left_out([path for path in files if path not in outlined], "without outlines", warn)
    kept = [each for path in outlined for each in drawings[path]]
    warn_of_bare_boxes(kept, warn)
    names = [label for path in outlined for label in labels[path]]
    return shape_listing(tree, names, kept, outlined[0], warn)


def _read_file(tree: Tree, path: Path) -> tuple[list[str], list[Drawing]]:
    """A file's classes, and its pictures."""
    content = json.loads(path.read_bytes())
    categories = _by_id(content["categories"], "categories")
    drawings = {
        number: Drawing(
            path,
            image["file_name"],
            tree.picture(path, image["file_name"]),
            stated_size(image.get("width"), image.get("height")),
            [],
            smallest_on_top=True,
        )
        for number, image in _by_id(content["images"], "images").items()
    }
    names = {number: label_text(category["name"]) for number, category in categories.items()}
    used = set()
    for each in content.get("annotations", []):
        image, category = str(each["image_id"]), str(each["category_id"])
        if image not in drawings or category not in names:
            unlisted = f"category {category}" if image in drawings else f"image {image}"
            raise ValueError(f"annotation {each.get('id')} has the {unlisted}, which is not listed")
        used.add(category)
        drawings[image].shapes.append(_shape(names[category], each))
    # Roboflow lists the project's name as a category, above all the others.
    parents = {
        each.get("supercategory")
        for each in categories.values()
        if each.get("supercategory") != each["name"]
    }
    classes = [name for number, name in names.items() if number in used or name not in parents]
    return classes, list(drawings.values())


def _by_id(entries: list[dict[str, Any]], what: str) -> dict[str, dict[str, Any]]:
    by_id: dict[str, dict[str, Any]] = {}
    for entry in entries:
        if by_id.setdefault(str(entry["id"]), entry) != entry:
            raise ValueError(f"two {what} have the id {entry['id']}")
    return by_id


def _shape(label: str, annotation: dict[str, Any]) -> Shape:
    outline = annotation.get("segmentation")
    if isinstance(outline, dict):
        return Shape(label, _fill_rle, outline)
    if outline and outline != [[]]:
        return Shape(label, fill_polygons, outline if isinstance(outline[0], list) else [outline])
    left, top, width, height = annotation["bbox"]
    right, bottom = left + width, top + height
    return Shape(IGNORE, fill_polygons, [[left, top, right, top, right, bottom, left, bottom]])


def fill_polygons(polygons: Sequence[Any], size: Size) -> np.ndarray:
    """(H, W) uint8: the union of polygons, each as `corners` takes it, by COCO's rule for edges."""
    outlines = [xy.ravel().tolist() for xy in map(corners, polygons) if len(xy) > 2]
    if not outlines:
        return np.zeros(size[::-1], np.uint8)
    return _decode(rle.merge(rle.frPyObjects(outlines, size[1], size[0])))


def fill_runs(counts: Sequence[int], height: int, width: int) -> np.ndarray:
    """(height, width) uint8, from the lengths of runs down the columns. The first is outside."""
    if sum(counts) != height * width or min(counts) < 0:
        raise ValueError(f"its runs do not add up to its {height * width} pixels")
    return _decode(rle.frPyObjects({"counts": counts, "size": [height, width]}, height, width))


def _fill_rle(encoded: dict[str, Any], size: Size) -> np.ndarray:
    height, width = map(int, encoded["size"])
    counts = encoded["counts"]
    if (width, height) != size:
        raise ValueError(f"it is {width}x{height}, and its picture is {size[0]}x{size[1]}")
    if isinstance(counts, list):
        return fill_runs(list(map(int, counts)), height, width)
    if _COMPRESSED.fullmatch(counts):
        filled = _decode({"counts": counts, "size": [height, width]})
        # Where the runs end too soon, pycocotools returns whatever was in the memory.
        if rle.encode(filled)["counts"].decode() == counts:
            return filled
    raise ValueError("its compressed counts are damaged")


def _decode(encoded: dict[str, Any]) -> np.ndarray:
    # pycocotools hands its array to NumPy 2 in a deprecated way.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return rle.decode(encoded)
