"""Masks as COCO's JSON and CVAT's XML, which annotation tools import for people to correct.

Both are written a picture at a time, and have one object for each connected region of a class.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO
from xml.etree.ElementTree import Element, SubElement, tostring

import cv2
import numpy as np
from pycocotools import mask as rle

from medosjepa.core.model_card import MaskClasses
from medosjepa.core.text import printable
from medosjepa.reporting.mask_overlays import MaskPainter

_MAX_REGIONS = 50  # of one class in a picture. The smallest ones beyond that are one object

# Each picture's path below images/, and its (H, W) class indices.
Annotated = Iterable[tuple[Path, np.ndarray]]


def write_coco(file: TextIO, pictures: Annotated, classes: MaskClasses) -> None:
    labels = list(MaskPainter(classes.names).legend)
    categories = [{"id": n, "name": name, "supercategory": ""} for n, name in enumerate(labels, 1)]
    file.write(f'{{"info": {{}}, "licenses": [], "categories": {json.dumps(categories)},\n')
    file.write('"annotations": [')
    images = []
    count = 0
    for image_id, (name, mask) in enumerate(pictures, 1):
        height, width = mask.shape
        images.append(
            {"id": image_id, "file_name": name.as_posix(), "width": width, "height": height}
        )
        for label, region in _regions(mask, classes, labels):
            code = rle.encode(np.asfortranarray(region))
            annotation = {
                "id": (count := count + 1),
                "image_id": image_id,
                "category_id": labels.index(label) + 1,
                "segmentation": {"size": [height, width], "counts": code["counts"].decode()},
                "area": int(region.sum()),
                "bbox": cv2.boundingRect(region),
                "iscrowd": 0,
            }
            file.write(f"{',' if count > 1 else ''}\n{json.dumps(annotation)}")
    file.write(f'],\n"images": {json.dumps(images)}}}\n')


def write_cvat(file: TextIO, pictures: Annotated, classes: MaskClasses) -> None:
    """The format "CVAT for images 1.1"."""
    legend = MaskPainter(classes.names).legend
    meta = Element("meta")
    labels = SubElement(SubElement(meta, "task"), "labels")
    for name, colour in legend.items():
        label = SubElement(labels, "label")
        for tag, text in (("name", name), ("color", colour), ("type", "any"), ("attributes", "")):
            SubElement(label, tag).text = text
    file.write('<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n')
    file.write(tostring(meta, "unicode") + "\n")
    for number, (path, mask) in enumerate(pictures):
        image = Element("image", id=str(number), name=printable(path.as_posix()))
        image.attrib |= {"width": str(mask.shape[1]), "height": str(mask.shape[0])}
        for name, region in _regions(mask, classes, list(legend)):
            left, top, width, height = cv2.boundingRect(region)
            # pycocotools counts down the columns, and CVAT along the box's rows, zeros first.
            flat = region[top : top + height, left : left + width].ravel()
            runs = np.diff([0, *np.flatnonzero(np.diff(flat, prepend=0)), len(flat)])
            box = {"left": left, "top": top, "width": width, "height": height}
            shape = SubElement(image, "mask", label=name, source="auto", occluded="0", z_order="0")
            shape.attrib |= {key: str(value) for key, value in box.items()}
            shape.set("rle", ", ".join(map(str, runs)))
        file.write(tostring(image, "unicode") + "\n")
    file.write("</annotations>\n")


def _regions(
    mask: np.ndarray, classes: MaskClasses, labels: list[str]
) -> Iterator[tuple[str, np.ndarray]]:
    """The label and the (H, W) uint8 pixels of each object. The background has no label."""
    for index in np.flatnonzero(np.bincount(mask.ravel())):
        if classes.names[index] in labels:
            count, numbers = cv2.connectedComponents((mask == index).view(np.uint8))
            by_size = 1 + np.argsort(-np.bincount(numbers.ravel(), minlength=count)[1:])
            for group in np.split(by_size, range(1, min(len(by_size), _MAX_REGIONS))):
                yield classes.names[index], np.isin(numbers, group).view(np.uint8)


class AnnotationFormat(NamedTuple):
    file: str
    write: Callable[[TextIO, Annotated, MaskClasses], None]


ANNOTATION_FORMATS = {
    "coco": AnnotationFormat("annotations.json", write_coco),
    "cvat": AnnotationFormat("annotations.xml", write_cvat),
}
