"""The structure tensor, which the Lucas-Kanade step and the variational refinement share."""

from torch import Tensor


def structure_tensor(gx: Tensor, gy: Tensor, gt: Tensor) -> list[Tensor]:
    """The spatio-temporal structure tensor at each pixel, before any weighting or window.

    The flow update (du, dv) that best keeps the brightness constant solves
    [[xx, xy], [xy, yy]] (du, dv) = -(xt, yt).

    Args:
        gx: (B, C, H, W), the image's derivative along x, per pixel.
        gy: (B, C, H, W), its derivative along y.
        gt: (B, C, H, W), the warped second image minus the first.

    Returns:
        The products xx, xy, yy, xt and yt, each averaged over the channels to (B, 1, H, W).
    """
    factors = [(gx, gx), (gx, gy), (gy, gy), (gx, gt), (gy, gt)]
    return [(a * b).mean(1, keepdim=True) for a, b in factors]
