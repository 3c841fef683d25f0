"""Masks that an annotation tool stores as shapes: pairing them with pictures, and painting them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from medosjepa.core.errors import UserError
from medosjepa.datasets.episode import Warn
from medosjepa.datasets.masks.classes import IGNORE, drawn_classes, index_labels
from medosjepa.datasets.masks.listing import Listing, Sample
from medosjepa.datasets.masks.tree import Tree, warn_left_out
from medosjepa.datasets.segmentation import BACKGROUND, UNKNOWN
from medosjepa.video.frames import Size

MAX_SHAPES = 10_000  # in one picture
_MAX_OUTLINE = 1_000_000  # pixels; filling a polygon takes memory in proportion to its outline


class Shape(NamedTuple):
    label: str
    # From `geometry` and the picture's (width, height) to (H, W), which is nonzero inside.
    fill: Callable[[Any, Size], np.ndarray]
    geometry: Any


class Drawing(NamedTuple):
    """The shapes in one picture."""

    file: Path
    name: str  # of the picture, as the file gives it
    image: Path | None  # None if it is missing
    size: Size | None  # the (width, height) that the file gives for it, if any
    shapes: list[Shape]  # from the lowest to the topmost, unless `smallest_on_top`
    smallest_on_top: bool = False


@contextmanager
def malformed(place: Path | str, tool: str = "its tool") -> Iterator[None]:
    """Turns what a reader raises on a missing key, or on a wrong value, into a `UserError`."""
    try:
        yield
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise UserError(
            f"{place} is not as {tool} writes it ({cause[:150]}). Export it again."
        ) from error


def label_text(value: Any) -> str:
    """A class's name in JSON, which may be a number."""
    if not isinstance(value, str | int) or not str(value).strip():
        raise ValueError("it has a class without a name")
    return str(value)


def stated_size(width: Any, height: Any) -> Size | None:
    """A picture's size as an annotation gives it. Some converters write none, or 0."""
    size = (int(width or 0), int(height or 0))
    return size if all(size) else None


def corners(points: Any) -> np.ndarray:
    """(N, 2) float64 of (x, y), from pairs or from a flat list."""
    xy = np.array(points, float).reshape(-1, 2)
    if not np.abs(np.diff(xy, axis=0, prepend=0)).sum() < _MAX_OUTLINE:
        raise ValueError(f"an outline is not finite, or is over {_MAX_OUTLINE:,} pixels long")
    return xy


def placed(patch: np.ndarray, left: int, top: int, size: Size) -> np.ndarray:
    """(H, W): an (h, w) uint8 patch with its corner at (left, top), cut to the picture."""
    canvas = Image.new("L", size)
    canvas.paste(Image.fromarray(patch), (left, top))
    return np.asarray(canvas)


def shape_listing(
    tree: Tree, labels: Iterable[str], drawings: Sequence[Drawing], source: Path, warn: Warn
) -> Listing:
    """Leaves out the drawings whose pictures are missing, and numbers the classes.

    Args:
        labels: The classes that the format lists. Any others follow in alphabetical order.
        source: Where they are listed, for messages.
    """
    drawn = dict.fromkeys(shape.label for each in drawings for shape in each.shapes)
    names, index_of = index_labels([BACKGROUND, *labels, *sorted(drawn, key=str.casefold)], source)
    by_image: dict[Path, Drawing] = {}
    for each in drawings:
        if len(each.shapes) > MAX_SHAPES:
            raise UserError(
                f"{each.file} has {len(each.shapes):,} shapes in {each.name}, and the limit is "
                f"{MAX_SHAPES:,}. Merge those of one class, or export masks as pictures."
            )
        # A file of everything often lies beside its training and validation parts.
        if each.image and (first := by_image.setdefault(each.image, each)).shapes != each.shapes:
            raise UserError(
                f"{each.image} has one set of shapes in {first.file}, and another in {each.file}. "
                "Keep one."
            )
    missing = [f"{each.name} in {each.file}" for each in drawings if not each.image]
    if missing and not by_image:
        raise UserError(
            f"None of the {len(missing)} annotated picture(s), such as {missing[0]}, is in "
            f"{tree.root}. Export them too, or copy them into images/ there."
        )
    if missing:
        warn(f"Left out {len(missing)} annotated picture(s) not found, such as {missing[0]}.")
    folders = {image.parent for image in by_image}
    others = [path for path in tree.pictures if path not in by_image and path.parent in folders]
    warn_left_out(others, "without a mask", warn)
    samples = [
        Sample(image, by_image[image].file, partial(_paint, by_image[image], index_of))
        for image in tree.pictures
        if image in by_image
    ]
    return Listing(samples, partial(drawn_classes, names))


def warn_of_bare_boxes(drawings: Sequence[Drawing], warn: Warn) -> None:
    """For formats in which an object may have only a box, whose shape is labelled `IGNORE`."""
    boxes = [each for each in drawings for shape in each.shapes if shape.label == IGNORE]
    if boxes and len(boxes) == sum(len(each.shapes) for each in drawings):
        raise UserError(
            f"{boxes[0].file} has boxes, and no outlines. Export the labels for segmentation."
        )
    if boxes:
        warn(
            f"{len(boxes)} object(s), such as one of {boxes[0].name} in {boxes[0].file}, have a "
            "box and no outline. What no other object covers in such a box is unknown."
        )


def warn_of_unread_shapes(files: Mapping[str, Path], warn: Warn) -> None:
    """`files` has a file for each kind of shape that covers no area."""
    for kind, file in list(files.items())[:5]:
        warn(f"The {kind} shapes, as in {file}, are not read as masks.")


def _paint(drawing: Drawing, index_of: Mapping[str, int], size: Size) -> Image.Image:
    """A mask of class indices, for a picture of `size`."""
    if drawing.size and drawing.size != size:
        raise UserError(
            f"{drawing.file} gives {drawing.name} as {drawing.size[0]}x{drawing.size[1]}, and "
            f"{drawing.image} is {size[0]}x{size[1]}. Use the picture that was annotated."
        )
    canvas = np.zeros(size[::-1], np.uint8)
    top_area = np.zeros(canvas.shape, np.int32)  # of the shape that shows at a pixel, if any does
    for shape in drawing.shapes:
        with malformed(f"A shape of {drawing.name} in {drawing.file}"):
            filled = shape.fill(shape.geometry, size)
        rows, columns = (np.flatnonzero(filled.max(axis)) for axis in (1, 0))
        if not len(rows):
            continue
        box = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        inside = filled[box] != 0
        index = index_of[shape.label]
        if drawing.smallest_on_top:
            area = canvas.size + 1 if index == UNKNOWN else np.count_nonzero(inside)
            inside &= (top_area[box] == 0) | (area <= top_area[box])
            top_area[box][inside] = area
        canvas[box][inside] = index
    return Image.fromarray(canvas)
