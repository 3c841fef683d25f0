"""Masks of the frames that a Python program holds in memory."""

import math

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.segmenter.masks import Still, steady_masks
from medosjepa.segmenter.model import Segmenter


def masks_of_array(segmenter: Segmenter, frames: np.ndarray, fps: float | None) -> np.ndarray:
    """The classes' values, (H, W) for a frame (H, W, 3), or (N, H, W) for (N, H, W, 3).

    Args:
        frames: RGB uint8.
        fps: Their rate, if they are a video's. Without it each is judged alone.
    """
    if (
        frames.dtype != np.uint8
        or frames.ndim not in (3, 4)
        or frames.shape[-1] != 3
        or not frames.size
    ):
        raise UserError(
            f"Frames must be RGB uint8, shaped (H, W, 3) or (N, H, W, 3), and these are "
            f"{frames.dtype}, {frames.shape}."
        )
    height, width = frames.shape[-3:-1]
    stills = (
        Still(np.ascontiguousarray(frame), (width, height), number / fps if fps else math.nan)
        for number, frame in enumerate(frames.reshape(-1, height, width, 3))
    )
    values = np.array(segmenter.classes.values, np.uint8)
    masks = [values[mask] for mask in steady_masks(segmenter, stills)]
    return np.stack(masks).reshape(frames.shape[:-1])
