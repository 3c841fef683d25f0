"""What to tell a user whose GPU ran out of memory."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from medosjepa.config import PretrainConfig, TrainingConfig
from medosjepa.data.batches import random_batch
from medosjepa.devices import uses_bfloat16
from medosjepa.distributed import current_team
from medosjepa.errors import TrainingError
from medosjepa.models.mcjepa import MCJEPA
from medosjepa.training.pretraining_objective import pretraining_losses

Result = TypeVar("Result")
_TRIAL_BATCH = 4
_USABLE_SHARE = 0.75  # the rest is for the pool of clips, scoring, and gaps between blocks
_BYTES_A_WEIGHT = 16  # itself, its gradient and AdamW's two averages


def explaining_memory(
    train: Callable[[], Result], config: TrainingConfig, device: torch.device
) -> Result:
    try:
        return train()
    except torch.OutOfMemoryError:
        pass  # the error holds the run's tensors, so nothing is measured until it is gone
    gc.collect()
    processes = current_team().size
    smaller = config.batch_size // processes // 2
    if isinstance(config, PretrainConfig) and device.type == "cuda":
        smaller = min(_batch_that_fits(config, device), 3 * config.batch_size // processes // 4)
    sizes = range(processes * (smaller // 8 * 8 or smaller), 2 * processes - 1, -processes)
    trials = (config.model_copy(update={"batch_size": size}) for size in sizes)
    if fitting := next((trial for trial in trials if trial.lanes % processes == 0), None):
        remedy = f"--batch-size {fitting.batch_size} should fit"
    else:
        remedy = "Free the device, or use a smaller --preset"
    raise TrainingError(
        f"{device} ran out of memory at batch size {config.batch_size}. {remedy}. The last "
        "checkpoint is whole; --set recompute=true may let it go on at its own batch size."
    )


def _batch_that_fits(config: PretrainConfig, device: torch.device) -> int:
    """From what the forward pass of a small batch keeps."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    free = min(free, int(total * torch.cuda.get_per_process_memory_fraction(device)))
    kept = []
    try:
        model = MCJEPA(config.model).to(device)
        model.encoder.recompute = config.recompute
        for size in (_TRIAL_BATCH, 2 * _TRIAL_BATCH):
            trial = config.model_copy(update={"batch_size": size})
            with torch.autocast("cuda", torch.bfloat16, uses_bfloat16(device, config.precision)):
                terms = pretraining_losses(model, random_batch(trial, device), trial, 0)
            kept.append(torch.cuda.memory_allocated(device))
            del terms
    except torch.OutOfMemoryError:
        return 0
    room = _USABLE_SHARE * free - _BYTES_A_WEIGHT * sum(p.numel() for p in model.parameters())
    return int(room * _TRIAL_BATCH / (kept[1] - kept[0]))
