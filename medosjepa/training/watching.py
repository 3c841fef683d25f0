"""A video, sampled and passed through the backbone a few pictures at a time."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from medosjepa.data.frames import Pixels
from medosjepa.data.tensors import to_tensor
from medosjepa.devices import uses_bfloat16
from medosjepa.models.mcjepa import MCJEPA
from medosjepa.models.perception import Percept, perceive

CHUNK = 32
Sample = tuple[int, float, Pixels]  # frame number, time, and the frame at the model's size


@dataclass(frozen=True)
class Chunk:
    """Samples that follow each other in one video."""

    frames: np.ndarray
    times: np.ndarray
    percept: Percept


def is_next(gaps: np.ndarray, rate: float) -> np.ndarray:
    """Whether samples this many seconds apart are neighbours, with none missing between."""
    return gaps < 1.5 / rate


def watch(backbone: MCJEPA, samples: Iterable[Sample], rate: float) -> Iterator[Chunk]:
    device = next(backbone.parameters()).device
    # On a CPU always float32, so that cached features and `predict` agree on any processor.
    fast = device.type == "cuda" and uses_bfloat16(device, "auto")
    remaining = iter(samples)
    before: list[Sample] = []
    while new := list(itertools.islice(remaining, CHUNK)):
        frames, times, pixels = zip(*before, *new, strict=True)
        follows = torch.from_numpy(is_next(np.diff(times, prepend=-np.inf), rate)).to(device)
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=fast):
            seen = perceive(backbone, to_tensor(pixels, device), follows)
        assert seen.tokens is not None
        fresh = slice(len(before), None)
        percept = Percept(seen.visual[fresh], seen.tokens[fresh])
        yield Chunk(np.array(frames[fresh]), np.array(times[fresh]), percept)
        before = new[-1:] if backbone.config.flow_width else []
