"""Own motion: what is left of a flow field when the camera's motion is taken out."""

import torch
from torch import Tensor

from medosjepa.compute.ops import magnitude, pixel_grid, resize, resize_flow

_FIT_ITERATIONS = 6
_RESIDUAL_FLOOR = 0.003  # of the image's width. Smaller residuals all count as fitting well
_SUMMARY_WIDTH = 160  # pixels, at which a flow is summarised
_DARKEST_SCENE = 0.08  # of a pixel's brightest channel. The scope's still surround is darker
# A pixel moves by itself from this speed on, in image widths a second, and from this many pixels.
_MIN_OWN_SPEED = 0.02
_MIN_OWN_PIXELS = 0.5


def own_motion(flow: Tensor, mask: Tensor) -> Tensor:
    """The length of the flow less the camera's.

    Args:
        flow: (B, 2, H, W), in pixels.
        mask: (B, 1, H, W), 1 on the scene.

    Returns:
        (B, 1, H, W), in pixels, and 0 outside the mask.
    """
    return magnitude(fit_camera(flow, mask)[1]) * mask


def scene_mask(images: Tensor) -> Tensor:
    """(B, 1, H, W), 0 where (B, 3, H, W) in [0, 1] is as dark as a scope's surround, else 1."""
    return (images.amax(1, keepdim=True) > _DARKEST_SCENE).float()


def motion_summary(images: Tensor, flow: Tensor, seconds: float) -> dict[str, Tensor]:
    """The camera's motion and the instruments' own, as the (B,) columns that docs/files.md lists.

    Args:
        images: (B, 3, H, W), the frames that the flow starts from, RGB in [0, 1].
        flow: (B, 2, H, W), in pixels.
        seconds: the time between a pair's frames.
    """
    height, width = flow.shape[-2:]
    shrink = max(width / _SUMMARY_WIDTH, 1)
    size = [max(round(side / shrink), 1) for side in (height, width)]
    scene = scene_mask(resize(images, size))
    camera, own = fit_camera(resize_flow(flow, size), scene)
    own = own * shrink
    (xx, xy), (yx, yy) = (camera[:, :, :2] / size[1]).permute(1, 2, 0)  # the flow's Jacobian
    # The fit's origin lies half a width from the left edge, and as far from the top.
    centre = [-0.5 / size[1], (size[0] - 1) / 2 / size[1] - 0.5]
    shift = (camera[:, :, 0] * centre[0] + camera[:, :, 1] * centre[1] + camera[:, :, 2]) * shrink
    lengths = magnitude(own)
    moves = scene * (lengths > max(_MIN_OWN_SPEED * width * seconds, _MIN_OWN_PIXELS))
    area = moves.sum((2, 3))
    means = (torch.cat([own, lengths], 1) * moves).sum((2, 3)) / area.clamp(min=1)
    return {
        "camera_dx": shift[:, 0],
        "camera_dy": shift[:, 1],
        "camera_zoom": ((1 + xx) * (1 + yy) - xy * yx).abs().sqrt(),
        "camera_roll": torch.atan2(yx - xy, 2 + xx + yy).rad2deg(),
        "own_share": (area / scene.sum((2, 3)).clamp(min=1))[:, 0],
        **dict(zip(("own_dx", "own_dy", "own_distance"), means.T, strict=True)),
    }


def fit_camera(flow: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """A robust affine fit to the flow, (B, 2, 3), and the flow less that, (B, 2, H, W).

    The fit minimises the sum of the residuals' lengths by iteratively reweighted least squares, so
    it follows the tissue as long as that fills most of the picture.
    """
    height, width = flow.shape[-2:]
    places = pixel_grid(height, width, flow.device).flatten(2) / width - 0.5
    design = torch.cat([places, torch.ones_like(places[:, :1])], 1)  # (1, 3, pixels)
    vectors = flow.float().flatten(2)
    inside = mask.flatten(2)
    weights = inside
    with torch.autocast(flow.device.type, enabled=False):
        for _ in range(_FIT_ITERATIONS):
            weighted = (design * weights).mT
            camera = (vectors @ weighted) @ _inverse(design @ weighted)
            residuals = vectors - camera @ design
            weights = inside / (magnitude(residuals) + _RESIDUAL_FLOOR * width)
    return camera, residuals.view_as(flow)


def _inverse(matrices: Tensor) -> Tensor:
    """The inverses of symmetric (B, 3, 3) matrices. Unlike torch's, this never waits for a GPU."""
    # An empty mask gives a matrix of zeros.
    rows = matrices + 1e-2 * torch.eye(3, device=matrices.device)
    cofactors = torch.linalg.cross(rows.roll(-1, 1), rows.roll(-2, 1))
    determinants = (rows[:, 0] * cofactors[:, 0]).sum(1)
    return cofactors / determinants[:, None, None]
