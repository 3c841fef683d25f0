"""Inference: the one loop that sends items through a model in batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch

CHUNK_SIZE = 32  # items in one batch of inference

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def run_in_batches(
    model: Callable[[list[Item]], Answer],
    items: Iterable[Item],
    device: torch.device,
    precision: str = "float32",
) -> Iterator[Answer]:
    """`model`'s answer to each batch of up to CHUNK_SIZE items, without gradients.

    Items are read only as their batch is asked for, so a video never has to fit in memory.

    Args:
        device: Where `model` computes.
        precision: "float32", or "bfloat16" to run under autocast.
    """
    remaining = iter(items)
    bfloat16 = precision == "bfloat16"
    while batch := list(itertools.islice(remaining, CHUNK_SIZE)):
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
            answer = model(batch)
        yield answer  # outside the block, so that the caller keeps its own gradients and precision
