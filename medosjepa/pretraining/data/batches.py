"""One pretraining batch, drawn from the shuffle buffer and augmented on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from medosjepa.compute.augment import flow_crops, photometric_noise
from medosjepa.compute.ops import resize, sample_at
from medosjepa.compute.rng import BatchRNG
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.pretraining.data.content_frames import ContentFrames
from medosjepa.pretraining.data.shuffle_buffer import ShuffleBuffer
from medosjepa.pretraining.data.views import WholeFrames, content_views, whole_frames
from medosjepa.synthetic.layered_pairs import scene_pairs
from medosjepa.synthetic.warped_pairs import KnownPairs, known_pairs

_LINKS = 5  # short flows in the chain between the two frames of a long pair
_LINK_SIDE = 40  # of the images on which those are found, in pixels
_LONG_PAIR_SCALE = 0.8  # the least side of its crop, as a share of the frame's, to hold a jump


class MotionBatch(NamedTuple):
    """The flow batch: R real pairs, used in both directions, and K pairs with known flow.

    The images are in the order real first, real second, known first, known second. Flow i runs
    from image i to image `target_index[i]`, so the first 2 R flows are real and the last K known.
    """

    images: Tensor  # (2 R + 2 K, 3, S, S): the network's input, with photometric noise
    target_index: Tensor  # (2 R + K,)
    real: Tensor  # (2 R, 3, S, S): the real images without that noise, for the photometric loss
    masks: Tensor  # (2 R + K, 1, S, S): 1 where a flow's source image shows the scene
    truth: Tensor  # (K, 2, S, S): the known flow, in pixels
    visible: Tensor  # (K, 1, S, S): 1 where a known pair's second image shows the first's pixel
    # With long pairs, (R, links + 1, 3, s, s): small frames from each real first to its second.
    between: Tensor | None = None
    is_long: Tensor | None = None  # (R, 1, 1, 1): 1 for a long pair, else 0


class PretrainBatch(NamedTuple):
    """The inputs of the two objectives. One whose loss has no weight is None."""

    motion: MotionBatch | None
    # With `data.views=random`, (2 N, 3, V, V): the first crop of each of N frames, then the second.
    views: Tensor | None = None
    frames: WholeFrames | None = None  # with `data.views=salient`
    drop_path: Tensor | None = None  # (N, 2, blocks, 2): each view's factors on the ViT's branches


def draw_batch(
    buffer: ShuffleBuffer,
    batch_rng: BatchRNG,
    config: PretrainConfig,
    content_frames: ContentFrames | None,
) -> PretrainBatch:
    """This rank's part of one step's batch. An objective that has no weight costs nothing.

    Args:
        content_frames: None unless `config.uses_whole_frames`.
    """
    draw_motion = _generated_motion_batch if config.data.generated else _video_motion_batch
    motion = draw_motion(buffer, batch_rng, config) if config.loss.flow else None
    if not config.has_content_batch:
        return PretrainBatch(motion)
    count = config.content_frames // batch_rng.dist_ctx.world_size
    views = frames = None
    if content_frames:
        frames = whole_frames(batch_rng, content_frames.draw(batch_rng, count), config)
    else:
        small = buffer.small_frames(batch_rng, count)
        views = content_views(batch_rng, small, config.data.view_size)
    drop_path = _drop_path_factors(batch_rng, count, config) if config.drop_path else None
    return PretrainBatch(motion, views, frames, drop_path)


def _drop_path_factors(batch_rng: BatchRNG, count: int, config: PretrainConfig) -> Tensor:
    """Stochastic depth's factors: 0 for a skipped branch, and else 1 over its chance to be kept."""
    depth = config.model.depth
    kept_share = 1 - torch.linspace(0, config.drop_path, depth, device=batch_rng.device)[:, None]
    return (batch_rng.uniform(0, 1, count, 2, depth, 2) < kept_share) / kept_share


def _video_motion_batch(
    buffer: ShuffleBuffer, batch_rng: BatchRNG, config: PretrainConfig
) -> MotionBatch:
    """Real pairs cropped from clips, and known pairs made by warping single frames."""
    size = config.crop_size
    world_size = batch_rng.dist_ctx.world_size
    num_real = config.real_pairs // world_size
    num_known = config.known_pairs // world_size
    data = config.data

    between = is_long = None
    if data.long_share:
        spans = buffer.spans(batch_rng, num_real, data.long_share, _LINKS)
        is_long = spans.is_long
        side = spans.masks.shape[-1]
        crops = flow_crops(batch_rng, num_real, side, size, _LONG_PAIR_SCALE * is_long)
        cropped = sample_at(spans.frames.flatten(1, 2), crops.positions())
        real = [cropped[:, :3], cropped[:, -3:]]
        between = resize(cropped, [min(_LINK_SIDE, size)] * 2).unflatten(1, (-1, 3))
        masks = spans.masks
    else:
        pairs = buffer.pairs(batch_rng, num_real)
        crops = flow_crops(batch_rng, num_real, pairs.first.shape[-1], size)
        real = [sample_at(frames, crops.positions()) for frames in (pairs.first, pairs.second)]
        masks = pairs.masks
    real_masks = (sample_at(masks, crops.positions()) > 0.5).float()

    backgrounds = buffer.frames(batch_rng, num_known)
    foregrounds = buffer.frames(batch_rng, num_known)
    known = known_pairs(batch_rng, backgrounds, foregrounds, size, data.max_jump, data.jump_share)

    inputs = [photometric_noise(batch_rng, images) for images in (*real, known.first, known.second)]
    return _motion_batch(inputs, real, real_masks, known)._replace(between=between, is_long=is_long)


def _generated_motion_batch(
    buffer: ShuffleBuffer, batch_rng: BatchRNG, config: PretrainConfig
) -> MotionBatch:
    """Generated scenes. Some stand in for real pairs, so the self-supervised terms train too."""
    world_size = batch_rng.dist_ctx.world_size
    count = config.samples_per_step // world_size
    scenes = scene_pairs(
        batch_rng,
        lambda: buffer.frames(batch_rng, count).images,
        count,
        config.crop_size,
        config.data.max_jump,
        config.data.jump_share,
    )
    # The stand-ins are the first pairs of each shard, so they are the same at any world size.
    num_shards = config.num_shards // world_size
    real_per_shard = config.real_pairs // world_size // num_shards

    def of_each_shard(rows: slice) -> KnownPairs:
        by_shard = (tensor.unflatten(0, (num_shards, -1)) for tensor in scenes)
        return KnownPairs(*(tensor[:, rows].flatten(0, 1) for tensor in by_shard))

    stand_ins = of_each_shard(slice(real_per_shard))
    known = of_each_shard(slice(real_per_shard, None))
    real = [stand_ins.first, stand_ins.second]
    return _motion_batch([*real, known.first, known.second], real, stand_ins.mask, known)


def _motion_batch(
    inputs: list[Tensor], real: list[Tensor], real_masks: Tensor, known: KnownPairs
) -> MotionBatch:
    num_real = len(real_masks)
    num_known = len(known.flow)
    source_index = torch.arange(2 * num_real + num_known, device=real_masks.device)
    real_targets = source_index[: 2 * num_real].roll(num_real)
    known_targets = source_index[2 * num_real :] + num_known
    return MotionBatch(
        images=torch.cat(inputs),
        target_index=torch.cat([real_targets, known_targets]),
        real=torch.cat(real),
        masks=torch.cat([real_masks, real_masks, known.mask]),
        truth=known.flow,
        visible=known.visible,
    )
