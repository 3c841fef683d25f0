"""The frames that a Python program holds in memory."""

import math
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.video.frames import Frame, resize_pixels

Frames = np.ndarray | Sequence[np.ndarray]  # RGB uint8: (H, W, 3), or N of those


def as_array(inputs: object) -> np.ndarray | None:
    """The checked frames in an array or a list of arrays, or None for paths."""
    if not isinstance(inputs, np.ndarray):
        listed: Sequence[Any] = inputs if isinstance(inputs, list | tuple) else [inputs]
        if all(isinstance(each, str | os.PathLike) for each in listed):
            return None
        if not all(isinstance(each, np.ndarray) for each in listed):
            raise UserError(
                "Give paths, a NumPy array or a list of either. np.asarray converts a picture."
            )
        if len({each.shape for each in listed}) > 1:
            raise UserError(
                "The frames differ in size. Give those of each size in a call of their own."
            )
        inputs = np.stack(listed)
    is_rgb = inputs.dtype == np.uint8 and inputs.ndim in (3, 4) and inputs.shape[-1] == 3
    if not is_rgb or not inputs.size:
        raise UserError(
            f"Frames must be RGB uint8, shaped (H, W, 3) or (N, H, W, 3), and these are "
            f"{inputs.dtype}, {inputs.shape}."
        )
    return inputs


def frames_of(array: np.ndarray, fps: float | None) -> Iterator[Frame]:
    """The frames of `as_array`'s result. Without a rate they are unrelated, and have no time."""
    for number, pixels in enumerate(array if array.ndim == 4 else array[None]):
        resized = partial(resize_pixels, np.ascontiguousarray(pixels))
        yield Frame(number, number / fps if fps else math.nan, pixels.shape[1::-1], resized)
