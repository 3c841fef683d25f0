"""The boxes and tags in CVAT's XML 1.1, for video or for images. Its times are frames from 0."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.keys import column_name
from medosjepa.datasets.episode import BOX, MAX_LABEL_LINES, Warn, row_error
from medosjepa.datasets.tables.headings import is_label_heading, label_headings
from medosjepa.datasets.tables.layout import Layout
from medosjepa.datasets.tables.tiers import Annotation

_CORNERS = ("xtl", "ytl", "xbr", "ybr")  # in pixels
BOX_CLASS = "box class"  # the tier of the boxes' own labels, which is read only on request


def cvat(path: Path, root: Element, layout: Layout, warn: Warn) -> Iterator[Annotation]:
    """Annotations whose first and last frame both belong to them. Tags are steps."""
    if len(root.findall("meta/project/tasks/task")) > 1:
        raise UserError(f"{path} counts its frames through several tasks. Export each on its own.")
    video = root.findtext("meta//source") or root.findtext("meta/task/name", "")
    # A task may take every fifth frame, say. A label then holds for the frames left out too.
    every = re.search("step=([0-9]+)", root.findtext("meta//frame_filter") or "")
    held = int(every[1]) - 1 if every else 0
    shapes = {each.tag for each in (*root.iterfind("track/*"), *root.iterfind("image/*"))}
    if unread := sorted(shapes - {"box", "tag", "attribute"}):
        warn(f"The {', '.join(unread)} shapes of {path} are not read. Boxes and tags are.")
    if unread := sorted({each.attrib["name"] for each in root.iterfind(".//box/attribute")}):
        warn(f"The boxes' attribute(s) {', '.join(unread[:20])} of {path} are not read.")
    tags = _tag_cells([*root.iterfind("tag"), *root.iterfind("image/tag")], layout)

    # Two boxes far apart stand for one in each frame between them.
    tracks = root.findall("track[box]")
    frames = ([int(box.attrib["frame"]) for box in track.iterfind("box")] for track in tracks)
    if sum(max(each) - min(each) for each in frames) > MAX_LABEL_LINES:
        raise UserError(f"{path} has over {MAX_LABEL_LINES:,} boxes. Export a part of it.")

    for tag in root.iterfind("tag"):
        frame = int(tag.attrib["frame"])
        yield Annotation(f"frame {frame}", video, frame, frame + held, tags[tag])
    for image in root.iterfind("image"):
        numbers = re.findall("[0-9]+", Path(image.get("name", "")).stem) or [image.attrib["id"]]
        frame = int(numbers[-1])
        size = [float(image.attrib[side]) for side in ("width", "height")]
        cells = [tags[tag] for tag in image.iterfind("tag")]
        for box in image.iterfind("box"):
            cells.append(_cells(_shape(box), size, box.attrib["label"]))
        yield from (Annotation(f"frame {frame}", video, frame, frame + held, c) for c in cells)
    for track in tracks:
        sides = (root.findtext(f"meta//original_size/{side}", "") for side in ("width", "height"))
        size = list(map(float, sides))
        stop = int(root.findtext("meta//stop_frame") or 0)
        for first, last, shape in _track_boxes(path, track, stop):
            place = f"track {track.get('id')}, frame {first}"
            yield Annotation(place, video, first, last, _cells(shape, size, track.attrib["label"]))


def _tag_cells(tags: list[Element], layout: Layout) -> dict[Element, dict[str, str]]:
    """Each tag's tiers: its attributes, and its label unless that is only a word like "phase"."""
    asked = layout.asked_names()
    tiers = {}
    for tag in tags:
        attributes = tag.findall("attribute")
        cells = {column_name(each.attrib["name"]): each.text or "" for each in attributes}
        kind = column_name(tag.attrib["label"])
        texts = [name for name, value in cells.items() if value not in ("true", "false")]
        names = [name for name in texts if name in ("name", "value", "type", kind)] or texts
        if not (is_label_heading(kind) and names):
            cells["tag"] = tag.attrib["label"]
        elif len(names) == 1 and names[0] not in asked:
            cells[kind] = cells.pop(names[0])
        tiers[tag] = cells
    names = list({name for cells in tiers.values() for name in cells})
    if not label_headings(names, "step") and "tag" not in asked:
        for cells in tiers.values():
            if "tag" in cells:
                cells["step"] = cells.pop("tag")
    return tiers


def _track_boxes(path: Path, track: Element, stop: int) -> Iterator[tuple[int, int, np.ndarray]]:
    """The first frame, the last frame and the `_shape` of each of a track's positions.

    As in CVAT, a box moves evenly to the next that is listed, and the last stays until `stop`.
    """
    boxes = sorted(track.iterfind("box"), key=lambda box: int(box.attrib["frame"]))
    for box, following in zip(boxes, [*boxes[1:], None], strict=True):
        if box.get("outside") == "1":
            continue
        first = int(box.attrib["frame"])
        end = max(stop, first) + 1 if following is None else int(following.attrib["frame"])
        if end == first:
            raise row_error(path, f"track {track.get('id')}", f"frame {first} has two boxes.")
        shape = _shape(box)
        movement = np.zeros(5) if following is None else _shape(following) - shape
        movement[4] = (movement[4] + 180) % 360 - 180  # a box turns the shorter way round
        if not movement.any():
            yield first, end - 1, shape
            continue
        for frame in range(first, end):
            yield frame, frame, shape + movement * (frame - first) / (end - first)


def _shape(box: Element) -> np.ndarray:
    """(5,): the corners before the box is turned about its centre, and that angle in degrees."""
    return np.array([*(box.attrib[corner] for corner in _CORNERS), box.get("rotation") or 0], float)


def _upright(shape: np.ndarray) -> list[float]:
    """The corners, in pixels, of the upright box around a turned one."""
    left, top, right, bottom, degrees = shape.tolist()
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width, height = right - left, bottom - top
    wider = (width * cos + height * sin - width) / 2
    higher = (width * sin + height * cos - height) / 2
    return [left - wider, top - higher, right + wider, bottom + higher]


def _cells(shape: np.ndarray, size: list[float], label: str) -> dict[str, str]:
    """A box in pixels as the fractions of our own columns. CVAT lets a box leave the picture."""
    corners = _upright(shape)
    left, top, right, bottom = (
        min(max(corner / side, 0), 1) for corner, side in zip(corners, size * 2, strict=True)
    )
    fractions = (f"{value:.6f}" for value in (left, top, right - left, bottom - top))
    return dict(zip(BOX, fractions, strict=True)) | {BOX_CLASS: label}
