"""LabelMe's JSON file for each picture. Its shapes are filled by Pillow, as in LabelMe."""

import base64
import io
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from medosjepa.core.keys import class_key
from medosjepa.datasets.episode import Warn, check_label_file
from medosjepa.datasets.masks.listing import Listing
from medosjepa.datasets.masks.shapes import (
    Drawing,
    Shape,
    corners,
    label_text,
    malformed,
    placed,
    shape_listing,
    stated_size,
    warn_of_unread_shapes,
)
from medosjepa.datasets.masks.tree import Tree, contains
from medosjepa.video.frames import MAX_PIXELS, Size

_NO_AREA = ("point", "points", "line", "linestrip")


def find_labelme(tree: Tree) -> list[Path]:
    return [
        path
        for path in tree.find(r".*\.json")
        if contains(path, b'"shapes"', b'"(imagePath|shape_type)"')
    ]


def read_labelme(tree: Tree, files: list[Path], warn: Warn) -> Listing:
    """A later shape lies on top. A picture without a file is not known to be labelled."""
    drawings = []
    unread = {}
    for path in files:
        check_label_file(path)
        with malformed(path, "LabelMe"):
            content = json.loads(path.read_bytes())
            shapes = []
            for each in content["shapes"]:
                kind = class_key(each.get("shape_type") or "polygon")
                if kind in _FILLS:
                    shapes.append(Shape(label_text(each["label"]), _FILLS[kind], each))
                elif kind in _NO_AREA:
                    unread[kind] = path
                else:
                    raise ValueError(f"the shape_type {kind} is unknown")
            name = content["imagePath"]
            # People rename a picture and its file together, which leaves the old name inside.
            image = tree.picture(path, name)
            if not image or image.stem != path.stem:
                image = tree.picture(path, path.stem) or image
            size = stated_size(content.get("imageWidth"), content.get("imageHeight"))
            drawings.append(Drawing(path, name, image, size, shapes))
    warn_of_unread_shapes(unread, warn)
    return shape_listing(tree, [], drawings, tree.root, warn)


def _drawn(figure: str, points: Any, size: Size) -> np.ndarray:
    """(H, W) uint8: one of `ImageDraw`'s figures, with its outline."""
    canvas = Image.new("L", size)
    getattr(ImageDraw.Draw(canvas), figure)(corners(points).ravel().tolist(), fill=1, outline=1)
    return np.asarray(canvas)


def _fill_polygon(shape: dict[str, Any], size: Size) -> np.ndarray:
    return _drawn("polygon", shape["points"], size)


def _fill_rectangle(shape: dict[str, Any], size: Size) -> np.ndarray:
    points = corners(shape["points"])
    return _drawn("rectangle", [points.min(0), points.max(0)], size)


def _fill_circle(shape: dict[str, Any], size: Size) -> np.ndarray:
    centre, rim = corners(shape["points"])
    radius = math.dist(centre, rim)
    return _drawn("ellipse", [centre - radius, centre + radius], size)


def _fill_mask(shape: dict[str, Any], size: Size) -> np.ndarray:
    """The mask is a PNG that fills its two corners, both included."""
    first, last = np.sort(corners(shape["points"]).astype(int), 0)
    try:
        with Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"]) as png:
            # Moving the shape in LabelMe can round its corners a pixel apart.
            if np.abs(last - first + 1 - png.size).max() > 1 or math.prod(png.size) > MAX_PIXELS:
                raise ValueError("a mask does not fit its corners")
            patch = np.asarray(png.convert("L"))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError("a mask is not a whole PNG") from error
    return placed(patch, int(first[0]), int(first[1]), size)


_FILLS: dict[str, Callable[[dict[str, Any], Size], np.ndarray]] = {
    "polygon": _fill_polygon,
    "oriented_rectangle": _fill_polygon,
    "rectangle": _fill_rectangle,
    "circle": _fill_circle,
    "mask": _fill_mask,
}
