"""Inference: the one loop that sends items through a model in batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator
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

    Items are read only as their batch is asked for, so a video never has to fit in memory.

    Args:
        device: Where `model` computes.
        precision: "float32", "bfloat16" to run under autocast, or "auto" for the quicker.
    """
    remaining = iter(items)
    bfloat16 = uses_bfloat16(device, precision)
    while batch := list(itertools.islice(remaining, size)):
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
            answer = model(batch)
        yield answer  # outside the block, so that the caller keeps its own gradients and precision
