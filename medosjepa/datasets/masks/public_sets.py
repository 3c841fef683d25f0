"""CholecSeg8k and EndoVis 2017, in the folders in which their owners ship them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from medosjepa.datasets.episode import Warn
from medosjepa.datasets.masks.classes import (
    IGNORE,
    Classes,
    drawn_classes,
    index_labels,
    numbered_classes,
)
from medosjepa.datasets.masks.listing import Listing, Sample
from medosjepa.datasets.masks.mask_files import GREY_STEP, MaskFile, read_mask
from medosjepa.datasets.masks.tree import Tree, warn_left_out
from medosjepa.datasets.segmentation import BACKGROUND, UNKNOWN
from medosjepa.video.frames import Size

_WATERSHED = "_watershed_mask"  # the truth; a frame's other two masks are for show or rough
# By grey level. The owners write these like #505050, but they are decimal.
_CHOLECSEG8K = {
    50: BACKGROUND,
    11: "abdominal wall",
    21: "liver",
    13: "gastrointestinal tract",
    12: "fat",
    31: "grasper",
    23: "connective tissue",
    24: "blood",
    25: "cystic duct",
    32: "L-hook",
    22: "gallbladder",
    33: "hepatic vein",
    5: "liver ligament",
    0: IGNORE,  # never labelled
    UNKNOWN: IGNORE,  # the line between two regions
}
_ENDOVIS_SIZE = (1920, 1080)
_ENDOVIS_PICTURE = np.s_[28 : 28 + 1024, 320 : 320 + 1280]  # the rest of such a frame is black
_NOT_THE_TYPE = {"left", "right", "maryland", "labels"}  # words in an instrument's folder name


def find_cholecseg8k(tree: Tree) -> list[Path]:
    return tree.find(rf".*_endo{_WATERSHED}\.png")


def read_cholecseg8k(tree: Tree, masks: list[Path], warn: Warn) -> Listing:
    """The patient is the video, of which a folder such as video01_00080 is one clip."""
    images = dict.fromkeys(tree.find(r".*_endo\.png"))
    samples = []
    strays = []
    for mask in masks:
        image = mask.with_stem(mask.stem[: -len(_WATERSHED)])
        if images.pop(image, False) is False:
            strays.append(mask)
            continue
        video = re.match("video[0-9]+", mask.absolute().parent.name, re.IGNORECASE)
        samples.append(Sample(image, mask, partial(read_mask, mask), video[0] if video else ""))
    warn_left_out(list(images), "without a mask", warn)
    warn_left_out(strays, "without an image", warn)
    return Listing(samples, partial(_cholecseg8k_classes, tree.root))


def _cholecseg8k_classes(root: Path, masks: Sequence[MaskFile], warn: Warn) -> Classes:
    """The user cannot correct a public set, so a stray grey is unknown and not refused."""
    strays = {
        colour // GREY_STEP: mask.path
        for mask in masks
        for colour in mask.colours.values()
        if colour // GREY_STEP not in _CHOLECSEG8K
    }
    for level, path in list(strays.items())[:1]:
        warn(f"Values that are no class, such as {level} in {path}, are read as unknown.")
    return numbered_classes(_CHOLECSEG8K | dict.fromkeys(strays, IGNORE), root, masks, warn)


def find_endovis2017(tree: Tree) -> list[Path]:
    # The test set's ground_truth has folders such as PartsSegmentation, which are no instruments.
    masks = tree.find(r"(.*/)?ground_truth/[^/]+(?<!segmentation)/frame[0-9]+\.png")
    return masks if masks and tree.find(r"(.*/)?left_frames/.*") else []


def read_endovis2017(tree: Tree, masks: list[Path], warn: Warn) -> Listing:
    """The classes are the instruments' types, which their folders name, and not their parts."""
    types = {}
    instruments = defaultdict(set)  # by sequence
    layers = defaultdict(list)  # by sequence and frame
    for mask in masks:
        words = mask.parent.name.replace("_", " ").split()
        types[mask.parent] = " ".join(w for w in words if w.lower() not in _NOT_THE_TYPE)
        instruments[mask.parents[2]].add(mask.parent)
        layers[mask.parents[2], mask.name].append(mask)
    names, index_of = index_labels([BACKGROUND, *sorted(types.values())], tree.root)
    samples = []
    incomplete = []
    for image in tree.find(r"(.*/)?left_frames/[^/]+\.png"):
        sequence = image.parents[1]
        files = layers.pop((sequence, image.name), [])
        if not files or len(files) < len(instruments[sequence]):
            incomplete.append(image)
            continue
        decode = partial(_stacked, {path: index_of[types[path.parent]] for path in files})
        samples.append(Sample(image, files[0], decode, sequence.absolute().name))
    warn_left_out(incomplete, "without a mask for each instrument", warn)
    warn_left_out([path for each in layers.values() for path in each], "without an image", warn)
    return Listing(samples, partial(drawn_classes, names))


def _stacked(layers: dict[Path, int], size: Size) -> Image.Image:
    """One mask of class indices, from each instrument's own and its index."""
    canvas = np.zeros(size[::-1], np.uint8)
    for path, index in layers.items():
        canvas[np.atleast_3d(np.asarray(read_mask(path, size))).any(2)] = index
    if size == _ENDOVIS_SIZE:  # published scores are of the picture alone
        picture = canvas[_ENDOVIS_PICTURE]
        canvas = np.full_like(canvas, UNKNOWN)
        canvas[_ENDOVIS_PICTURE] = picture
    return Image.fromarray(canvas)
