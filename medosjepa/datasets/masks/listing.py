"""What a format's reader returns: the pictures, and how to get each one's mask."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from medosjepa.datasets.episode import Warn
from medosjepa.datasets.masks.classes import Classes
from medosjepa.datasets.masks.mask_files import MaskFile
from medosjepa.video.frames import Size


class Sample(NamedTuple):
    """A picture and its mask, which is not decoded yet."""

    image: Path
    file: Path  # that holds the mask
    # It takes the upright picture's (width, height). No lambda, so that a worker can be sent it.
    decode: Callable[[Size], Image.Image]
    patient: str = ""  # if the format tells it


class Listing(NamedTuple):
    samples: list[Sample]
    classify: Callable[[Sequence[MaskFile], Warn], Classes]  # takes the masks that were decoded
