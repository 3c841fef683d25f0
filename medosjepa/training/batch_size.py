"""A batch size that several ranks can share."""

from collections.abc import Callable, Collection
from typing import TypeVar

from medosjepa.core.errors import UserError
from medosjepa.core.settings.config import TrainingConfig

Config = TypeVar("Config", bound=TrainingConfig)


def fit_batch_to_world_size(
    config: Config, world_size: int, fixed_keys: Collection[str], note: Callable[[str], None]
) -> Config:
    """`config` with a batch that gives every rank the same mix of samples.

    If its batch size does not, the next larger one that does is used. That is an error instead if
    `fixed_keys`, the settings that must not be changed, includes `batch_size`.
    """
    if config.num_shards % world_size == 0:
        return config
    sizes = range(config.batch_size, config.batch_size + 1000 * world_size)
    larger = config.first_divisible_batch_size(sizes, world_size)
    problem = f"A batch of {config.batch_size} cannot be cut into {world_size} equal shares"
    if larger is None:
        raise UserError(f"{problem}. Use rounder settings.")
    if "batch_size" in fixed_keys:
        raise UserError(
            f"{problem}. Use --batch-size {larger}. A run that has begun keeps its batch size, "
            f"and goes on with any number of processes that divides {config.num_shards}."
        )
    note(f"{problem}, so the batch size is {larger}.")
    return config.model_copy(update={"batch_size": larger})
