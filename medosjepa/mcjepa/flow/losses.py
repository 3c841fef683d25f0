"""The flow losses of pretraining, as pure functions.

In the paper's section 2.1, L_photo is `charbonnier_loss` with `census_loss`, L_smooth is
`smoothness_loss`, and L_bwd is `consistency_loss`. Each loss is a scalar: the mean over the pixels
where its `mask` is 1.
"""

import torch
from torch import Tensor

from medosjepa.compute.ops import magnitude, masked_mean, pixel_grid, shifted, warp
from medosjepa.mcjepa.flow.matching import match_log_probabilities, read_maps

# Offsets (dx, dy), in pixels, of the neighbours that the census transform compares a pixel with.
_CENSUS_NEIGHBOURS = [(1, 0), (0, 1), (1, 1), (1, -1), (3, 0), (0, 3), (-2, 2), (-2, -2)]
_CHARBONNIER_WEIGHT = 3  # in the photometric loss, beside the census loss
_POWER_OFFSET = 0.25  # pixels. It bounds the gradient of a power of the error near zero


def photometric_loss(first: Tensor, warped: Tensor, mask: Tensor) -> Tensor:
    """The paper's L_photo: the census loss, plus a Charbonnier loss on the colours.

    Args:
        first: (B, 3, H, W), the first image, RGB in [0, 1].
        warped: (B, 3, H, W), the second image, warped onto the first.
        mask: (B, 1, H, W).
    """
    census = census_loss(first, warped, mask)
    return census + _CHARBONNIER_WEIGHT * charbonnier_loss(first, warped, mask)


def _census_transform(images: Tensor) -> Tensor:
    """The soft sign of each neighbour's difference in grey level, (B, neighbours, H, W)."""
    grey = images.mean(1, keepdim=True) * 255
    differences = torch.cat(shifted(grey, _CENSUS_NEIGHBOURS), 1) - grey
    return differences * (0.81 + differences.square()).rsqrt()


def charbonnier_loss(first: Tensor, warped: Tensor, mask: Tensor) -> Tensor:
    """Photometric loss with the Charbonnier penalty, a smooth form of the absolute difference.

    Args:
        first: (B, 3, H, W), the first image, RGB in [0, 1].
        warped: (B, 3, H, W), the second image, warped onto the first.
        mask: (B, 1, H, W).

    Returns:
        The mean difference in colour, on the images' scale.
    """
    distance = ((first - warped).square() + 1e-6).sqrt().mean(1, keepdim=True)
    return masked_mean(distance, mask)


def census_loss(first: Tensor, warped: Tensor, mask: Tensor) -> Tensor:
    """Photometric loss on the census transform (Meister, Hur and Roth, AAAI 2018).

    It compares which neighbours are brighter, so a change of lighting costs next to nothing.

    Args:
        first: (B, 3, H, W), the first image, RGB in [0, 1].
        warped: (B, 3, H, W), the second image, warped onto the first.
        mask: (B, 1, H, W).

    Returns:
        The mean robust penalty on the soft Hamming distance, between 0 and about 1.
    """
    squared = (_census_transform(first) - _census_transform(warped)).square()
    hamming_distance = (squared / (0.1 + squared)).mean(1, keepdim=True)
    return masked_mean((hamming_distance + 1e-3) ** 0.4, mask)


def smoothness_loss(images: Tensor, flow: Tensor, mask: Tensor) -> Tensor:
    """First-order, edge-aware smoothness: the flow may change where the image has an edge.

    Args:
        images: (B, 3, H, W), the images that the flow starts from, RGB in [0, 1].
        flow: (B, 2, H, W), in pixels.
        mask: (B, 1, H, W).

    Returns:
        The weighted mean difference between the flows of adjacent pixels, in pixels.
    """
    terms = []
    for axis in (2, 3):
        edge_weights = torch.exp(-50 * images.diff(dim=axis).abs().mean(1, keepdim=True))
        flow_gradient = magnitude(flow.diff(dim=axis), softness=0.01)
        cropped_mask = mask.narrow(axis, 1, mask.shape[axis] - 1)
        terms.append(masked_mean(edge_weights * flow_gradient, cropped_mask))
    return (terms[0] + terms[1]) / 2


