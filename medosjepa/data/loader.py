"""From the training copies to a stream of batches on the device."""

import itertools
import math
import signal
import time
from collections.abc import Generator

import cv2
import torch
from torch.utils.data import DataLoader, Dataset

from medosjepa.config import PretrainConfig
from medosjepa.data.batches import PretrainBatch, draw_batch
from medosjepa.data.pool import ClipPool, Clips
from medosjepa.data.randomness import Dice
from medosjepa.data.sampling import Sampler
from medosjepa.devices import core_count
from medosjepa.distributed import current_team, processes_here
from medosjepa.errors import TrainingError, UserError

_POOL_BATCHES = 2
_READ_TIMEOUT_SECONDS = 300


def default_workers(device: torch.device) -> int:
    """On a CPU the model needs the cores more than the decoder does."""
    cores = core_count() // processes_here()
    return max(1, min(cores - 2, 14) if device.type == "cuda" else cores // 8)


class _Reads(Dataset[Clips | UserError]):
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def __getitem__(self, number: int) -> Clips | UserError:
        try:
            return self._sampler[number]
        except UserError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback


def _start_worker(_: int) -> None:
    cv2.setNumThreads(0)
    # Ctrl-C reaches the whole process group; the main process saves, then stops the workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def read_clips(
    sampler: Sampler, first: int, workers: int, pinned: bool = False
) -> Generator[Clips, None, None]:
    """Reads number `first`, `first` + 1 and so on, made ahead of time by the workers."""
    loader = DataLoader(
        _Reads(sampler),
        batch_size=None,
        sampler=itertools.count(first),
        num_workers=workers,
        worker_init_fn=_start_worker,
        pin_memory=pinned,
        timeout=_READ_TIMEOUT_SECONDS if workers else 0,
        generator=torch.Generator(),
    )
    try:
        for clips in loader:
            if isinstance(clips, UserError):
                raise clips
            yield clips
    except RuntimeError as error:
        raise TrainingError(
            f"The loader stopped: {error} Run the command again to resume; if /dev/shm is "
            "small, add --workers 0."
        ) from error


def pretraining_batches(
    sampler: Sampler, config: PretrainConfig, device: torch.device, first_step: int
) -> Generator[tuple[PretrainBatch, float], None, None]:
    """Each step's batch, and the seconds that were spent waiting for the decoder.

    Step s draws from reads s to s + capacity - 1, so a resumed run gets the very same batches.
    """
    largest_draw = config.content_frames if config.loss.content else 2 * config.batch_size
    capacity = math.ceil(_POOL_BATCHES * largest_draw / config.clips_per_read)
    workers = default_workers(device) if config.workers is None else config.workers
    reads = read_clips(sampler, first_step, workers, pinned=device.type == "cuda")
    pool, team = None, current_team()
    small_size = min(2 * config.data.view_size, sampler.tile_size)
    try:
        for number in itertools.count(first_step):
            asked = time.perf_counter()
            clips = next(reads)
            waited = time.perf_counter() - asked
            clips = clips.to(device)
            pool = pool or ClipPool(clips, capacity, small_size, config.lanes // team.size)
            pool.put(number, clips)
            if (step := number - capacity + 1) >= first_step:
                dice = Dice(device, config.seed, step, team=team)
                yield draw_batch(pool, dice, config), waited
    finally:
        reads.close()
