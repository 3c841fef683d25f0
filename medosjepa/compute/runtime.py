"""Inference: the one loop that sends items through a model in batches."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

from medosjepa.compute.devices import uses_bfloat16

CHUNK_SIZE = 32  # items in one batch of inference

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def run_in_batches(
    model: Callable[[list[Item]], Answer],
    items: Iterable[Item],
    device: torch.device,
    precision: str = "float32",
    size: int = CHUNK_SIZE,
) -> Iterator[Answer]:
    """`model`'s answer to each batch of up to `size` items, without gradients.

    The model works in a thread of its own, on one batch after the other. Meanwhile the next batch
    is read, and the caller uses the last answer. So a video never has to fit in memory.

    Args:
        device: Where `model` computes.
        precision: "float32", "bfloat16" to run under autocast, or "auto" for the quicker.
    """
    remaining = iter(items)
    bfloat16 = uses_bfloat16(device, precision)

    def answer(batch: list[Item]) -> Answer:
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
            return model(batch)

    worker = ThreadPoolExecutor(1)
    pending: deque[Future[Answer]] = deque()
    try:
        while True:
            try:
                batch = list(itertools.islice(remaining, size))
            except Exception:  # what was read before the fault is still answered
                yield from (each.result() for each in pending)
                raise
            if not batch:
                break
            pending.append(worker.submit(answer, batch))
            if len(pending) > 1:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)
    finally:
        worker.shutdown(cancel_futures=True)
