"""Reading a segmentation dataset, in whichever format of the table its folder has.

A mask must be lossless, opaque and of its image's size. The limits are 100 classes, and 10,000
shapes a picture.
"""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from medosjepa.core.errors import UserError
from medosjepa.core.indices import evenly_spaced
from medosjepa.core.observer import Observer
from medosjepa.datasets.episode import Warn
from medosjepa.datasets.masks import coco, cvat, folders, labelme, public_sets, yolo
from medosjepa.datasets.masks.listing import Listing, Sample
from medosjepa.datasets.masks.mask_files import as_indices, count_values
from medosjepa.datasets.masks.patients import by_patient
from medosjepa.datasets.masks.tree import Tree, warn_left_out
from medosjepa.datasets.readers.label_files import LABEL_SUFFIXES
from medosjepa.datasets.readers.label_formats import FOLDER_LAYOUTS
from medosjepa.datasets.readers.pairing import stem_of
from medosjepa.datasets.segmentation import UNKNOWN, MaskDataset
from medosjepa.video.discovery import discover
from medosjepa.video.drawings import is_drawn
from medosjepa.video.frames import Size
from medosjepa.video.images import read_image
from medosjepa.video.reader import VIDEO_SUFFIXES

_MAX_UNKNOWN_SHARE = 0.1  # with more unknown pixels than this, 255 may be meant as a class
_RARE_SHARE = 1e-4  # a class with less of the labelled pixels is warned of


class MaskFormat(NamedTuple):
    name: str
    find: Callable[[Tree], list[Path]]  # its files or folders; none if the tree is not of it
    read: Callable[[Tree, list[Path], Warn], Listing]  # it takes what `find` returned


# The first row that finds anything wins.
MASK_FORMATS = [
    MaskFormat("images and masks", folders.find_plain, folders.read_folders),
    MaskFormat("CVAT segmentation mask", folders.find_cvat_masks, folders.read_folders),
    MaskFormat("PASCAL VOC", folders.find_voc, folders.read_folders),
    MaskFormat("CholecSeg8k", public_sets.find_cholecseg8k, public_sets.read_cholecseg8k),
    MaskFormat("EndoVis 2017", public_sets.find_endovis2017, public_sets.read_endovis2017),
    MaskFormat("COCO", coco.find_coco, coco.read_coco),
    MaskFormat("CVAT", cvat.find_cvat, cvat.read_cvat),
    MaskFormat("LabelMe", labelme.find_labelme, labelme.read_labelme),
    MaskFormat("YOLO", yolo.find_yolo, yolo.read_yolo),
]


def holds_masks(root: Path) -> bool:
    """Whether `root` has masks, and no labelled videos, which would come first."""
    if not root.is_dir() or any(layout.matches(root, root) for layout in FOLDER_LAYOUTS):
        return False
    tree = Tree(root)
    _, found = next(_detect(tree), (None, None))
    if not found:
        return False
    # A tool's export may lie anywhere in an archive of videos, whose labels are any other file.
    if found[0].is_file() and not all(map(is_drawn, tree.with_suffix(VIDEO_SUFFIXES))):
        labels = set(tree.with_suffix(LABEL_SUFFIXES)).difference(found)
        if labels or not tree.pictures:
            return False
    # An episode's CSV is named like its video or frame folder. Any other is only a list.
    tables = {str(path.with_suffix("")).casefold() for path in tree.with_suffix([".csv"])}
    sources = discover([root]).footage if tables else []
    return tables.isdisjoint(str(stem_of(source)).casefold() for source in sources)


def _detect(tree: Tree) -> Iterator[tuple[MaskFormat, list[Path]]]:
    return ((each, found) for each in MASK_FORMATS if (found := each.find(tree)))


def _list_samples(tree: Tree, named: Path | None, warn: Warn) -> tuple[str, Listing]:
    """The format's name, and what its reader found: in the file `named` alone, if there is one."""
    detected = list(_detect(tree))
    if named:
        detected = [(each, [named]) for each, found in detected if named in found]
        if not detected:
            raise UserError(f"{named} is no COCO, CVAT or LabelMe file. Give the masks' folder.")
    if not detected:
        raise UserError(
            f"No masks were found in {tree.root}. Give the top folder of a dataset in one of "
            f"these formats: {', '.join(each.name for each in MASK_FORMATS)}."
        )
    mask_format, found = detected[0]
    for other, files in detected:
        if files != found:
            warn(
                f"{tree.root} is read as {mask_format.name}, so its {other.name} masks, such as "
                f"{files[0]}, are left out. To read those, give them a folder of their own."
            )
    listing = mask_format.read(tree, found, warn)
    if not listing.samples:
        raise UserError(f"{found[0]} has no mask with a picture. Export the pictures with it.")
    return mask_format.name, listing


def read_masks(root: Path, observer: Observer, max_frames: int | None = None) -> MaskDataset:
    """Reads and checks the pictures and their masks, one at a time.

    Args:
        root: A dataset's folder, or one tool's file in it.
        max_frames: Take only this many of each patient's, evenly spread over their names.
    """
    if not root.exists():
        raise UserError(f"{root} does not exist. Check the path.")
    named = root.absolute() if root.is_file() else None
    tree = Tree(named.parent if named else root)
    if named and not tree.pictures:  # as in COCO's annotations/ beside images/
        tree = Tree(named.parent.parent)
    return _read(tree, *_list_samples(tree, named, observer.warn), observer, max_frames)


