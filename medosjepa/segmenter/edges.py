"""Moving a mask's outline onto the picture's edges, by the guided filter.

Patch tokens say what is there, but a patch is wider than an instrument's jaw. Within a small
window, colour tells the two sides of an outline apart. See He, Sun and Tang (ECCV 2010), and for
fitting at a lower resolution He and Sun (arXiv:1505.00996).
"""

import torch
from torch import Tensor

from medosjepa.compute.ops import resize

_BLACK_LEVEL = 0.03  # added before the logarithm, so that the noise in dark pixels stays small
_BRIGHTNESS_WEIGHT = 0.6  # light and shade make edges within an object too
_RIDGE = 1e-3  # colour differences of less than about its root are no edge


def log_colours(images: Tensor) -> Tensor:
    """Brightness and two colour ratios, whose differences do not depend on the lamp's strength.

    Args:
        images: (B, 3, H, W), RGB in [0, 1].

    Returns:
        (B, 3, H, W), logarithms.
    """
    red, green, blue = (images + _BLACK_LEVEL).log().unbind(1)
    brightness = (red + green + blue) * (_BRIGHTNESS_WEIGHT / 3)
    return torch.stack([brightness, red - green, green - blue], 1)


def guided_filter(images: Tensor, maps: Tensor, radius: int) -> Tensor:
    """The maps as a linear function of the picture's colours, fitted in every window.

    Args:
        images: (B, 3, H, W), RGB in [0, 1].
        maps: (B, K, h, w), such as each class's probability.
        radius: Of the window, in the maps' pixels.

    Returns:
        (B, K, H, W), in float32. If the maps sum to 1, so do these.
    """
    with torch.autocast(images.device.type, enabled=False):
        height, width = maps.shape[-2:]
        down, across = (_window_means(side, radius, maps.device) for side in (height, width))

        def mean(values: Tensor) -> Tensor:
            return down @ values @ across.T

        colours = log_colours(images.float())
        guide = resize(colours, (height, width))
        maps = maps.float()
        guide_mean = mean(guide)
        maps_mean = mean(maps)
        # The covariances are (B, 3, 3, h, w) and (B, K, 3, h, w).
        within = mean(_outer(guide, guide)) - _outer(guide_mean, guide_mean)
        within = within + _RIDGE * torch.eye(3, device=maps.device)[..., None, None]
        between = mean(_outer(maps, guide)) - _outer(maps_mean, guide_mean)
        slopes = (between[:, :, None] * _inverse(within)[:, None]).sum(3)
        offsets = maps_mean - (slopes * guide_mean[:, None]).sum(2)
        size = images.shape[-2:]
        slopes = resize(mean(slopes).flatten(1, 2), size).unflatten(1, (-1, 3))
        return (slopes * colours[:, None]).sum(2) + resize(mean(offsets), size)


def _window_means(side: int, radius: int, device: torch.device) -> Tensor:
    """A (side, side) matrix that averages each place's window. A product is the quickest blur."""
    places = torch.arange(side, device=device)
    inside = ((places[:, None] - places).abs() <= radius).float()
    return inside / inside.sum(1, keepdim=True)


def _outer(first: Tensor, second: Tensor) -> Tensor:
    return first[:, :, None] * second[:, None]


def _inverse(matrices: Tensor) -> Tensor:
    """The inverses of symmetric (B, 3, 3, h, w) matrices, in operations that ONNX has."""
    after, last = matrices.roll(-1, 1), matrices.roll(-2, 1)
    cofactors = after.roll(-1, 2) * last.roll(-2, 2) - after.roll(-2, 2) * last.roll(-1, 2)
    return cofactors / (matrices[:, :1] * cofactors[:, :1]).sum(2, keepdim=True)
