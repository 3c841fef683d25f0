"""Several processes that train one model, each on its share of every batch."""

import atexit
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from medosjepa.errors import TeamBroken

Value = TypeVar("Value")
_PATIENCE = timedelta(days=14)  # the others wait this long for the leader to prepare an archive


@contextmanager
def _noticing_departures() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TeamBroken("Another process of this run has stopped. See its message.") from error


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    messages: Any = None  # a process group on the CPU, which never waits for a GPU

    @property
    def leads(self) -> bool:
        """The leader alone prepares, scores and writes."""
        return self.rank == 0

    def share(self, count: int) -> slice:
        """Which of a whole batch's `count` samples are this process's."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def mean(self, values: Tensor) -> Tensor:
        """The mean over the processes, without a gradient."""
        if self.size == 1:
            return values
        total = values.detach().clone()
        dist.all_reduce(total)
        return total / self.size

    def from_leader(self, value: Value) -> Value:
        box = [value]
        if self.size > 1:
            with _noticing_departures():
                dist.broadcast_object_list(box, 0, self.messages)
        return box[0]

    def largest(self, *values: float) -> list[float]:
        """Of each value, over the processes."""
        if self.size == 1:
            return list(values)
        packed = torch.tensor(values, dtype=torch.float64)
        with _noticing_departures():
            dist.all_reduce(packed, dist.ReduceOp.MAX, self.messages)
        return packed.tolist()

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """The others start only when the leader is done, and so find what it has written."""
        if not self.leads:
            self.largest(0)
        yield
        if self.leads:
            self.largest(0)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Inside, `batch_mean` and `whole_batch` span the team, so all must call them alike."""
        _TRAINING.append(self)
        try:
            yield
        finally:
            _TRAINING.pop()


ALONE = Team()
_TRAINING = [ALONE]  # not a ContextVar, which the compiler cannot read
_JOINED = [ALONE]


def current_team() -> Team:
    return _JOINED[-1]


def processes_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextmanager
def joined(device: torch.device) -> Iterator[tuple[Team, torch.device]]:
    """The team that torchrun started, if any, and this process's own device."""
    with ExitStack() as stack:
        several = int(os.environ.get("WORLD_SIZE", 1)) > 1
        if device.type == "cuda":
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if several else device
            stack.enter_context(torch.cuda.device(device))
        if several:
            if not dist.is_initialized():  # it stays, as a process can join only once
                dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
                atexit.register(dist.destroy_process_group)
            messages = dist.new_group(backend="gloo", timeout=_PATIENCE)
            _JOINED.append(Team(dist.get_rank(), dist.get_world_size(), messages))
            stack.callback(_JOINED.pop)
        yield current_team(), device


def batch_mean(values: Tensor) -> Tensor:
    return _TRAINING[-1].mean(values)


def whole_batch(rows: Tensor) -> Tensor:
    """Every process's rows, for a loss that each of them then computes in full."""
    team = _TRAINING[-1]
    if team.size == 1:
        return rows
    own = rows.detach().contiguous()
    parts = [torch.empty_like(own) for _ in range(team.size)]
    dist.all_gather(parts, own)
    # DDP will average the gradients, and only this process has one for these rows.
    parts[team.rank] = own + team.size * (rows - own)
    return torch.cat(parts)