def consistency_loss(forward: Tensor, backward: Tensor, mask: Tensor) -> Tensor:
    """Forward-backward consistency loss.

    Args:
        forward: (B, 2, H, W), the flow from the first image to the second, in pixels.
        backward: (B, 2, H, W), the flow the other way.
        mask: (B, 1, H, W), on the first image.

    Returns:
        The mean distance from its start, in pixels, of a pixel that follows both flows in turn.
    """
    round_trip = forward + warp(backward, forward)
    return masked_mean(magnitude(round_trip, softness=0.1), mask)


@torch.no_grad()
def non_occluded_mask(forward: Tensor, backward: Tensor) -> Tensor:
    """Occlusion test by forward-backward consistency (Sundaram, Brox and Keutzer, ECCV 2010).

    Args:
        forward: (B, 2, H, W), the flow from the first image to the second, in pixels.
        backward: (B, 2, H, W), the flow the other way.

    Returns:
        (B, 1, H, W), 1 where a pixel returns near its start, and 0 where it counts as occluded.
    """
    return returns_to_start(forward, warp(backward, forward))


def returns_to_start(forward: Tensor, warped_backward: Tensor) -> Tensor:
    """`non_occluded_mask` of any part of an image, given the backward flow at its destinations."""
    tolerance = 0.01 * (magnitude(forward) ** 2 + magnitude(warped_backward) ** 2) + 0.5
    return (magnitude(forward + warped_backward) ** 2 <= tolerance).float()


def end_point_loss(
    flow: Tensor, truth: Tensor, mask: Tensor, relative: bool = False, power: float = 1.0
) -> Tensor:
    """Supervised loss on the end-point error.

    Args:
        flow: (B, 2, H, W), the estimate, in the pixels of its own grid.
        truth: (B, 2, H, W), the true flow on that grid.
        mask: (B, 1, H, W).
        relative: Weight each pair by the inverse of its mean error. Halving a pair's error is
            then worth about the same, however large that error is.
        power: Below 1, large errors count for less, as in PWC-Net's fine-tuning.

    Returns:
        The mean error, in the grid's pixels.
    """
    errors = magnitude(flow - truth, softness=0.02)
    if power != 1:
        errors = ((errors + _POWER_OFFSET) ** power - _POWER_OFFSET**power) / power
    if relative:
        totals = (errors.detach() * mask).sum((1, 2, 3), keepdim=True)
        counts = mask.sum((1, 2, 3), keepdim=True)
        pair_errors = totals / counts.clamp_min(1e-3)
        mask = mask / (pair_errors + 0.1)
    return masked_mean(errors, mask)


def matching_loss(similarity: Tensor, truth: Tensor, mask: Tensor) -> Tensor:
    """The cross-entropy of global matching, with each true match shared among its four patches.

    Args:
        similarity: (B, h * w, h, w), from `token_similarity`.
        truth: (B, 2, h, w), the true flow in patches.
        mask: (B, 1, h, w).
    """
    patches = pixel_grid(truth.shape[2], truth.shape[3], truth.device)
    log_probabilities = read_maps(match_log_probabilities(similarity), patches, truth[:, None])
    return masked_mean(-log_probabilities, mask)


def feature_prediction_loss(first: Tensor, second: Tensor, flow: Tensor, mask: Tensor) -> Tensor:
    """Prediction in feature space: the second frame's features, warped, predict the first's.

    Args:
        first: (B, C, h, w), features of the first frame.
        second: (B, C, h, w), features of the second frame.
        flow: (B, 2, h, w), in cells of the features' grid.
        mask: (B, 1, h, w).

    Returns:
        The mean squared error.
    """
    prediction = warp(second, flow)
    return masked_mean((first - prediction).square().mean(1, keepdim=True), mask)
