"""Decoding a mask that is a picture, and counting its values."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from medosjepa.core.errors import UserError
from medosjepa.core.indices import run_bounds
from medosjepa.datasets.segmentation import UNKNOWN
from medosjepa.video.frames import Size, UnreadableSource
from medosjepa.video.images import open_image

MAX_CLASSES = 100
GREY_STEP = 0x010101  # colours are packed as 0xRRGGBB, so a grey of level v is v times this
SMOOTHED = "as after lossy compression or smooth resizing"
_REMEDY = "Export it again from the annotations, as a PNG with one value for each class."


@dataclass(frozen=True)
class MaskFile:
    """A mask's values: grey levels, palette indices or packed colours.

    What they mean depends on the format, and on the dataset's other masks.
    """

    path: Path
    kind: Literal["grey", "palette", "rgb"]
    pixels: dict[int, int]  # how many have each value
    colours: dict[int, int]  # the packed colour of each value


def read_mask(path: Path, size: Size) -> Image.Image:
    """An upright, opaque mask for an image of `size`, (width, height). A lossy file is refused."""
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
    if image.mode in ("LA", "RGBA"):
        if np.asarray(image.getchannel("A")).min() < 255:
            reason = "it has transparent pixels, which may be background or unknown"
            raise UnreadableSource(path, reason, "Give them a value, and save it without alpha.")
        image = image.convert(image.mode.removesuffix("A"))
    if image.mode not in ("1", "L", "P", "RGB", "I") and not image.mode.startswith("I;16"):
        raise UnreadableSource(path, f"its pixels are of the kind {image.mode}", _REMEDY)
    if image.size != size:  # it may be a crop, or another frame's
        raise UserError(
            f"{path} is {image.width}x{image.height}, and its image is {size[0]}x{size[1]}. "
            "If both show the same view, resize the mask by nearest neighbour."
        )
    return image.convert("L") if image.mode == "1" else image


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


def count_values(path: Path, image: Image.Image) -> MaskFile:
    """What a decoded mask holds. Too many values, or a negative one, are refused."""
    values, run_values, lengths = _runs(image)
    if len(values) > MAX_CLASSES + 1:
        reason = f"it has {len(values)} values, {SMOOTHED}, and the limit is {MAX_CLASSES}"
        raise UnreadableSource(path, reason, _REMEDY)
    if values[0] < 0:
        raise UnreadableSource(path, "it has negative values", f"Mark unknown pixels {UNKNOWN}.")
    pixels = dict(zip(values, map(int, np.bincount(run_values, lengths)), strict=True))
    if image.mode == "RGB":
        return MaskFile(path, "rgb", pixels, {value: value for value in values})
    if image.mode == "P":
        palette = _packed(np.reshape(image.getpalette() or [], (-1, 3))).tolist()
        palette += [0] * (256 - len(palette))  # an index beyond the palette shows as black
        return MaskFile(path, "palette", pixels, {index: palette[index] for index in values})
    return MaskFile(path, "grey", pixels, {value: value * GREY_STEP for value in values})


def as_indices(image: Image.Image, index_of: Mapping[int, int]) -> np.ndarray:
    """(H, W) uint8: a decoded mask with each value replaced by its class's index."""
    values, run_values, lengths = _runs(image)
    indices = np.array([index_of.get(value, UNKNOWN) for value in values], np.uint8)
    return indices[run_values].repeat(lengths).reshape(image.height, image.width)


def _runs(image: Image.Image) -> tuple[list[int], np.ndarray, np.ndarray]:
    """A mask's runs of one value, which are far fewer to sort than its pixels.

    Returns:
        The distinct values in order, each run's index into them, and each run's length.
    """
    pixels = np.asarray(image)
    flat = (_packed(pixels) if image.mode == "RGB" else pixels).ravel()
    starts, ends = run_bounds(flat)
    values, run_values = np.unique(flat[starts], return_inverse=True)
    return values.tolist(), run_values, ends - starts


def _packed(rgb: np.ndarray) -> np.ndarray:
    """(..., 3) channels as (...) numbers 0xRRGGBB."""
    rgb = rgb.astype(np.int32)
    return rgb[..., 0] << 16 | rgb[..., 1] << 8 | rgb[..., 2]
