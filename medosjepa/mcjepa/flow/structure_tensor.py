"""The structure tensor, which the Lucas-Kanade step and the variational refinement share."""

import torch
from torch import Tensor

from medosjepa.compute.ops import shifted


def structure_tensor(first: Tensor, warped: Tensor, scale: Tensor | None = None) -> Tensor:
    """The spatio-temporal structure tensor at each pixel, before any weighting or window.

    The flow update (du, dv) that best keeps the brightness constant solves
    [[xx, xy], [xy, yy]] (du, dv) = -(xt, yt).

    Args:
        first: (B, C, H, W), the first image.
        warped: (B, C, H, W), the second image, warped onto the first.
        scale: (B, 1, H, W), a factor on both.

    Returns:
        (B, 6, H, W): xx, yy, tt, xy, xt and yt, the channels' mean products of the derivatives.
    """
    # The spatial ones are central differences of the two images' mean, hence the division by 4.
    summed, change = (first + warped) / 4, warped - first
    if scale is not None:
        summed, change = summed * scale, change * scale
    left, right, up, down = shifted(summed, [(-1, 0), (1, 0), (0, -1), (0, 1)])
    derivatives = torch.stack([right - left, down - up, change], 1)
    x, y, t = derivatives.split(1, 1)
    products = [derivatives * derivatives, x * y, derivatives[:, :2] * t]
    return torch.cat([each.mean(2) for each in products], 1)
