"""How far a run has come, and the learning rate there."""

import math

from medosjepa.config import TrainingConfig

_FINAL_RATE = 0.01


def progress_of(config: TrainingConfig, step: int, seconds: float) -> float:
    """From 0 to 1: by steps if they are given, or else by training time."""
    if config.steps is not None:
        return step / config.steps if config.steps else 1.0
    assert config.max_minutes is not None
    return seconds / (60 * config.max_minutes)


def rate_factor(progress: float, warmup: float) -> float:
    """A linear warm-up to 1, then half a cosine down to nearly 0."""
    if progress < warmup:
        return max(progress / warmup, _FINAL_RATE)
    fallen = min((progress - warmup) / (1 - warmup), 1)
    return _FINAL_RATE + (1 - _FINAL_RATE) * (1 + math.cos(math.pi * fallen)) / 2
