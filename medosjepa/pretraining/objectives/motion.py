"""The motion objective: the losses that train the flow head and the refiner.

Real pairs give the paper's photometric, smoothness and backward-consistency terms. Pairs with
known motion, and long real pairs with a chained truth, add an end-point error and a loss on global
matching. All pairs add a loss on the warped features.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from medosjepa.compute.ops import in_bounds_mask, resize, resize_flow, warp
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.flow.losses import (
    charbonnier_loss,
    consistency_loss,
    end_point_loss,
    feature_prediction_loss,
    matching_loss,
    non_occluded_mask,
    photometric_loss,
    smoothness_loss,
)
from medosjepa.mcjepa.flow.own_motion import own_motion
from medosjepa.mcjepa.model import MCJEPA, Motion
from medosjepa.mcjepa.vicreg import variance_covariance_losses
from medosjepa.pretraining.data.batches import MotionBatch
from medosjepa.pretraining.objectives.long_pairs import chained_truth

# Crops up to this side, in pixels, are refined at full resolution, and larger ones at half. The
# refiner has the same weights at every level, so it can train without its costliest one.
_MAX_FULL_RESOLUTION_SIDE = 64
_JUMP_FRACTION = 0.05  # of the image's side: own motion past this is a jump
_LEVEL_MEAN_WEIGHT = 0.5  # of the mean error over all levels, which is added to the last one's
_PATCH_GRID_COLOUR_WEIGHT = 10  # of the Charbonnier loss, which still pulls from afar


def motion_terms(
    model: MCJEPA, batch: MotionBatch, config: PretrainConfig, progress: float
) -> dict[str, Tensor]:
    """Estimate the batch's flow, and compute every term of the flow loss.

    Args:
        progress: the fraction of the run that is done, which turns the occlusion masks on.

    Returns:
        Scalar terms, without their weights.
    """
    refiner = config.refiner
    side = batch.images.shape[-1]
    stride = refiner.finest_stride or (1 if side <= _MAX_FULL_RESOLUTION_SIDE else 2)
    finest_pixels = (side // stride) ** 2

    def iterations(pixels: int) -> int:
        # The finest level runs once, because it costs most.
        return refiner.repeats if pixels < finest_pixels else 1

    taps = model.encoder(batch.images).taps
    motion = model.motion(batch.images, batch.target_index, stride, iterations, taps)
    mask_occlusion = progress >= config.loss.occlusion_start
    terms = _real_pair_terms(
        motion.refined_flows[-1], motion.patch_flows[-1], batch, mask_occlusion
    )
    terms |= _supervised_terms(model, motion, batch, config)
    if config.loss.feature_prediction or config.loss.feature_spread:
        terms |= _feature_terms(motion, batch)
    return terms


def _real_pair_terms(
    refined_flow: Tensor, patch_flow: Tensor, batch: MotionBatch, mask_occlusion: bool
) -> dict[str, Tensor]:
    """The self-supervised terms, on the real pairs in both directions."""
    count = len(batch.real)
    first = batch.real
    # Rolling by half of the batch swaps the two directions of each pair.
    second = first.roll(count // 2, 0)
    scene_mask = batch.masks[:count]
    flow = resize_flow(refined_flow[:count], first.shape[-2:])
    reverse_flow = flow.roll(count // 2, 0)
    with torch.no_grad():
        mask = scene_mask * in_bounds_mask(flow) * (warp(scene_mask, flow) > 0.5)
        # Early in a run the two flows disagree everywhere, so this would mask the whole image.
        if mask_occlusion:
            mask = mask * non_occluded_mask(flow, reverse_flow)
    warped = warp(second, flow)
    # Flow on the patch grid cannot follow fine detail, so its loss is taken at quarter size.
    small = [side // 4 for side in first.shape[-2:]]
    patch_warped = warp(resize(second, small), resize_flow(patch_flow[:count], small))
    patch_error = charbonnier_loss(resize(first, small), patch_warped, resize(mask, small))
    return {
        "photometric": photometric_loss(first, warped, mask),
        "photometric_patch_grid": _PATCH_GRID_COLOUR_WEIGHT * patch_error,
        "smoothness": smoothness_loss(first, flow, scene_mask),
        # The paper calls forward-backward consistency its backward loss.
        "backward": consistency_loss(flow, reverse_flow, mask),
    }


def _supervised_terms(
    model: MCJEPA, motion: Motion, batch: MotionBatch, config: PretrainConfig
) -> dict[str, Tensor]:
    """The end-point errors at every level and the matching loss, wherever there is a truth."""
    refiner = config.refiner
    real = slice(len(batch.real))
    known = slice(len(batch.real), None)
    # Where a pixel leaves the image or is hidden, its flow can only be guessed. It counts for less.
    # What jumps covers few pixels, and a network that is in doubt would leave it behind.
    side = batch.truth.shape[-1]
    jumps = own_motion(batch.truth, batch.masks[known]) > _JUMP_FRACTION * side
    in_view = torch.where(jumps, config.loss.jumping, 1.0)
    in_view = torch.where(batch.visible > 0, in_view, config.loss.occluded)
    mask = batch.masks[known] * torch.where(in_bounds_mask(batch.truth) > 0, in_view, 0.1)
    terms = {
        "known_motion": _multiscale_loss(
            motion.refined_flows,
            known,
            batch.truth,
            mask,
            refiner.relative_error,
            refiner.error_power,
        ),
        "known_motion_patch_grid": _multiscale_loss(
            motion.patch_flows, known, batch.truth, mask, power=refiner.error_power
        ),
    }
    truths = [(known, batch.truth, batch.masks[known] * batch.visible)]
    if batch.between is not None and batch.is_long is not None and config.loss.chained_motion:
        truth, mask = chained_truth(model, batch.between)
        mask = mask * resize(batch.masks[real], mask.shape[-2:]) * batch.is_long.repeat(2, 1, 1, 1)
        truths.append((real, truth, mask))
        # A level that is finer than the chain would learn its blur.
        side = max(truth.shape[-1], motion.refined_flows[0].shape[-1])
        coarse = [flow for flow in motion.refined_flows if flow.shape[-1] <= side]
        chained_loss = partial(
            _multiscale_loss, rows=real, truth=truth, mask=mask, power=refiner.error_power
        )
        terms["chained_motion"] = chained_loss(coarse)
        terms["chained_motion_patch_grid"] = chained_loss(motion.patch_flows)
    if motion.similarity is not None:
        grid = motion.similarity.shape[2:]
        losses = []
        for rows, truth, mask in truths:
            # A patch on an outline holds two motions, and their mean is no match at all.
            at_centres = F.interpolate(torch.cat([truth, mask], 1), grid, mode="nearest-exact")
            flow, is_known = at_centres.split(2, 1)
            in_patches = flow * (grid[1] / truth.shape[-1])
            losses.append(matching_loss(motion.similarity[rows], in_patches, is_known))
        terms["matching"] = torch.stack(losses).mean()
    return terms


def _multiscale_loss(
    flows: list[Tensor],
    rows: slice,
    truth: Tensor,
    mask: Tensor,
    relative: bool = False,
    power: float = 1.0,
) -> Tensor:
    """The last flow's `end_point_loss` on these rows of the batch, and a share of them all."""
    sizes = {flow.shape[-2:] for flow in flows}
    truths = {size: resize_flow(truth, size) for size in sizes}
    masks = {size: resize(mask, size) for size in sizes}
    errors = []
    for flow in flows:
        size = flow.shape[-2:]
        errors.append(end_point_loss(flow[rows], truths[size], masks[size], relative, power))
    return errors[-1] + _LEVEL_MEAN_WEIGHT * torch.stack(errors).mean()


def _feature_terms(motion: Motion, batch: MotionBatch) -> dict[str, Tensor]:
    """Prediction in representation space, averaged over the taps.

    The target's features are warped by the true flow where it is known, and by the refined flow
    elsewhere. VICReg's variance and covariance terms keep the features from collapsing.
    """
    grid_size = motion.features[0].shape[-2:]
    num_flows = len(batch.target_index)
    estimated = motion.refined_flows[-1][: len(batch.real)].detach()
    flow = torch.cat([resize_flow(estimated, grid_size), resize_flow(batch.truth, grid_size)])
    mask = resize(batch.masks, grid_size) * in_bounds_mask(flow)
    levels = []
    for features in motion.features:
        second = features.index_select(0, batch.target_index)
        prediction = feature_prediction_loss(features[:num_flows], second, flow, mask)
        tokens = features.permute(0, 2, 3, 1).flatten(0, 2)
        variance, covariance = variance_covariance_losses(tokens)
        levels.append(torch.stack([prediction, variance, covariance]))
    names = ["feature_prediction", "feature_variance", "feature_covariance"]
    return dict(zip(names, torch.stack(levels).mean(0), strict=True))
