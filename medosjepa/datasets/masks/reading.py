"""A segmentation dataset: `images/` and `masks/`, paired by name and grouped by patient."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from medosjepa.core.errors import UserError
from medosjepa.core.indices import evenly_spaced
from medosjepa.core.observer import Observer
from medosjepa.datasets.episode import Warn
from medosjepa.datasets.masks.mask_files import MaskFile, index_classes, read_mask
from medosjepa.datasets.readers.label_formats import FOLDER_LAYOUTS
from medosjepa.datasets.readers.pairing import stem_of
from medosjepa.datasets.segmentation import UNKNOWN, MaskDataset
from medosjepa.video.discovery import discover, natural_order
from medosjepa.video.images import IMAGE_SUFFIXES, read_image

_MASK_SUFFIXES = IMAGE_SUFFIXES | {".gif", ".pgm"}
# As in 12_0450, or in 12-0450 and case12frame450 if a number ends the patient's name.
_PATIENT_FRAME = re.compile(r"(.+(?=_)|.*[0-9])(?:[-_. ]|[-_. ]?frame[-. ]?)[0-9]+", re.IGNORECASE)
_CLIP = re.compile(r"(.*[0-9])_(?:clip)?[0-9]+(?:_frame)?", re.IGNORECASE)  # as in video01_00080
_NUMBERED = re.compile(r"([^0-9]*)[0-9]+[^0-9]*")
_PATIENT_WORD = re.compile(r"(?:p|pat|patient|case|subject)[-. ]?", re.IGNORECASE)
_MAX_UNKNOWN_SHARE = 0.1  # with more unknown pixels than this, 255 may be meant as a class
_RARE_SHARE = 1e-4  # a class with less of the labelled pixels is warned of


def subfolder(root: Path, name: str) -> Path | None:
    """The folder in `root` with this lower-case name in any letter case, if there is one."""
    folders = [path for path in root.glob("*") if path.name.lower() == name and path.is_dir()]
    if len(folders) > 1:
        raise UserError(f"{root} has both {folders[0].name} and {folders[1].name}. Keep one.")
    return folders[0] if folders else None


def holds_masks(root: Path) -> bool:
    """Whether `root` has masks, and no labelled videos, which would come first."""
    if not (root.is_dir() and subfolder(root, "images") and subfolder(root, "masks")):
        return False
    if any(layout.matches(root, root) for layout in FOLDER_LAYOUTS):
        return False
    # An episode's CSV is named like its video or frame folder. Any other is only a list.
    tables = {str(path.with_suffix("")).casefold() for path in root.rglob("*.[cC][sS][vV]")}
    sources = discover([root]).footage if tables else []
    return tables.isdisjoint(str(stem_of(source)).casefold() for source in sources)


def read_masks(root: Path, observer: Observer, max_frames: int | None = None) -> MaskDataset:
    """Reads and checks up to `max_frames` pairs of each patient, evenly spread over their names."""
    pairs = _pairs(root, observer.warn)
    refusal = _numbered_series(
        [image for image in pairs if not _PATIENT_FRAME.fullmatch(image.stem)]
    )
    chosen = [
        (patient, images[index])
        for patient, images in _by_patient(list(pairs), observer.warn).items()
        for index in evenly_spaced(len(images), min(max_frames or len(images), len(images)))
    ]
    files = []
    for done, (_, image) in enumerate(chosen, 1):
        files.append(read_mask(pairs[image]))
        _check_alignment(image, files[-1], observer.warn)
        observer.progress("Reading masks", done, len(chosen))
    classes, masks = index_classes(files, observer.warn)

    labelled = np.array([(mask != UNKNOWN).any() for mask in masks])
    masks = [mask for mask, keep in zip(masks, labelled, strict=True) if keep]
    counts = np.array([np.bincount(mask.ravel(), minlength=UNKNOWN + 1) for mask in masks])
    _warn_left_out(
        [files[i].path for i in np.flatnonzero(~labelled)], "wholly unknown", observer.warn
    )
    chosen = [pair for pair, keep in zip(chosen, labelled, strict=True) if keep]
    patients: dict[str, list[int]] = {}
    for row, (patient, _) in enumerate(chosen):
        patients.setdefault(patient, []).append(row)
    if len(patients) < 2:
        refusal = refusal or (
            f"{root} has masks of {len(patients)} patient(s), and a probe must test on another "
            "than it trains on. Name the files PATIENT_FRAME, such as 12_0450.png, and give at "
            "least two patients."
        )
    _warn_of_rare_classes(classes, counts.sum(0), observer.warn)
    summary = f"{len(chosen)} images of {len(patients)} patients. Classes: {', '.join(classes)}."
    if unknown := counts[:, UNKNOWN].sum() / counts.sum():
        summary += f" {unknown:.2%} of the pixels are {UNKNOWN}, unknown, and are not scored."
    observer.note(summary)
    if unknown > _MAX_UNKNOWN_SHARE:
        observer.warn(
            f"{unknown:.0%} of the pixels are {UNKNOWN}, and are read as unknown. If white is a "
            "class, give it another value."
        )
    values = [int(name) for name in classes] if classes[0].isdecimal() else None
    return MaskDataset(
        "masks",
        classes,
        [image for _, image in chosen],
        [partial(np.copy, mask) for mask in masks],
        counts[:, : len(classes)],
        values,
        patients,
        refusal,
    )


def _pairs(root: Path, warn: Warn) -> dict[Path, Path]:
    """Each image's mask, which has the image's name, or that name and `_mask`."""
    image_folder = subfolder(root, "images")
    mask_folder = subfolder(root, "masks")
    assert image_folder and mask_folder
    images = _files_by_name(image_folder, IMAGE_SUFFIXES, warn)
    masks = _files_by_name(mask_folder, _MASK_SUFFIXES, warn)
    pairs = {image: masks[name] for name, image in images.items() if name in masks}
    if not pairs:
        raise UserError(
            f"None of the {len(images)} picture(s) in {image_folder} has a mask among the "
            f"{len(masks)} in {mask_folder}. Put them directly in these folders, and name each "
            "mask like its image, such as 12_0450.png for 12_0450.jpg."
        )
    _warn_left_out([images[name] for name in images if name not in masks], "without a mask", warn)
    _warn_left_out([masks[name] for name in masks if name not in images], "without an image", warn)
    return pairs


def _files_by_name(folder: Path, suffixes: Collection[str], warn: Warn) -> dict[str, Path]:
    """A folder's pictures in natural order, by the name that an image shares with its mask."""
    files: dict[str, Path] = {}
    others = []
    for path in sorted(folder.iterdir(), key=lambda path: natural_order(path.name.casefold())):
        if path.name.startswith("."):
            continue
        if path.suffix.lower() not in suffixes or not path.is_file():
            others.append(path)
            continue
        name = path.stem.casefold().removesuffix("_mask")
        if name in files:
            raise UserError(f"{files[name]} and {path.name} are of one frame. Remove one.")
        files[name] = path
    _warn_left_out(others, "other than pictures", warn)
    return files


