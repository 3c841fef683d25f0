"""Decoding segmentation masks, and telling their classes: numbers, palette entries or colours."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from medosjepa.core.errors import UserError
from medosjepa.datasets.episode import Warn
from medosjepa.datasets.segmentation import UNKNOWN
from medosjepa.video.frames import Size, UnreadableSource
from medosjepa.video.images import open_image

MAX_CLASSES = 100
_WHITE = 0xFFFFFF  # colours are packed as 0xRRGGBB
_GREY_STEP = 0x010101  # a grey of level v is v times this
_REMEDY = "Export it again from the annotations, as a PNG with one value for each class."
_SMOOTHED = "as after lossy compression or smooth resizing"


@dataclass(frozen=True)
class MaskFile:
    """A decoded mask. What its values mean depends on the dataset's other masks."""

    path: Path
    kind: Literal["grey", "palette", "rgb"]
    size: Size  # (width, height) of the file, upright
    values: np.ndarray
    colours: dict[int, int]  # the packed colour of each value that the whole file has


def read_mask(path: Path) -> MaskFile:
    """Decodes a mask, and shrinks it by taking the nearest pixel. A lossy file is refused."""
    try:
        with open_image(path, _REMEDY) as file:
            if _is_lossy(file, path):
                reason = "its compression is lossy, which invents classes along every outline"
                raise UnreadableSource(path, reason, _REMEDY)
            if getattr(file, "n_frames", 1) > 1:
                raise UnreadableSource(path, "it holds several pictures", _REMEDY)
            image = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, ValueError, EOFError) as error:  # Pillow raises all of these
        reason = getattr(error, "strerror", None) or "it is damaged, or not a picture"
        raise UnreadableSource(path, reason, _REMEDY) from error
    assert image is not None
    return _shrunk(path, image)


def _is_lossy(image: Image.Image, path: Path) -> bool:
    """Judged by the content, since a JPEG may be named .png."""
    if image.format == "WEBP":
        content = path.read_bytes()
        # A lossless file has a VP8L chunk in place of the VP8 one.
        start = 12
        while start < len(content) and content[start : start + 4] != b"VP8L":
            length = int.from_bytes(content[start + 4 : start + 8], "little")
            start += 8 + length + length % 2
        return start >= len(content)
    compression = str(image.info.get("compression"))
    return image.format in ("JPEG", "MPO", "AVIF") or "jpeg" in compression


def _shrunk(path: Path, image: Image.Image) -> MaskFile:
    if image.mode in ("LA", "RGBA"):
        if np.asarray(image.getchannel("A")).min() < 255:
            reason = "it has transparent pixels, which may be background or unknown"
            raise UnreadableSource(path, reason, "Give them a value, and save it without alpha.")
        image = image.convert(image.mode.removesuffix("A"))
    if image.mode not in ("1", "L", "P", "RGB", "I") and not image.mode.startswith("I;16"):
        raise UnreadableSource(path, f"its pixels are of the kind {image.mode}", _REMEDY)
    values = np.asarray(image.convert("L") if image.mode == "1" else image).astype(np.int32)
    if image.mode == "RGB":
        values = _packed(values)
    # Masks have long runs of one value, so the runs' starts are far fewer to sort than the pixels.
    flat = values.ravel()
    present = np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0])).tolist()
    if len(present) > MAX_CLASSES + 1:
        reason = f"it has {len(present)} values, {_SMOOTHED}, and the limit is {MAX_CLASSES}"
        raise UnreadableSource(path, reason, _REMEDY)
    if present[0] < 0:
        raise UnreadableSource(path, "it has negative values", f"Mark unknown pixels {UNKNOWN}.")
    small = values
    if image.mode == "RGB":
        return MaskFile(path, "rgb", image.size, small, {value: value for value in present})
    if image.mode == "P":
        palette = _packed(np.reshape(image.getpalette() or [], (-1, 3)).astype(np.int32)).tolist()
        palette += [0] * (256 - len(palette))  # an index beyond the palette shows as black
        return MaskFile(path, "palette", image.size, small, {i: palette[i] for i in present})
    return MaskFile(path, "grey", image.size, small, {v: v * _GREY_STEP for v in present})


