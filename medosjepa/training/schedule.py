"""Learning-rate schedules, as functions of a run's progress from 0 to 1."""

import math
from typing import NamedTuple

from medosjepa.core.settings.config import TrainingConfig

_MIN_RATE_FACTOR = 0.01  # of the peak rate: where the warm-up starts and the cosine ends


class LRSchedule(NamedTuple):
    """One parameter's schedule. Its warm-up and decay fill the run from `start` to the end."""

    peak: float  # the learning rate at the end of the warm-up
    start: float = 0.0  # the fraction of the run before which the learning rate is 0
    is_muon: bool = False  # whether Muon updates the parameter, in place of AdamW

    def at(self, progress: float, warmup: float) -> float:
        """The learning rate at `progress`. `warmup` is a fraction of this schedule's length."""
        return self.peak * rate_factor((progress - self.start) / (1 - self.start), warmup)


def layer_of(name: str, depth: int) -> int:
    """The layer of a ViT parameter: 0 for the embeddings, and 1 to `depth` for the blocks.

    The final norm counts as part of the last block.
    """
    module, *rest = name.partition("encoder.vit.")[2].split(".")
    if module == "blocks":
        return int(rest[0]) + 1
    return depth if module == "norm" else 0


def layerwise_decay(name: str, depth: int, decay: float) -> float:
    """Layer-wise learning-rate decay, as in ELECTRA (Clark et al., ICLR 2020).

    Returns:
        The factor on the learning rate of the ViT's parameter `name`. It is 1 in the last of the
        `depth` blocks, and is multiplied by `decay` for each layer nearer the input.
    """
    return decay ** (depth - layer_of(name, depth))


def progress_of(config: TrainingConfig, step: int, seconds: float) -> float:
    """The fraction of the run that is done: by steps if they are set, or else by training time."""
    if config.steps is not None:
        return step / config.steps if config.steps else 1.0
    assert config.max_minutes is not None
    return seconds / (60 * config.max_minutes)


def rate_factor(progress: float, warmup: float) -> float:
    """The factor on the peak learning rate: a linear warm-up to 1, then cosine decay."""
    if progress < 0:
        return 0.0
    if progress < warmup:
        return max(progress / warmup, _MIN_RATE_FACTOR)
    decayed = min((progress - warmup) / (1 - warmup), 1)
    return _MIN_RATE_FACTOR + (1 - _MIN_RATE_FACTOR) * (1 + math.cos(math.pi * decayed)) / 2
