"""Global matching: each patch of one image against every patch of the other.

As in GMFlow (Xu et al., CVPR 2022), motion of any length is found in one step. Nothing here has
weights, so the matches are as good as the ViT's tokens, and those of any ViT will do.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from medosjepa.compute.ops import per_axis, pixel_grid, sample_at
from medosjepa.mcjepa.flow.own_motion import scene_mask

_SHARPNESS = 20  # the softmax's inverse temperature, on cosines
_MIN_TAP_DEPTH = 4  # tokens after fewer blocks change with the light, much as pixels do
_PLAIN_SIMILARITY = 0.6  # between patches of plain tissue
_MAX_BLACK_SHARE = 0.5  # of a patch whose match starts the flow


def token_similarity(taps: Sequence[Tensor], depths: Sequence[int], target_index: Tensor) -> Tensor:
    """The cosines between all patches of each pair, averaged over the deeper taps.

    Args:
        taps: each (B, h, w, width), the shallowest first.
        depths: the number of blocks before each tap.
        target_index: (N,). Pair i runs from image i to image `target_index[i]`.

    Returns:
        (N, h * w, h, w): for each patch of the first image, a map over the second.
    """
    min_depth = min(_MIN_TAP_DEPTH, depths[-1])
    deep = {depth: tap for depth, tap in zip(depths, taps, strict=True) if depth >= min_depth}
    count = len(target_index)
    rows = torch.stack([torch.arange(count, device=target_index.device), target_index], 1)
    tokens = torch.stack(list(deep.values()), 1).float()
    tokens = F.layer_norm(tokens, tokens.shape[-1:]).flatten(2, 3)
    # (N, taps, width, 2, patches), for the two images of each pair
    pairs = tokens.index_select(0, rows.flatten()).unflatten(0, (count, 2)).permute(0, 2, 4, 1, 3)
    # What the whole pair shares, such as the patient and the lamp, tells no patches apart.
    pairs = F.layer_norm(pairs, pairs.shape[-2:], eps=1e-6)
    # F.normalize's backward pass would go over the tokens nearly twice as often.
    unit = pairs * ((pairs * pairs).sum(2, keepdim=True) + 1e-24).rsqrt()
    first, second = unit.flatten(1, 2).unbind(2)
    return ((first.mT @ second).float() / len(deep)).unflatten(2, taps[0].shape[1:3])


def match_log_probabilities(similarity: Tensor) -> Tensor:
    """For each patch of the first image, a distribution over the second, in `similarity`'s shape.

    A patch that others match better is less likely, as in LoFTR's dual softmax (Sun et al., 2021).
    """
    logits = _SHARPNESS * similarity.flatten(2)
    return logits.log_softmax(1).log_softmax(2).view_as(similarity)


def matched_flow(similarity: Tensor) -> Tensor:
    """The flow to each patch's best match, (N, 2, h, w) in patches.

    A soft arg-max over the 3x3 patches around the best gives fractions of a patch. Over the whole
    image it would land between two instruments that look alike.
    """
    rows, columns = similarity.shape[2:]
    grid = pixel_grid(rows, columns, similarity.device)
    best = match_log_probabilities(similarity.detach()).flatten(2).argmax(2, keepdim=True)
    dx, dy = pixel_grid(3, 3, similarity.device)[0].flatten(1).long() - 1
    x = best % columns + dx
    y = best // columns + dy
    is_inside = (x >= 0) & (x < columns) & (y >= 0) & (y < rows)
    near = similarity.flatten(2).gather(2, (y * columns + x) * is_inside)
    weights = (_SHARPNESS / 2 * near).masked_fill(~is_inside, -math.inf).softmax(2)
    places = torch.stack([(weights * x).sum(2), (weights * y).sum(2)], 1)
    return places.unflatten(2, (rows, columns)) - grid


def without_black_matches(flow: Tensor, images: Tensor) -> Tensor:
    """`matched_flow` with its median, the camera's motion, on the black patches of (N, 3, H, W).

    One black corner of a scope's view matches any other as well as itself, and no pixel there
    would lead the refiner back.
    """
    camera = flow.flatten(2).median(2).values[..., None, None]
    scene = F.adaptive_avg_pool2d(scene_mask(images), (flow.shape[2], flow.shape[3]))
    return torch.where(scene < 1 - _MAX_BLACK_SHARE, camera, flow)


def read_maps(maps: Tensor, patches: Tensor, flows: Tensor, scale: Tensor | None = None) -> Tensor:
    """Read the maps of some patches at the places to which flows would carry those patches.

    Args:
        maps: (N, h * w, h, w), in the layout of `token_similarity`.
        patches: (1, 2, H, W), the column and the row of a patch of the first image.
        flows: (N, K, 2, H, W), in patches, or else in units of `scale`, (2, 1, 1), patches.

    Returns:
        (N, K, H, W), interpolated bilinearly. A place beyond the image reads its edge.
    """
    rows, columns = maps.shape[2:]
    places = patches + flows if scale is None else torch.addcmul(patches, flows, scale)
    # The maps are stacked into one tall image, so that one call samples them all.
    index = patches[:, 0].add(patches[:, 1], alpha=columns)
    places[:, :, 1].clamp_(0, rows - 1).add_(index, alpha=rows)
    values = sample_at(maps.flatten(1, 2)[:, None], places.flatten(3).transpose(1, 2))
    return values.view(places[:, :, 0].shape)


class Guide(NamedTuple):
    """What the ViT tells the refiner, on a grid of H x W pixels."""

    shortfalls: Tensor | None  # (N, h * w, h, w): each similarity less the best one of its patch
    patches: Tensor  # (1, 2, H, W): the column and the row of each pixel's patch
    patches_per_pixel: Tensor  # (2, 1, 1), along x and y
    flow: Tensor  # (N, 2, H, W): the match of each pixel's patch, in the grid's pixels
    # (N, 3, H, W): how good that match is, how far another patch outbids it, and the grid's scale
    context: Tensor

    @classmethod
    def of(cls, similarity: Tensor) -> "Guide":
        """The guide on the patch grid itself, from `token_similarity`."""
        rows, columns = similarity.shape[2:]
        fixed = similarity.detach()  # only the flow has a gradient
        scores = fixed.flatten(2)
        best, match = scores.max(2)
        # Hidden tissue can only match other patches' places. A moved instrument has its own.
        outbid = scores.amax(1).gather(1, match) - best
        context = torch.stack([4 * best - 2, 8 * outbid, torch.zeros_like(best)], 1)
        return cls(
            shortfalls=fixed - best[..., None, None],
            patches=pixel_grid(rows, columns, similarity.device),
            patches_per_pixel=similarity.new_ones(2, 1, 1),
            flow=matched_flow(similarity),
            context=context.unflatten(2, (rows, columns)),
        )

    @classmethod
    def without_tokens(cls, flow: Tensor) -> "Guide":
        """A guide that proposes `flow`, (N, 2, h, w), and supports every flow equally."""
        count, _, rows, columns = flow.shape
        context = flow.new_zeros(count, 3, rows, columns)
        context[:, 0].fill_(4 * _PLAIN_SIMILARITY - 2)
        patches = pixel_grid(rows, columns, flow.device)
        return cls(None, patches, flow.new_ones(2, 1, 1), flow, context)

    def on_level(self, size: Sequence[int]) -> "Guide":
        """This guide of the patch grid, on a finer grid of `size`."""
        rows, columns = self.flow.shape[2:]
        scale = per_axis(columns / size[1], rows / size[0], self.flow.device)
        context = enlarged(self.context, size)
        context[:, 2].fill_(min(math.log2(size[0] / rows), 3) / 2 - 1)
        flow = enlarged(self.flow, size) / scale
        return Guide(self.shortfalls, enlarged(self.patches, size), scale, flow, context)

    def on_rows(self, rows: slice) -> "Guide":
        """This guide, for a strip of its grid."""
        patches, flow, context = (
            each[:, :, rows] for each in (self.patches, self.flow, self.context)
        )
        return self._replace(patches=patches, flow=flow, context=context)

    def support(self, flows: Tensor) -> Tensor:
        """How well the tokens agree with K flows, (N, K, 2, H, W): (N, K, H, W), and 0 at best."""
        if self.shortfalls is None:
            return torch.zeros_like(flows[:, :, 0])
        return read_maps(self.shortfalls, self.patches, flows, self.patches_per_pixel)


def enlarged(values: Tensor, size: Sequence[int]) -> Tensor:
    """Each patch's values on all its pixels. A blend of two patches' flows would suit neither."""
    return F.interpolate(values, tuple(size), mode="nearest-exact")
