"""Colour coding of flow with the Middlebury wheel (Baker et al., IJCV 2011)."""

import numpy as np

from medosjepa.core.indices import row_strips
from medosjepa.motion.files import FlowField
from medosjepa.video.frames import Pixels

# Red, yellow, green, cyan, blue, magenta and red again, and their positions among the 55 hues.
_HUES = np.array([[1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 1, 1], [0, 0, 1], [1, 0, 1], [1, 0, 0]])
_HUE_POSITIONS = np.cumsum([0, 15, 6, 4, 11, 13, 6])
_MIN_SCALE = 1.0  # pixels; at a smaller scale, a still scene's noise would fill the image


def colour_scale(flow: FlowField) -> float:
    """The magnitude to draw at full saturation, in pixels, for a flow of shape (H, W, 2).

    It is a high percentile and not the maximum, so that a few outliers do not wash out the rest.
    """
    magnitudes = np.nan_to_num(np.hypot(flow[..., 0], flow[..., 1]), copy=False)
    return max(float(np.percentile(magnitudes, 99.5, overwrite_input=True)), _MIN_SCALE)


def flow_colours(flow: FlowField, scale: float) -> Pixels:
    """The colour-coded flow: hue shows its direction, and saturation its magnitude.

    Args:
        flow: (H, W, 2), in pixels, NaN where unknown.
        scale: The magnitude that gets full saturation, in pixels. Longer flow is drawn darker.

    Returns:
        (H, W, 3), RGB uint8. Still is white, right red, down yellow, left light blue, up violet,
        and unknown black.
    """
    return np.vstack([_colours(flow[rows], scale) for rows in row_strips(*flow.shape[:2])])


def _colours(flow: FlowField, scale: float) -> Pixels:
    dx, dy = np.nan_to_num(flow).transpose(2, 0, 1)
    position = np.arctan2(dy, dx) % (2 * np.pi) * (54 / (2 * np.pi))
    hue = np.stack([np.interp(position, _HUE_POSITIONS, channel) for channel in _HUES.T], -1)
    saturation = (np.hypot(dx, dy) / scale)[..., None]
    # Middlebury's code darkens in one step, which draws blotches on even motion at the scale.
    brightness = (2 - saturation).clip(0.75, 1)
    colours = brightness * (1 - saturation.clip(max=1) * (1 - hue))
    known = np.isfinite(flow).all(-1, keepdims=True)
    return np.rint(255 * colours * known).astype(np.uint8)
