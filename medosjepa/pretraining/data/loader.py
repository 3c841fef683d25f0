"""The pretraining data loader: workers decode clips, and batches are drawn on the device."""

import itertools
import math
import signal
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, TypeVar

import cv2
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from medosjepa.compute.distributed import current_dist_context, local_world_size
from medosjepa.compute.rng import BatchRNG
from medosjepa.core.cpus import core_count
from medosjepa.core.errors import TrainingError, UserError
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.pretraining.data.batches import PretrainBatch, draw_batch
from medosjepa.pretraining.data.content_frames import ContentFrames, Teach
from medosjepa.pretraining.data.sampler import Sampler, tile_size
from medosjepa.pretraining.data.shuffle_buffer import Clips, ShuffleBuffer

_BUFFER_BATCHES = 2  # the shuffle buffer holds this many times the clips of a step's largest draw
_READ_TIMEOUT_SECONDS = 300  # wall time that the main process waits for a worker's read
_READ_CPU_SECONDS = 120  # CPU time in one read, after which a worker counts as stuck

Wanted = TypeVar("Wanted")


def default_workers(device: torch.device) -> int:
    """The number of workers for each rank. On a CPU it is low, as the model needs the cores."""
    cores = core_count() // local_world_size()
    return max(1, min(cores - 2, 14) if device.type == "cuda" else cores // 8)


class _Reads(Dataset[Clips | UserError]):
    """A dataset whose item `number` is `read(number)`, or the error that it raised."""

    def __init__(self, read: Callable[[int], Clips]) -> None:
        self._read = read

    def __getitem__(self, number: int) -> Clips | UserError:
        # Python cannot interrupt a decoder in an endless loop, but this timer ends the worker.
        if get_worker_info() and hasattr(signal, "setitimer"):
            signal.setitimer(signal.ITIMER_PROF, _READ_CPU_SECONDS)
        try:
            clips = self._read(number)
        except UserError as error:
            return error  # if a worker raised it, it would arrive wrapped in a traceback
        # We move the clips to shared memory here. If the queue's own thread did, a full /dev/shm
        # would lose the read without an error.
        return Clips(*(part.share_memory_() for part in clips)) if get_worker_info() else clips


def _start_worker(_: int) -> None:
    cv2.setNumThreads(0)
    # A terminal or a job scheduler signals every process. The workers ignore that, so that the
    # main process can save first and then stop them.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)


@contextmanager
def explain_worker_errors() -> Iterator[None]:
    """Turn a worker's death into a `TrainingError` that names a remedy.

    Wrap the whole run in this. PyTorch reports the death from a signal handler, so the error can
    be raised at any line.
    """
    try:
        yield
    except RuntimeError as error:
        if "DataLoader" not in str(error):
            raise
        if "Profiling timer" in f"{error} {error.__cause__}":
            raise TrainingError(
                "The decoder is stuck on a damaged training copy. Delete the prepared folder, "
                "and run the command again on the videos: it will resume."
            ) from error
        cause = str(error.__cause__ or error).strip().splitlines()[-1].rstrip(".")
        raise TrainingError(
            f"The loader stopped: {cause}. Run the command again to resume; if /dev/shm is "
            "small, add --workers 0."
        ) from error


def read_clips(
    read: Callable[[int], Clips], numbers: Iterable[int], workers: int, pinned: bool = False
) -> Generator[Clips, None, None]:
    """`read(number)` for each of `numbers`, in order. Workers prefetch, or this process reads."""
    loader = DataLoader(
        _Reads(read),
        batch_size=None,
        sampler=numbers,
        num_workers=workers,
        worker_init_fn=_start_worker,
        pin_memory=pinned,
        timeout=_READ_TIMEOUT_SECONDS if workers else 0,
        generator=torch.Generator(),
    )
    iterator: Any = iter(loader)
    try:
        for clips in iterator:
            if isinstance(clips, UserError):
                raise clips
            yield clips
    except (EOFError, ConnectionError, FileNotFoundError) as error:
        # These come from fetching the shared memory of a worker that has died.
        raise RuntimeError(f"DataLoader worker died ({error!r})") from None
    finally:
        # An error would keep the iterator alive, and it would report a dead worker again later.
        if workers:
            iterator._shutdown_workers()


def read_once(read: Callable[[Wanted], Clips], wanted: Wanted, config: PretrainConfig) -> Clips:
    """`read(wanted)`, for clips outside the training's own reads, such as the held-out ones."""
    # A worker reads them unless the settings allow none, so that a stuck decoder can be ended.
    workers = 0 if config.workers == 0 else 1
    (clips,) = read_clips(partial(_read_wanted, read, wanted), [0], workers)
    return clips


def _read_wanted(read: Callable[[Wanted], Clips], wanted: Wanted, _: int) -> Clips:
    return read(wanted)


def pretraining_batches(
    sampler: Sampler,
    config: PretrainConfig,
    device: torch.device,
    first_step: int,
    teach: Teach | None = None,
) -> Generator[tuple[PretrainBatch, float], None, None]:
    """Yield each step's batch, and the seconds that were spent waiting for the decoder.

    Step s draws from reads s to s + capacity - 1, where `capacity` is the shuffle buffer's, and the
    content frames reach further back. So a resumed run gets the same batches as an unbroken one.
    """
    workers = default_workers(device) if config.workers is None else config.workers
    capacity = _capacity(config)
    further_back = max(_content_capacity(config) - capacity, 0)
    first_read = max(first_step - further_back, 0)
    pinned = device.type == "cuda"
    reads = read_clips(sampler.__getitem__, itertools.count(first_read), workers, pinned)
    dist_ctx = current_dist_context()
    buffers = None
    with closing(reads):
        for number in itertools.count(first_read):
            wait_started = time.perf_counter()
            clips = next(reads)
            waited = time.perf_counter() - wait_started
            clips = clips.to(device)
            buffers = buffers or _Buffers(clips, config, dist_ctx.world_size, teach)
            buffers.put(number, clips)
            step = number - capacity + 1
            if step >= first_step:  # the buffer is full
                yield buffers.draw(BatchRNG(device, config.seed, step, dist_ctx=dist_ctx)), waited


def noise_batches(
    config: PretrainConfig, device: torch.device, teach: Teach | None = None
) -> Iterator[PretrainBatch]:
    """Batches of noise that take as much of the device's memory and time as real ones."""
    count = config.clips_per_read
    side = tile_size(config)
    length = 1 if config.data.generated else config.data.clip_frames
    frames = BatchRNG(device, 0).uniform(0, 256, count, length, 3, side, side).to(torch.uint8)
    clips = Clips(
        frames,
        masks=torch.ones_like(frames[:, 0, :1]),
        pairs=torch.full((count,), length - 1, device=device),
        full_rate=torch.ones(count, dtype=torch.bool, device=device),
        moments=BatchRNG(device, 1).uniform(0, 1, count, 3),
    )
    buffers = _Buffers(clips, config, 1, teach)
    for step in itertools.count():
        buffers.put(step, clips)
        yield buffers.draw(BatchRNG(device, 0, step))


def random_batch(config: PretrainConfig, device: torch.device) -> PretrainBatch:
    """A fixed batch of noise for checks. One large read fills the buffers, so no frame is blank."""
    reads_per_pair = _BUFFER_BATCHES * max(config.data.content_frames_per_pair, 2)
    one_read = {"reads_per_pair": reads_per_pair, "shuffled_clips": 0, "clip_frames": 2}
    data = config.data.model_copy(update=one_read)
    return next(noise_batches(config.model_copy(update={"data": data}), device))


def _capacity(config: PretrainConfig) -> int:
    """The reads that the shuffle buffer holds."""
    largest_draw = config.content_frames if config.has_content_batch else 2 * config.batch_size
    return math.ceil(_BUFFER_BATCHES * largest_draw / config.clips_per_read)


def _content_capacity(config: PretrainConfig) -> int:
    """The reads that `ContentFrames` holds, or 0 if the run has no use for it."""
    if not (config.has_content_batch and config.uses_whole_frames):
        return 0
    return max(_capacity(config), math.ceil(config.data.shuffled_clips / config.clips_per_read))


class _Buffers:
    """The shuffle buffer of this rank's shards, and its content frames."""

    def __init__(
        self, one_read: Clips, config: PretrainConfig, world_size: int, teach: Teach | None
    ) -> None:
        self._config = config
        num_shards = config.num_shards // world_size
        small_size = min(2 * config.data.view_size, tile_size(config))
        if config.uses_whole_frames:
            small_size = tile_size(config)  # no small copies are drawn, so none are made
        self._clips = ShuffleBuffer(one_read, _capacity(config), small_size, num_shards)
        self._content = None
        if capacity := _content_capacity(config):
            self._content = ContentFrames(one_read, capacity, num_shards, config, teach)

    def put(self, number: int, clips: Clips) -> None:
        self._clips.put(number, clips)
        if self._content:
            self._content.put(number, clips)

    def draw(self, batch_rng: BatchRNG) -> PretrainBatch:
        return draw_batch(self._clips, batch_rng, self._config, self._content)
