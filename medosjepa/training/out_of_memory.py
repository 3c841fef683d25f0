"""An error with a remedy, for a GPU that runs out of memory during a run."""

from collections.abc import Callable
from typing import TypeVar

import torch

from medosjepa.compute.distributed import current_dist_context
from medosjepa.core.errors import TrainingError
from medosjepa.core.settings.config import TrainingConfig

Result = TypeVar("Result")


def explain_out_of_memory(
    train: Callable[[], Result], config: TrainingConfig, device: torch.device
) -> Result:
    """Call `train`, and turn running out of memory into an error that names a remedy."""
    try:
        return train()
    except torch.OutOfMemoryError:
        pass  # we raise outside this block, as a chained error would keep the run's tensors alive
    world_size = current_dist_context().world_size
    # The advice is to halve the batch at least, but to leave each rank two samples.
    sizes = range(config.batch_size // 2, 2 * world_size - 1, -1)
    if smaller := config.first_divisible_batch_size(sizes, world_size):
        remedy = f"--batch-size {smaller} should fit"
    else:
        remedy = "Free the device, or use a smaller --preset"
    raise TrainingError(
        f"{device} ran out of memory at batch size {config.batch_size}. {remedy}. The last "
        "checkpoint is whole; --set recompute=true may let it go on at its own batch size."
    )
