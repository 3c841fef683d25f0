"""The polygons, masks, boxes and ellipses in CVAT's XML 1.1 for images."""

from collections.abc import Callable, Mapping
from pathlib import Path

import cv2
import numpy as np

from medosjepa.datasets.episode import Warn
from medosjepa.datasets.masks.coco import fill_polygons, fill_runs
from medosjepa.datasets.masks.listing import Listing
from medosjepa.datasets.masks.shapes import (
    Drawing,
    Shape,
    malformed,
    placed,
    shape_listing,
    stated_size,
    warn_of_unread_shapes,
)
from medosjepa.datasets.masks.tree import Tree, contains
from medosjepa.datasets.tables.tiers import read_xml
from medosjepa.video.frames import MAX_PIXELS, Size

_Attributes = Mapping[str, str]
_NO_AREA = ("tag", "points", "polyline", "skeleton", "cuboid")  # types of label
_ANGLES = np.radians(np.arange(360))


def find_cvat(tree: Tree) -> list[Path]:
    """A file of only boxes and tags labels frames over time, and is no set of masks."""
    return [
        path
        for path in tree.find(r"([^/]+/)?[^/]+\.xml")
        if contains(path, rb"<annotations\b", rb"<image\s")
        and (contains(path, rb"<(polygon|mask|ellipse)\s") or not contains(path, rb"<(box|tag)\s"))
    ]


def read_cvat(tree: Tree, files: list[Path], warn: Warn) -> Listing:
    """The higher `z_order` lies on top, and then the later shape."""
    labels = []
    drawings = []
    unread: dict[str, Path] = {}
    for path in files:
        root = read_xml(path)
        labels += [
            label.findtext("name", "")
            for label in root.iterfind("meta/*/labels/label")
            if label.findtext("type") not in _NO_AREA and not label.findtext("parent")
        ]
        with malformed(path, "CVAT"):
            for image in root.iterfind("image"):
                unread |= {each.tag: path for each in image if each.tag not in _FILLS}
                shapes = [
                    Shape(each.attrib["label"], _FILLS[each.tag], each.attrib)
                    for each in sorted(image, key=lambda each: int(each.get("z_order", 0)))
                    if each.tag in _FILLS
                ]
                name = image.attrib["name"]
                picture = tree.picture(path, name, image.get("subset", ""))
                size = stated_size(image.get("width"), image.get("height"))
                drawings.append(Drawing(path, name, picture, size, shapes))
    warn_of_unread_shapes(unread, warn)
    return shape_listing(tree, labels, drawings, files[0], warn)


def _fill_polygon(shape: _Attributes, size: Size) -> np.ndarray:
    return fill_polygons([[point.split(",") for point in shape["points"].split(";")]], size)


def _fill_mask(shape: _Attributes, size: Size) -> np.ndarray:
    left, top, width, height = (int(shape[key]) for key in ("left", "top", "width", "height"))
    if width * height > MAX_PIXELS:
        raise ValueError(f"a mask is over the limit of {MAX_PIXELS // 10**6} million pixels")
    counts = list(map(int, shape["rle"].split(",")))
    # CVAT's runs go along the rows, so they are COCO's of the transposed mask.
    return placed(fill_runs(counts, width, height).T, left, top, size)


def _fill_box(shape: _Attributes, size: Size) -> np.ndarray:
    left, top, right, bottom = (float(shape[key]) for key in ("xtl", "ytl", "xbr", "ybr"))
    outline = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
    return _fill_turned(outline, shape, size)


def _fill_ellipse(shape: _Attributes, size: Size) -> np.ndarray:
    x, y, rx, ry = (float(shape[key]) for key in ("cx", "cy", "rx", "ry"))
    outline = np.stack([x + rx * np.cos(_ANGLES), y + ry * np.sin(_ANGLES)], 1)
    return _fill_turned(outline, shape, size)


def _fill_turned(outline: np.ndarray, shape: _Attributes, size: Size) -> np.ndarray:
    """Fills an (N, 2) outline, turned clockwise about its centre by the shape's degrees."""
    degrees = float(shape.get("rotation") or 0)
    turn = cv2.getRotationMatrix2D(outline.mean(0).tolist(), -degrees, 1)
    return fill_polygons([outline @ turn[:, :2].T + turn[:, 2]], size)


_FILLS: dict[str, Callable[[_Attributes, Size], np.ndarray]] = {
    "polygon": _fill_polygon,
    "mask": _fill_mask,
    "box": _fill_box,
    "ellipse": _fill_ellipse,
}