def read_masks_of(pictures: Mapping[Path, Path], masks: Path, observer: Observer) -> MaskDataset:
    """The same for a folder of masks alone, and pictures by their names without a suffix."""
    tree = Tree(masks.parent if masks.name.lower() == "masks" else masks)  # with any class names
    images = {folders.pairing_name(name): path for name, path in pictures.items()}
    listing = folders.pair_with_masks(tree, images, "the input", masks, observer.warn)
    # The pictures lie anywhere, so only their names can tell their patients.
    parents = [sample.image.absolute().parent for sample in listing.samples]
    samples = [each._replace(image=each.image.absolute()) for each in listing.samples]
    top = Tree(Path(os.path.commonpath(parents)))
    return _read(top, MASK_FORMATS[0].name, listing._replace(samples=samples), observer, None)


def _read(
    tree: Tree, format_name: str, listing: Listing, observer: Observer, max_frames: int | None
) -> MaskDataset:
    root = tree.root
    groups, refusal = by_patient(tree, listing.samples, observer.warn)
    chosen = [
        (patient, samples[index])
        for patient, samples in groups.items()
        for index in _spread(len(samples), max_frames)
    ]
    sizes = []
    files = []
    for done, (_, sample) in enumerate(chosen, 1):
        sizes.append(_upright_size(sample.image, observer.warn))
        files.append(count_values(sample.file, sample.decode(sizes[-1])))
        observer.progress("Reading masks", done, len(chosen))
    classes = listing.classify(files, observer.warn)

    counts = np.zeros((len(files), UNKNOWN + 1), np.int64)
    for row, file in enumerate(files):
        for value, pixels in file.pixels.items():
            counts[row, classes.indices[row][value]] += pixels
    labelled = counts[:, :UNKNOWN].any(1)
    if not labelled.any():
        raise UserError(f"The masks in {root} are wholly unknown. Check their export.")
    unknown = [files[index].path for index in np.flatnonzero(~labelled)]
    warn_left_out(unknown, "wholly unknown", observer.warn)
    images = []
    decoders: list[Callable[[], np.ndarray]] = []
    patients: dict[str, list[int]] = {}
    for row, index in enumerate(np.flatnonzero(labelled).tolist()):
        patient, sample = chosen[index]
        images.append(sample.image)
        decoders.append(partial(_mask, sample, sizes[index], classes.indices[index]))
        patients.setdefault(patient, []).append(row)
    if len(patients) < 2 and not refusal:
        refusal = (
            f"{root} has masks of {len(patients)} patient(s), and a model must be tested on "
            "another than it trains on. Name the files PATIENT_FRAME, such as 12_0450.png, and "
            "give at least two patients. finetune --split all needs no test."
        )
    data = MaskDataset(
        format=format_name,
        classes=classes.names,
        images=images,
        decoders=decoders,
        pixel_counts=counts[labelled, : len(classes.names)],
        unknown_counts=counts[labelled, UNKNOWN],
        values=classes.values,
        patients=patients,
        split_refusal=refusal,
    )
    _describe(data, observer)
    return data


def _spread(total: int, limit: int | None) -> Sequence[int]:
    return evenly_spaced(total, limit) if limit and limit < total else range(total)


def _mask(sample: Sample, size: Size, index_of: Mapping[int, int]) -> np.ndarray:
    return as_indices(sample.decode(size), index_of)


def _upright_size(image: Path, warn: Warn) -> Size:
    """A picture's (width, height). It is decoded whole, so that damage shows before training."""
    height, width = read_image(image).shape[:2]
    with warnings.catch_warnings(action="ignore"), Image.open(image) as header:
        # Pillow decodes a whole PNG to look for late EXIF data, unless the header has some.
        turned = "exif" in header.info and header.getexif().get(ExifTags.Base.Orientation, 1) > 1
    if turned:
        warn(
            f"Some images in {image.parent} are turned by their EXIF tag, and their masks are "
            "taken to fit them as turned. Check the pictures in the report of --out."
        )
    return width, height


def _describe(data: MaskDataset, observer: Observer) -> None:
    """Notes what was read, and warns of what may be a mistake in the masks."""
    counts = data.pixel_counts.sum(0)
    is_rare = (counts > 0) & (counts < _RARE_SHARE * counts.sum())
    if rare := [name for name, each in zip(data.classes, is_rare, strict=True) if each]:
        observer.warn(
            f"The class(es) {', '.join(rare)} each cover under {_RARE_SHARE:.2%} of the pixels, "
            "yet count in miou like any other. If they are stray values, correct the masks."
        )
    summary = (
        f"{len(data.images)} images of {len(data.patients)} patients. "
        f"Classes: {', '.join(data.classes)}."
    )
    if unknown := data.unknown_share:
        spelling = f"{UNKNOWN}, unknown," if data.values else "unknown,"
        summary += f" {unknown:.2%} of the pixels are {spelling} and are not scored."
    observer.note(summary)
    if data.values and unknown > _MAX_UNKNOWN_SHARE:
        observer.warn(
            f"{unknown:.0%} of the pixels are {UNKNOWN}, and are read as unknown. If white is a "
            "class, give it another value."
        )
