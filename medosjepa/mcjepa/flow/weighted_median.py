"""Weighted median filtering of flow, after Sun, Roth and Black (CVPR 2010).

It sharpens motion boundaries, where pixels are occluded and no match can decide. The least
confident pixels take the median flow of confident neighbours that have a similar colour.

That takes a bad match for an occlusion. Over a long gap, what moves also turns and so matches
badly, and the filter would wear it away. Such pairs are left as they are.
"""

import torch
from torch import Tensor

from medosjepa.compute.cpu_threads import in_pieces
from medosjepa.compute.ops import box_blur, in_bounds_mask, magnitude, pixel_grid, shifted, warp

_MIN_MOVING_CONFIDENCE = 0.5  # a pair's mean confidence, weighted by motion, for any filtering
_MAX_FILTERED_FRACTION = 0.15  # of an image's pixels, which bounds the time
_CONFIDENCE_THRESHOLD = 0.5  # only pixels below it are filtered
_RESIDUAL_SCALE = 0.015  # colour difference after warping that halves the confidence
_FLOW_GRADIENT_SCALE = 0.3  # flow gradient that halves the confidence, in pixels per pixel
_COLOUR_SCALE = 0.02  # colour difference that divides a neighbour's weight by e
_WINDOW_SIDE = 9  # neighbours along each side of the window
_WINDOW_DILATION = 3  # pixels between those neighbours
_MEDIAN_ITERATIONS = 4  # of Weiszfeld's algorithm
_CHUNK_PIXELS = 2048  # that a CPU filters at a time, within its cache


def weighted_median_filter(
    first: Tensor, second: Tensor, flow: Tensor, always: bool = False
) -> Tensor:
    """Weighted median filter on the pixels of a flow that match badly or lie on a motion boundary.

    Args:
        first: (B, 3, H, W), the first image, RGB in [0, 1].
        second: (B, 3, H, W), the second image.
        flow: (B, 2, H, W), in pixels.
        always: filter even a pair whose moving parts match badly.

    Returns:
        (B, 2, H, W), the flow with those pixels replaced.
    """
    confidence = _confidence(first, second, flow)
    if not always:
        lengths = magnitude(flow)
        margins = ((confidence - _MIN_MOVING_CONFIDENCE) * lengths).sum((1, 2, 3), keepdim=True)
        confidence = torch.where(margins > 0, confidence, 1)
    return torch.stack(list(map(_filter_one, first, flow, confidence)))


@torch.no_grad()
def _confidence(first: Tensor, second: Tensor, flow: Tensor) -> Tensor:
    """(B, 1, H, W), near 1 where the flow is smooth and matches well, and falling towards 0."""
    difference = first - warp(second, flow)
    # A small offset over a wide window comes from the lighting, so it does not count.
    difference = difference - box_blur(difference, 15).clamp(-0.03, 0.03)
    # A pixel that leaves the image has no match, so its residual says nothing about its flow.
    residual = box_blur(difference.abs().mean(1, keepdim=True), 3) * in_bounds_mask(flow)
    left, right, up, down = shifted(flow, [(-1, 0), (1, 0), (0, -1), (0, 1)])
    flow_gradient = (magnitude(right - left) + magnitude(down - up)) / 2
    residual_penalty = 1 + (residual / _RESIDUAL_SCALE) ** 2
    gradient_penalty = 1 + (flow_gradient / _FLOW_GRADIENT_SCALE) ** 2
    return 1 / (residual_penalty * gradient_penalty)


def _filter_one(image: Tensor, flow: Tensor, confidence: Tensor) -> Tensor:
    """Filter one flow, (2, H, W), given its image, (3, H, W), and confidence, (1, H, W)."""
    height, width = flow.shape[-2:]
    confidence = confidence.flatten()
    pixels = torch.cat([image.flatten(1), flow.flatten(1), confidence[None]])
    window = pixel_grid(_WINDOW_SIDE, _WINDOW_SIDE, flow.device)[0].flatten(1).long()
    dx, dy = (window - _WINDOW_SIDE // 2) * _WINDOW_DILATION

    def medians(centres: Tensor) -> Tensor:
        rows = (centres // width + dy).clamp_(0, height - 1)
        columns = (centres % width + dx).clamp_(0, width - 1)
        neighbours = columns.add_(rows, alpha=width).view(1, -1).expand(len(pixels), -1)
        around = pixels.gather(1, neighbours).view(len(pixels), *rows.shape)
        colours, vectors, confidences = around.split([3, 2, 1])
        own = len(dx) // 2  # the pixel itself, which gets extra weight
        colour_distances = (colours - colours[..., own, None]).abs().mean(0)
        weights = confidences[0] ** 2 * torch.exp(colour_distances / -_COLOUR_SCALE)
        weights[:, own] += confidences[0, :, own]
        is_doubtful = confidences[:, :, own] < _CONFIDENCE_THRESHOLD
        return torch.where(is_doubtful, _geometric_median(vectors, weights), vectors[..., own])

    max_filtered = int(_MAX_FILTERED_FRACTION * len(confidence))
    lowest, indices = confidence.topk(max_filtered, largest=False, sorted=False)
    if flow.is_cuda:  # leaving out the confident pixels would wait for their count
        filtered = medians(indices[:, None])
    else:
        indices = indices[lowest < _CONFIDENCE_THRESHOLD].sort().values
        filtered = in_pieces(lambda rows: medians(indices[rows, None]).T, indices, _CHUNK_PIXELS).T
    return flow.flatten(1).index_copy(1, indices, filtered).view_as(flow)


def _geometric_median(vectors: Tensor, weights: Tensor) -> Tensor:
    """Weiszfeld's algorithm: N medians, (2, N), of K vectors each, (2, N, K), weighted (N, K)."""
    reweighted = weights
    for _ in range(_MEDIAN_ITERATIONS):
        median = (vectors * reweighted).sum(2, keepdim=True) / reweighted.sum(1, keepdim=True)
        reweighted = weights * ((vectors - median).square().sum(0) + 0.01).rsqrt()
    return (vectors * reweighted).sum(2) / reweighted.sum(1)
