"""A folder of pictures beside a folder of masks, with or without a list of the classes."""

import re
from collections.abc import Collection
from functools import partial
from pathlib import Path

from medosjepa.core.errors import UserError
from medosjepa.datasets.episode import Warn, read_label_text, row_error
from medosjepa.datasets.masks.classes import (
    IGNORE,
    coloured_classes,
    found_classes,
    numbered_classes,
)
from medosjepa.datasets.masks.listing import Listing, Sample
from medosjepa.datasets.masks.mask_files import read_mask
from medosjepa.datasets.masks.tree import Tree, warn_left_out
from medosjepa.datasets.segmentation import BACKGROUND
from medosjepa.video.images import IMAGE_SUFFIXES

_MASK_SUFFIXES = IMAGE_SUFFIXES | {".gif", ".pgm"}
_CLASS_LIST = r"(class_names|labelmap)\.txt"
_NUMBER_AND_NAME = re.compile(r"([0-9]{1,9})(?:\s*[:,;=]\s*|\s+)(\S.*)")
_NAME_AND_COLOUR = re.compile(r"(.+?): *([0-9]{1,3}) *, *([0-9]{1,3}) *, *([0-9]{1,3}) *(:.*)?")


def find_plain(tree: Tree) -> list[Path]:
    return _both(tree.subfolder("images"), tree.subfolder("masks"))


def find_voc(tree: Tree) -> list[Path]:
    # Older versions of LabelMe fill SegmentationClass with arrays, and put the pictures beside it.
    masks = tree.subfolder("segmentationclasspng") or tree.subfolder("segmentationclass")
    return _both(tree.subfolder("jpegimages"), masks)


def find_cvat_masks(tree: Tree) -> list[Path]:
    return find_voc(tree) if tree.find(r"labelmap\.txt") else []


def _both(images: Path | None, masks: Path | None) -> list[Path]:
    return [images, masks] if images and masks else []


def read_folders(tree: Tree, folders: list[Path], warn: Warn) -> Listing:
    """Pairs each image with the mask that has its path and name, or that name and `_mask`."""
    image_folder, mask_folder = folders
    images = _files_by_name(image_folder, IMAGE_SUFFIXES, warn)
    return pair_with_masks(tree, images, str(image_folder), mask_folder, warn)


def pairing_name(path: Path) -> Path:
    """What a picture shares with its mask, from its path below its folder, without a suffix."""
    return Path(str(path).casefold().removesuffix("_mask"))


def pair_with_masks(
    tree: Tree, images: dict[Path, Path], place: str, mask_folder: Path, warn: Warn
) -> Listing:
    """`images` are by their `pairing_name`, and a message says that they are in `place`."""
    masks = _files_by_name(mask_folder, _MASK_SUFFIXES, warn)
    samples = [
        Sample(image, masks[name], partial(read_mask, masks[name]))
        for name, image in images.items()
        if name in masks
    ]
    if not samples:
        raise UserError(
            f"None of the {len(images)} picture(s) in {place} has a mask among the "
            f"{len(masks)} in {mask_folder}. Put them directly in these folders or in subfolders "
            "of the same names, and name each mask like its image, such as 12_0450.png for "
            "12_0450.jpg."
        )
    warn_left_out([images[name] for name in images if name not in masks], "without a mask", warn)
    warn_left_out([masks[name] for name in masks if name not in images], "without an image", warn)
    lists = tree.find(_CLASS_LIST) or tree.find(f"{mask_folder.name}/{_CLASS_LIST}")
    if not lists:
        return Listing(samples, found_classes)
    path = lists[-1]  # colours are the surer key, and labelmap.txt sorts last
    if path.stem.lower() == "labelmap":
        return Listing(samples, partial(coloured_classes, _label_map(path), path))
    return Listing(samples, partial(numbered_classes, _class_names(path), path))


def _files_by_name(folder: Path, suffixes: Collection[str], warn: Warn) -> dict[Path, Path]:
    """A folder's pictures in natural order, by the path that an image shares with its mask."""
    files: dict[Path, Path] = {}
    others = []
    tree = Tree(folder)
    for path in tree.find(f"(?!{_CLASS_LIST}).*"):
        if path.suffix.lower() not in suffixes:
            others.append(path)
            continue
        name = pairing_name(Path(*tree.folders(path), path.stem))
        if name in files:
            raise UserError(f"{files[name]} and {path.name} are of one frame. Remove one.")
        files[name] = path
    warn_left_out(others, "other than pictures", warn)
    return files


def _class_names(path: Path) -> dict[int, str]:
    """The names by number: that of the line from 0, or the one that begins every line."""
    lines = [line.strip() for line in read_label_text(path).splitlines()]
    if lines[:1] == [IGNORE]:  # LabelMe counts it as -1
        del lines[0]
    names = {number: line for number, line in enumerate(lines) if line}
    pairs = [match for line in lines if (match := _NUMBER_AND_NAME.fullmatch(line))]
    numbered = {int(match[1]): match[2] for match in pairs}
    return numbered if len(numbered) == len(names) else names


def _label_map(path: Path) -> dict[int, str]:
    """The names by packed colour, from lines such as `liver:192,48,32::`."""
    names: dict[int, str] = {}
    for row, line in enumerate(map(str.strip, read_label_text(path).splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        match = _NAME_AND_COLOUR.fullmatch(line)
        if not match or max(rgb := list(map(int, match.group(2, 3, 4)))) > 255:
            raise row_error(path, row, "write a name and its colour, like liver:192,48,32::")
        if (other := names.setdefault(int.from_bytes(rgb), match[1])) != match[1]:
            problem = f"{match[1]} has the colour of {other}. Give it its own, and export again."
            raise row_error(path, row, problem)
    return names if BACKGROUND in map(str.lower, names.values()) else {0: BACKGROUND} | names
