"""Feature extraction: a video's samples pass through the backbone, one chunk at a time."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from medosjepa.compute.devices import uses_bfloat16
from medosjepa.mcjepa.frame_features import FrameFeatures, frame_features
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.video.frames import Pixels, are_adjacent
from medosjepa.video.tensors import to_tensor

CHUNK_SIZE = 32  # samples in one batch of inference
Sample = tuple[int, float, Pixels]  # frame number, seconds, and the frame at the model's size


@dataclass(frozen=True)
class Chunk:
    """Up to CHUNK_SIZE successive samples of one video, with their features."""

    frames: np.ndarray  # (n,), frame numbers
    times: np.ndarray  # (n,), seconds
    features: FrameFeatures

    def __getitem__(self, rows: slice) -> "Chunk":
        return Chunk(self.frames[rows], self.times[rows], self.features[rows])


def feature_precision(backbone: MCJEPA, precision: str) -> str:
    """What the `precision` setting means for this backbone's features: float32 or bfloat16."""
    device = next(backbone.parameters()).device
    # A CPU always uses float32, so that cached features and `predict` agree on any processor.
    return "bfloat16" if device.type == "cuda" and uses_bfloat16(device, precision) else "float32"


def extract_features(
    backbone: MCJEPA, samples: Iterable[Sample], rate: float, precision: str = "float32"
) -> Iterator[Chunk]:
    """The backbone's features of one video's samples, computed as they are consumed.

    Args:
        samples: In order of time.
        rate: Samples a second. A sample that comes after a missing one has zero motion.
        precision: The `precision` setting, as `feature_precision` reads it.

    Yields:
        Chunks with patch tokens, on the backbone's device.
    """
    device = next(backbone.parameters()).device
    bfloat16 = feature_precision(backbone, precision) == "bfloat16"
    remaining = iter(samples)
    # The last sample of a chunk is encoded again with the next, whose first flow starts from it.
    overlap: list[Sample] = []
    while batch := list(itertools.islice(remaining, CHUNK_SIZE)):
        frames, times, pixels = zip(*overlap, *batch, strict=True)
        adjacent = are_adjacent(np.diff(times, prepend=-np.inf), rate)
        follows = torch.from_numpy(adjacent).to(device) if adjacent.any() else None
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
            features = frame_features(backbone, to_tensor(pixels, device), follows)
        yield Chunk(np.array(frames), np.array(times), features)[len(overlap) :]
        overlap = batch[-1:] if backbone.config.flow_width else []
