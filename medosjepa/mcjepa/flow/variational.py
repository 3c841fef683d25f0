"""Variational refinement of a network's flow, in the manner of Brox et al. (ECCV 2004).

The network finds which motion belongs where. Minimising a photometric and a smoothness energy on
the pair itself then settles the last tenth of a pixel, and spreads the flow further across smooth
tissue than the network sees. The constants were chosen on generated pairs.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from medosjepa.compute.ops import box_blur, destinations, in_bounds_mask, sample_at, shifted
from medosjepa.mcjepa.flow.structure_tensor import structure_tensor

_SMOOTHNESS = 3.0  # weight of the smoothness term, where the photometric term has 1
_DAMPING = 0.05  # weight of ||update||^2, which holds the result near the incoming flow
_RESIDUAL_SCALE = 0.1  # residual that halves a pixel's weight, as a fraction of the local contrast
_FLOW_EDGE_SCALE = 0.05  # difference of two neighbours' flows that halves their coupling, in pixels
_VARIANCE_FLOOR = 1e-3  # added to the local variance, so that fainter detail is not amplified
_SOLVER_ITERATIONS = 10  # of conjugate gradients


def variational_refine(first: Tensor, second: Tensor, flow: Tensor) -> Tensor:
    """One step of iteratively reweighted least squares on the energy, linearised at `flow`.

    Args:
        first: (B, 3, H, W), the first image, RGB in [0, 1].
        second: (B, 3, H, W), the second image.
        flow: (B, 2, H, W), in pixels.

    Returns:
        (B, 2, H, W), the refined flow.
    """
    xx, xy, yy, xt, yt = _photometric_term(first, second, flow)
    data_diagonal = torch.cat([xx, yy], 1) + _DAMPING
    vertical = _smoothness_weights(flow, axis=2)
    horizontal = _smoothness_weights(flow, axis=3)

    def laplacian(field: Tensor) -> Tensor:
        """The weighted sum of (neighbour - pixel) over each pixel's four neighbours."""
        along_y = F.pad(vertical * field.diff(dim=2), [0, 0, 1, 1]).diff(dim=2)
        along_x = F.pad(horizontal * field.diff(dim=3), [1, 1]).diff(dim=3)
        return along_y + along_x

    def apply_matrix(update: Tensor) -> Tensor:
        # The flip swaps dx and dy, which the structure tensor's off-diagonal entry couples.
        return data_diagonal * update + xy * update.flip(1) - laplacian(update)

    # The matrix's diagonal also holds the weights that tie a pixel to its four neighbours.
    padded_vertical = F.pad(vertical, [0, 0, 1, 1])
    padded_horizontal = F.pad(horizontal, [1, 1])
    diagonal = data_diagonal + padded_vertical[:, :, 1:] + padded_vertical[:, :, :-1]
    diagonal = diagonal + padded_horizontal[..., 1:] + padded_horizontal[..., :-1]
    right_side = laplacian(flow) - torch.cat([xt, yt], 1)
    return flow + _conjugate_gradients(apply_matrix, diagonal, right_side)


def _photometric_term(first: Tensor, second: Tensor, flow: Tensor) -> list[Tensor]:
    """The structure tensor of the contrast-normalised pair, with poor matches weighted down."""
    first = first - box_blur(first, 5)
    second = second - box_blur(second, 5)
    scale = (box_blur(first.square().mean(1, keepdim=True), 5) + _VARIANCE_FLOOR).rsqrt()
    # Bilinear sampling would bias the flow towards whole pixels.
    warped = sample_at(second, destinations(flow), "bicubic")

    # These are central differences of the two images' mean, hence the division by 4.
    summed = (first + warped) * scale / 4
    left, right, up, down = shifted(summed, [(-1, 0), (1, 0), (0, -1), (0, 1)])
    gx = right - left
    gy = down - up
    gt = (warped - first) * scale

    squared_residual = box_blur(gt.square().mean(1, keepdim=True), 3)
    weights = in_bounds_mask(flow) / (1 + squared_residual / _RESIDUAL_SCALE**2)
    return [weights * product for product in structure_tensor(gx, gy, gt)]


def _smoothness_weights(flow: Tensor, axis: int) -> Tensor:
    """The coupling of adjacent pixels along an axis. It is weak across a motion boundary."""
    squared_difference = flow.diff(dim=axis).square().sum(1, keepdim=True)
    return _SMOOTHNESS / (1 + squared_difference / _FLOW_EDGE_SCALE**2)


def _conjugate_gradients(
    apply_matrix: Callable[[Tensor], Tensor], diagonal: Tensor, right_side: Tensor
) -> Tensor:
    """A few iterations of Jacobi-preconditioned conjugate gradients, on one system a pair."""

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum((1, 2, 3), keepdim=True) + 1e-12

    solution = torch.zeros_like(right_side)
    residual = right_side
    direction = residual / diagonal
    squared_norm = dot(residual, direction)
    for _ in range(_SOLVER_ITERATIONS):
        product = apply_matrix(direction)
        step_size = squared_norm / dot(direction, product)
        solution = solution + step_size * direction
        residual = residual - step_size * product
        preconditioned = residual / diagonal
        previous_squared_norm = squared_norm
        squared_norm = dot(residual, preconditioned)
        direction = preconditioned + squared_norm / previous_squared_norm * direction
    return solution
