"""Several processes that train one model, each on its share of every batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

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
