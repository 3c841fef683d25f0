"""Using a CPU's cores side by side, each on its own piece of the work.

torch instead divides every operation among the cores. Short operations gain little from that, and
a large batch falls out of the cache between one operation and the next.
"""

import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

from medosjepa.core.indices import even_slices

Piece = TypeVar("Piece")
Answer = TypeVar("Answer")


def new_workers(count: int, threads: int) -> ThreadPoolExecutor:
    """Workers whose torch operations each use `threads` threads. They end when they are dropped."""
    own_threads = torch.get_num_threads()
    all_started = threading.Barrier(count)

    def start() -> None:
        torch.get_num_threads()  # a thread's first use of torch resets its count
        torch.set_num_threads(threads)
        all_started.wait()  # so that each call has a thread of its own

    workers = ThreadPoolExecutor(count)
    for started in [workers.submit(start) for _ in range(count)]:
        started.result()
    torch.set_num_threads(own_threads)  # or threads that start later would inherit the workers'
    return workers


@cache
def _shared_workers(count: int, threads: int, _process: int) -> ThreadPoolExecutor:
    """A forked process does not have its parent's threads, hence the last argument."""
    return new_workers(count, threads)


def is_cpu_inference(values: Tensor) -> bool:
    """Whether operations on `values` run on a CPU, and nothing records them."""
    is_recorded = torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing()
    return not is_recorded and values.is_cpu


def side_by_side(function: Callable[[Piece], Answer], pieces: Sequence[Piece]) -> list[Answer]:
    """`function` of each piece, without gradients and in the caller's precision."""
    threads = torch.get_num_threads()
    if threads == 1 or len(pieces) == 1:
        return [function(piece) for piece in pieces]
    bfloat16 = torch.is_autocast_enabled("cpu")

    def run(piece: Piece) -> Answer:
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            return function(piece)

    each = max(threads // len(pieces), 1)
    return list(_shared_workers(threads // each, each, os.getpid()).map(run, pieces))


def even_pieces(count: int, at_least: int) -> list[slice]:
    """`count` rows in `at_least` so many slices, and as many for each core, if there are enough."""
    threads = torch.get_num_threads()
    pieces = max(min(math.ceil(at_least / threads) * threads, count), 1)
    return even_slices(count, pieces)


def in_pieces(function: Callable[[slice], Tensor], batch: Tensor, values: int) -> Tensor:
    """`function` of all the rows of `batch`. In inference a CPU takes about `values` at a time."""
    if not is_cpu_inference(batch):
        return function(slice(None))
    answers = side_by_side(function, even_pieces(len(batch), math.ceil(batch.numel() / values)))
    return torch.cat(answers) if answers[1:] else answers[0]
