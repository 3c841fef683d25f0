"""Data-parallel training: process groups, and collectives for statistics of the global batch."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from medosjepa.core.errors import PeerRankFailed, UserError

Value = TypeVar("Value")
# Ranks wait for rank 0 on a CPU group, for as long as it takes to prepare an archive. A rank that
# exits closes its connections, which ends the wait at once.
_CONTROL_TIMEOUT = timedelta(days=14)
# Within a step they wait only for each other's compiler, which can outlast NCCL's 10 minutes.
_STEP_TIMEOUT = timedelta(hours=1)


@contextmanager
def _detect_peer_failure() -> Iterator[None]:
    """A collective raises RuntimeError if a peer has exited. Turn that into `PeerRankFailed`."""
    try:
        yield
    except RuntimeError as error:
        raise PeerRankFailed("Another process of this run has stopped. See its message.") from error


@dataclass(frozen=True)
class DistContext:
    """This process's rank, and the collectives over all ranks. The default is a single process."""

    rank: int = 0
    world_size: int = 1
    control_group: Any = None  # a process group on the CPU, which never waits for a GPU

    def __deepcopy__(self, memo: object) -> "DistContext":
        return self  # a process group cannot be copied

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which alone prepares data, evaluates and writes files."""
        return self.rank == 0

    def local_slice(self, count: int) -> slice:
        """This rank's part of a global batch of `count` samples."""
        start = count * self.rank // self.world_size
        stop = count * (self.rank + 1) // self.world_size
        return slice(start, stop)

    def mean(self, values: Tensor) -> Tensor:
        """The element-wise mean over the ranks. The collective carries no gradient."""
        if self.world_size == 1:
            return values
        total = values.detach().clone()
        dist.all_reduce(total)
        return total / self.world_size

    def broadcast(self, value: Value) -> Value:
        """Rank 0's `value`, on every rank. It is pickled and sent over the CPU group."""
        objects = [value]
        if self.world_size > 1:
            with _detect_peer_failure():
                dist.broadcast_object_list(objects, 0, self.control_group)
        return objects[0]

    def all_reduce_max(self, *values: float) -> list[float]:
        """The maximum of each value over the ranks, on the CPU group."""
        if self.world_size == 1:
            return list(values)
        packed = torch.tensor(values, dtype=torch.float64)
        with _detect_peer_failure():
            dist.all_reduce(packed, dist.ReduceOp.MAX, self.control_group)
        return packed.tolist()

    def barrier(self) -> None:
        """Wait for every rank, on the CPU group."""
        self.all_reduce_max(0)

    @contextmanager
    def main_process_first(self) -> Iterator[None]:
        """Run the block on rank 0 before the other ranks, so that they find what it has written."""
        if not self.is_main:
            self.barrier()
        yield
        if self.is_main:
            self.barrier()

    @contextmanager
    def sync_batch_statistics(self) -> Iterator[None]:
        """Make this module's batch collectives, such as `all_reduce_mean`, span all ranks.

        Inside this context, every rank must make the same calls to them in the same order.
        """
        _STEP_CONTEXTS.append(self)
        try:
            yield
        finally:
            _STEP_CONTEXTS.pop()


SINGLE_PROCESS = DistContext()
# `sync_batch_statistics` pushes onto this stack. torch.compile could not read a ContextVar.
_STEP_CONTEXTS = [SINGLE_PROCESS]
# `init_distributed` and `single_process` push onto this one.
_DIST_CONTEXTS = [SINGLE_PROCESS]
_failed = False  # whether the last `init_distributed` block ended in an error


def current_dist_context() -> DistContext:
    """The context of the innermost `init_distributed` or `single_process` block."""
    return _DIST_CONTEXTS[-1]


