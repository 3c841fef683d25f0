"""The mask that `segment --from` is given: its classes, and the frame that it was drawn on."""

import re
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from medosjepa.core.errors import UserError
from medosjepa.core.model_card import MaskClasses
from medosjepa.core.storage.files import require_file
from medosjepa.datasets.masks.classes import found_classes
from medosjepa.datasets.masks.mask_files import as_indices, count_values, read_mask
from medosjepa.datasets.segmentation import BACKGROUND, UNKNOWN
from medosjepa.video.frames import Size

_MAX_SLIVERS = 2  # classes that are nowhere three pixels wide


class Drawn(NamedTuple):
    indices: np.ndarray  # (H, W) uint8, into the classes, or UNKNOWN
    classes: MaskClasses  # the first is the background


def frame_in_name(mask: Path, video: str) -> int | None:
    """The last number in a mask's name, leaving out the name of its `video`."""
    numbers = re.findall("[0-9]{1,15}", mask.stem.casefold().replace(video.casefold(), "", 1))
    return int(numbers[-1]) if numbers else None


def read_drawn(mask: Path | np.ndarray, size: Size) -> Drawn:
    """A mask for frames of `size`: a picture, or (H, W) values. 0 and black are the background."""
    if isinstance(mask, Path):
        require_file(mask, "a mask")
        name, image = mask, read_mask(mask, size)
    else:
        if mask.shape != size[::-1] or not np.isin(mask, range(256)).all():
            raise UserError(f"The mask must be {size[::-1]} whole numbers from 0 to 255, or bools.")
        name, image = Path("the mask"), Image.fromarray(mask.astype(np.uint8))
    counted = count_values(name, image)
    if len(counted.pixels) < 2:
        raise UserError(f"Nothing is marked in {name}: all of its pixels have one value.")
    names, values, (index_of,) = found_classes([counted], lambda _: None)
    indices = as_indices(image, index_of)
    if names[0] not in ("0", "#000000"):
        names, values = ["0", *names], values and [0, *values]
        indices += indices != UNKNOWN
    is_inner = cv2.morphologyEx(indices, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) == 0
    if len(np.setdiff1d(indices, indices[is_inner])) > _MAX_SLIVERS:
        raise UserError(
            f"{name} has soft edges, whose shades would be classes. Draw it with a hard pencil, "
            "in one colour for each thing."
        )
    values = values or list(range(len(names)))
    return Drawn(indices, MaskClasses(names=(BACKGROUND, *names[1:]), values=tuple(values)))