def _warn_left_out(paths: Sequence[Path], which: str, warn: Warn) -> None:
    if paths:
        warn(f"Left out {len(paths)} file(s) {which}, such as {paths[0]}.")


def _by_patient(images: Sequence[Path], warn: Warn) -> dict[str, list[Path]]:
    """The images of each patient. Letter case makes no other patient, nor does another clip."""
    matches = {image: _PATIENT_FRAME.fullmatch(image.stem) for image in images}
    names = {image: match[1] if match else image.stem for image, match in matches.items()}
    clips = {name: match[1] for name in names.values() if (match := _CLIP.fullmatch(name))}
    counts = Counter(map(str.casefold, clips.values()))
    spellings: dict[str, str] = {}
    groups: dict[str, list[Path]] = {}
    for image, name in names.items():
        patient = clips[name] if counts[clips.get(name, "").casefold()] > 1 else name
        groups.setdefault(spellings.setdefault(patient.casefold(), patient), []).append(image)
    unnamed = [image for image, match in matches.items() if not match]
    if unnamed:
        warn(
            f"{len(unnamed)} image(s), such as {unnamed[0].name}, are not named PATIENT_FRAME, so "
            "each counts as a patient. If some share a patient, the scores are too good: rename "
            "them like 12_0450.png."
        )
    return groups


def _numbered_series(images: Sequence[Path]) -> str:
    """Names such as 1.png and 2.png are mostly one video's frames, which no split may part."""
    series: dict[str, Path] = {}
    for image in images:
        if (match := _NUMBERED.fullmatch(image.stem)) and not _PATIENT_WORD.fullmatch(match[1]):
            first = series.setdefault(match[1].casefold(), image)
            if first != image:
                return (
                    f"{first.name} and {image.name} do not show whether they are of one patient, "
                    "who must not be both trained and tested on. Name the files PATIENT_FRAME, "
                    "such as 12_0450.png, or patient12.png if each has only one."
                )
    return ""


def _check_alignment(image: Path, mask: MaskFile, warn: Warn) -> None:
    """Refuses a mask of another size than its image, since it may be a crop or another frame's."""
    height, width = read_image(image).shape[:2]
    if (width, height) != mask.size:
        raise UserError(
            f"{mask.path} is {mask.size[0]}x{mask.size[1]}, and its image is {width}x{height}. "
            "If both show the same view, resize the mask by nearest neighbour."
        )
    with warnings.catch_warnings(action="ignore"), Image.open(image) as header:
        # Pillow decodes a whole PNG to look for late EXIF data, unless the header has some.
        turned = "exif" in header.info and header.getexif().get(ExifTags.Base.Orientation, 1) > 1
    if turned:
        warn(
            f"Some images in {image.parent} are turned by their EXIF tag, and their masks are "
            "taken to fit them as turned. Check the pictures in the report of --out."
        )


def _warn_of_rare_classes(classes: Sequence[str], counts: np.ndarray, warn: Warn) -> None:
    counts = np.asarray(counts)[: len(classes)]
    rare = [classes[int(index)] for index in np.flatnonzero(counts < _RARE_SHARE * counts.sum())]
    if rare:
        warn(
            f"The class(es) {', '.join(rare)} each cover under {_RARE_SHARE:.2%} of the pixels, "
            "yet count in miou like any other. If they are stray values, correct the masks."
        )