def local_world_size() -> int:
    """The number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextmanager
def init_distributed(device: torch.device) -> Iterator[tuple[DistContext, torch.device]]:
    """Join torchrun's process group, if there is one. Yield this rank's context and device."""
    global _failed
    distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if distributed:
        _check_launch(device)
    with ExitStack() as stack:
        if device.type == "cuda":
            device = _local_gpu(device) if distributed else device
            stack.enter_context(torch.cuda.device(device))
        if distributed:
            # The default group outlives this block, because a process can join only once.
            if not dist.is_initialized():
                backend = "nccl" if device.type == "cuda" else "gloo"
                dist.init_process_group(backend, timeout=_STEP_TIMEOUT)
                atexit.register(_destroy_group_at_exit)
            control_group = dist.new_group(backend="gloo", timeout=_CONTROL_TIMEOUT)
            _DIST_CONTEXTS.append(
                DistContext(dist.get_rank(), dist.get_world_size(), control_group)
            )
            stack.callback(_DIST_CONTEXTS.pop)
        _failed = True  # an exception in the block skips the reset below
        yield current_dist_context(), device
        _failed = False


@contextmanager
def single_process() -> Iterator[None]:
    """Hide the other ranks: inside this context the world size is 1."""
    _DIST_CONTEXTS.append(SINGLE_PROCESS)
    try:
        yield
    finally:
        _DIST_CONTEXTS.pop()


def _check_launch(device: torch.device) -> None:
    needed = [] if dist.is_initialized() else ["RANK", "MASTER_ADDR", "MASTER_PORT"]
    if device.type == "cuda":
        needed.append("LOCAL_RANK")
    if missing := [name for name in needed if name not in os.environ]:
        raise UserError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but {', '.join(missing)} is not set. "
            "Start the command with --devices or torchrun, or unset WORLD_SIZE."
        )


def _local_gpu(requested: torch.device) -> torch.device:
    """The GPU of this process's local rank."""
    local_rank = int(os.environ["LOCAL_RANK"])
    if requested.index not in (0, local_rank):
        raise single_gpu_error(requested)
    count = torch.cuda.device_count()
    if local_rank >= count:
        raise UserError(
            f"This process has LOCAL_RANK {local_rank}, and sees {count} GPU(s). Start one "
            "process for each GPU, and let every process see all the GPUs of its machine."
        )
    return torch.device("cuda", local_rank)


def single_gpu_error(device: torch.device) -> UserError:
    """The error for a `--device cuda:N` in a run with several ranks."""
    return UserError(
        f"--device {device} names one GPU, and several processes need one each. Give --device "
        "cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES, as in CUDA_VISIBLE_DEVICES=2,3."
    )


def _destroy_group_at_exit() -> None:
    """At exit, destroy the process group, but only after success.

    Destroying an NCCL group waits for the other ranks. After an error they are waiting for this
    one, so it would never exit, and torchrun would never see the failure.
    """
    if hasattr(sys, "last_value"):  # Python sets that for an uncaught exception
        exit_at_once(1)
    if dist.is_initialized() and not _failed:
        dist.destroy_process_group()


def exit_at_once(status: int) -> NoReturn:
    """End this process without the clean-up that waits for other ranks."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def all_reduce_mean(values: Tensor) -> Tensor:
    """The mean over the ranks, whose collective carries no gradient. Outside a step, `values`."""
    return _STEP_CONTEXTS[-1].mean(values)


def batch_world_size() -> int:
    """The number of ranks that split the current batch. It is 1 outside a training step."""
    return _STEP_CONTEXTS[-1].world_size


class _MeanOverRanks(torch.autograd.Function):
    """A differentiable all-reduce."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, dist_ctx: DistContext) -> Tensor:
        ctx.dist_ctx = dist_ctx
        return dist_ctx.mean(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Each rank's loss depends on the mean, and DDP averages those losses' gradients.
        return ctx.dist_ctx.mean(gradient.contiguous()), None


def all_reduce_mean_with_grad(values: Tensor) -> Tensor:
    """The mean over the ranks of a tensor that has the same shape on each, with a gradient."""
    return _MeanOverRanks.apply(values, _STEP_CONTEXTS[-1])


def iter_rank_rows(rows: Tensor) -> Iterator[Tensor]:
    """An all-gather in pieces, so that memory does not grow with the world size.

    Args:
        rows: (N, ...), with the same shape on every rank.

    Yields:
        (N, ...), each rank's rows in rank order, without a gradient.
    """
    dist_ctx = _STEP_CONTEXTS[-1]
    local_rows = rows.detach().contiguous()
    for rank in range(dist_ctx.world_size):
        rank_rows = local_rows if rank == dist_ctx.rank else torch.empty_like(local_rows)
        dist.broadcast(rank_rows, rank)
        yield rank_rows


def all_gather_rows(rows: Tensor) -> Tensor:
    """An all-gather along the first dimension, without a gradient.

    Args:
        rows: (N, ...), with the same shape on every rank.

    Returns:
        (world_size * N, ...), in rank order.
    """
    dist_ctx = _STEP_CONTEXTS[-1]
    if dist_ctx.world_size == 1:
        return rows.detach()
    parts = [rows.new_empty(rows.shape) for _ in range(dist_ctx.world_size)]
    dist.all_gather(parts, rows.detach().contiguous())
    return torch.cat(parts)