def _packed(rgb: np.ndarray) -> np.ndarray:
    """(..., 3) channels as (...) numbers 0xRRGGBB."""
    return rgb[..., 0] << 16 | rgb[..., 1] << 8 | rgb[..., 2]


def index_classes(masks: Sequence[MaskFile], warn: Warn) -> tuple[list[str], list[np.ndarray]]:
    """Finds the classes that a dataset's masks have in common.

    Returns:
        The classes' names, such as "6" or "#ff0000", and (N, MASK_SIZE, MASK_SIZE) uint8 indices
        into them, with UNKNOWN where a pixel has no label.
    """
    numbers = _class_numbers(masks, warn)
    codes = numbers or [mask.colours for mask in masks]
    present = sorted({code for by_value in codes for code in by_value.values()})
    if numbers and present == [0, UNKNOWN]:
        warn(f"The masks hold only 0 and {UNKNOWN}, so {UNKNOWN} is read as a class, not unknown.")
    elif numbers and UNKNOWN in present:
        present.remove(UNKNOWN)
        if len(present) == 2:
            _refuse_mixed_binary_masks(masks, numbers, foreground=present[1])
    folder = masks[0].path.parent
    if len(present) > MAX_CLASSES:
        raise UserError(
            f"The masks in {folder} have {len(present)} values, {_SMOOTHED}, and the limit is "
            f"{MAX_CLASSES} classes. Export them again, with one value for each class."
        )
    if len(present) < 2:
        raise UserError(f"The masks in {folder} have fewer than two classes. Check their export.")
    index_of = {code: index for index, code in enumerate(present)}
    indices = [np.full(mask.values.shape, UNKNOWN, np.uint8) for mask in masks]
    for target, mask, by_value in zip(indices, masks, codes, strict=True):
        for value, code in by_value.items():
            target[mask.values == value] = index_of.get(code, UNKNOWN)
    return [str(code) if numbers else f"#{code:06x}" for code in present], indices


def _refuse_mixed_binary_masks(
    masks: Sequence[MaskFile], numbers: list[dict[int, int]], foreground: int
) -> None:
    """If no mask has both the foreground and 255, then 255 may be another tool's foreground."""
    held = [set(by_value.values()) for by_value in numbers]
    if not any({foreground, UNKNOWN} <= values for values in held):
        white = next(mask for mask, values in zip(masks, held, strict=True) if UNKNOWN in values)
        raise UserError(
            f"{white.path} holds {UNKNOWN} and other masks hold {foreground}, but none holds both, "
            f"so {UNKNOWN} may be that class or unknown. Save all masks with the same values."
        )


def _class_numbers(masks: Sequence[MaskFile], warn: Warn) -> list[dict[int, int]] | None:
    """For each mask, the class number of each value. None if the classes are colours."""
    coloured = [mask for mask in masks if not _looks_grey(mask)]
    if not coloured:
        return [{v: colour // _GREY_STEP for v, colour in mask.colours.items()} for mask in masks]
    if all(mask.kind != "rgb" for mask in masks):
        if _palettes_agree([mask for mask in masks if mask.kind == "palette"]):
            return [{value: value for value in mask.colours} for mask in masks]
        warn("The masks' palettes differ, so their colours are the classes, not their indices.")
    # An image optimiser saves a colour mask as grey if it can, so known greys are let through.
    known = {0, _WHITE} | {colour for mask in coloured for colour in mask.colours.values()}
    for mask in masks:
        if not known.issuperset(mask.colours.values()) and mask.kind == "grey":
            raise UserError(
                f"{mask.path} holds class numbers, and {coloured[0].path} holds colours. "
                "Save all masks in one way."
            )
    return None


def _looks_grey(mask: MaskFile) -> bool:
    """Whether each value shows as a grey of its own, whose level can then be the class number."""
    colours = set(mask.colours.values())
    return len(colours) == len(mask.colours) and not any(c % _GREY_STEP for c in colours)


def _palettes_agree(masks: Sequence[MaskFile]) -> bool:
    """Whether an index means the same in every file. An image optimiser renumbers each file."""
    entries = {entry for mask in masks for entry in mask.colours.items()}
    return len(entries) == len({index for index, _ in entries})
