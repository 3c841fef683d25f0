"""Variational refinement of a network's flow, in the manner of Brox et al. (ECCV 2004).

The network finds which motion belongs where. Minimising a photometric and a smoothness energy on
the pair itself then settles the last tenth of a pixel, and spreads the flow further across smooth
tissue than the network sees. The constants were chosen on generated pairs.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from medosjepa.compute.ops import box_blur, destinations, inside_image, sample_at, shifted
from medosjepa.mcjepa.flow.structure_tensor import structure_tensor

_SMOOTHNESS = 3.0  # weight of the smoothness term, where the photometric term has 1
_DAMPING = 0.05  # weight of ||update||^2, which holds the result near the incoming flow
_RESIDUAL_SCALE = 0.1  # residual that halves a pixel's weight, as a fraction of the local contrast
_FLOW_EDGE_SCALE = 0.05  # difference of two neighbours' flows that halves their coupling, in pixels
_VARIANCE_FLOOR = 1e-3  # added to the local variance, so that fainter detail is not amplified


def variational_refine(first: Tensor, second: Tensor, flow: Tensor, iterations: int = 10) -> Tensor:
    """One step of iteratively reweighted least squares on the energy, linearised at `flow`.

    Args:
        first: (B, 3, H, W), the first image, RGB in [0, 1].
        second: (B, 3, H, W), the second image.
        flow: (B, 2, H, W), in pixels.
        iterations: Of conjugate gradients.

    Returns:
        (B, 2, H, W), the refined flow.
    """
    squares, _, xy, changes = _photometric_term(first, second, flow).split([2, 1, 1, 2], 1)
    # The weights that tie a pixel to its neighbours above and below, and on the left and right.
    vertical = F.pad(_smoothness_weights(flow, axis=2), [0, 0, 1, 1])
    horizontal = F.pad(_smoothness_weights(flow, axis=3), [1, 1])
    ties = vertical[:, :, :-1], vertical[:, :, 1:], horizontal[..., :-1], horizontal[..., 1:]
    all_ties = ties[0] + ties[1] + ties[2] + ties[3]
    diagonal = squares + all_ties + _DAMPING

    def less_neighbours(values: Tensor, field: Tensor) -> Tensor:
        """`values`, less the weighted sum of each pixel's four neighbours in `field`."""
        neighbours = shifted(field, [(0, -1), (0, 1), (-1, 0), (1, 0)])
        for tie, neighbour in zip(ties, neighbours, strict=True):
            values = torch.addcmul(values, tie, neighbour, value=-1)
        return values

    def apply_matrix(update: Tensor) -> Tensor:
        # The flip swaps dx and dy, which the structure tensor's off-diagonal entry couples.
        return less_neighbours(torch.addcmul(diagonal * update, xy, update.flip(1)), update)

    right_side = -less_neighbours(torch.addcmul(changes, all_ties, flow), flow)
    return flow + _conjugate_gradients(apply_matrix, diagonal, right_side, iterations)


def _photometric_term(first: Tensor, second: Tensor, flow: Tensor) -> Tensor:
    """The structure tensor of the contrast-normalised pair, with poor matches weighted down."""
    first = first - box_blur(first, 5)
    second = second - box_blur(second, 5)
    scale = (box_blur(first.square().mean(1, keepdim=True), 5) + _VARIANCE_FLOOR).rsqrt()
    positions = destinations(flow)
    # Bilinear sampling would bias the flow towards whole pixels.
    products = structure_tensor(first, sample_at(second, positions, "bicubic"), scale)
    squared_residual = box_blur(products[:, 2:3], 3)
    in_bounds = inside_image(positions, *flow.shape[2:])
    return products * (in_bounds / (1 + squared_residual / _RESIDUAL_SCALE**2))


def _smoothness_weights(flow: Tensor, axis: int) -> Tensor:
    """The coupling of adjacent pixels along an axis. It is weak across a motion boundary."""
    squared_difference = flow.diff(dim=axis).square().sum(1, keepdim=True)
    return _SMOOTHNESS / (1 + squared_difference / _FLOW_EDGE_SCALE**2)


def _conjugate_gradients(
    apply_matrix: Callable[[Tensor], Tensor], diagonal: Tensor, right_side: Tensor, iterations: int
) -> Tensor:
    """A few iterations of Jacobi-preconditioned conjugate gradients, on one system a pair."""

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum((1, 2, 3), keepdim=True) + 1e-12

    solution = torch.zeros_like(right_side)
    residual = right_side
    direction = residual / diagonal
    squared_norm = dot(residual, direction)
    for remaining in reversed(range(iterations)):
        product = apply_matrix(direction)
        step_size = squared_norm / dot(direction, product)
        solution = torch.addcmul(solution, step_size, direction)
        if not remaining:
            break
        residual = torch.addcmul(residual, step_size, product, value=-1)
        preconditioned = residual / diagonal
        previous_squared_norm = squared_norm
        squared_norm = dot(residual, preconditioned)
        direction = torch.addcmul(preconditioned, squared_norm / previous_squared_norm, direction)
    return solution
