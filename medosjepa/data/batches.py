"""One pretraining batch, drawn from the pool."""

from dataclasses import dataclass

import torch
from torch import Tensor

from medosjepa.config import PretrainConfig
from medosjepa.data.augment import content_views, disturb, flow_windows
from medosjepa.data.known_motion import known_pairs
from medosjepa.data.pool import ClipPool
from medosjepa.data.randomness import Dice
from medosjepa.ops import sample_at


@dataclass(frozen=True)
class MotionBatch:
    """R real pairs, followed both ways, and K pairs with known motion, followed one way.

    Pictures are ordered real first, real second, known first, known second. Flow i runs from
    picture i to picture partners[i], so the first 2 R flows are real and the last K are known.
    """

    seen: Tensor  # (2 R + 2 K, 3, S, S), disturbed: what the network gets
    partners: Tensor  # (2 R + K,)
    real: Tensor  # (2 R, 3, S, S), undisturbed: what the photometric loss gets
    masks: Tensor  # (2 R + K, 1, S, S)
    truth: Tensor  # (K, 2, S, S)


@dataclass(frozen=True)
class PretrainBatch:
    motion: MotionBatch | None
    views: Tensor | None  # (2 N, 3, V, V): one view of each of N frames, then the other


def draw_batch(pool: ClipPool, dice: Dice, config: PretrainConfig) -> PretrainBatch:
    """A part whose loss has no weight is left out, and costs nothing."""
    motion = _motion_batch(pool, dice, config) if config.loss.flow else None
    if not config.loss.content:
        return PretrainBatch(motion, None)
    frames = pool.small_frames(dice, config.content_frames)
    return PretrainBatch(motion, content_views(dice, frames, config.data.view_size))


def _motion_batch(pool: ClipPool, dice: Dice, config: PretrainConfig) -> MotionBatch:
    size, reals, knowns = config.crop_size, config.real_pairs, config.known_pairs
    pairs = pool.pairs(dice, reals)
    positions = flow_windows(dice, reals, pairs.first.shape[-1], size).positions()
    real = torch.cat([sample_at(pairs.first, positions), sample_at(pairs.second, positions)])
    real_masks = (sample_at(pairs.masks, positions) > 0.5).float()
    known = known_pairs(dice, *pool.frames(dice, knowns), size, config.data.max_jump)
    index = torch.arange(2 * reals + knowns, device=dice.device)
    return MotionBatch(
        seen=disturb(dice, torch.cat([real, known.first, known.second])),
        partners=torch.cat([index[: 2 * reals].roll(reals), index[2 * reals :] + knowns]),
        real=real,
        masks=torch.cat([real_masks, real_masks, known.mask]),
        truth=known.flow,
    )
