"""Feature extraction: a video's samples pass through the backbone, one chunk at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from medosjepa.compute.devices import uses_bfloat16
from medosjepa.compute.runtime import run_in_batches
from medosjepa.mcjepa.frame_features import FrameFeatures, frame_features, motion_of
from medosjepa.mcjepa.frozen import FrozenEncoder, FrozenViT
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.video.frames import Pixels, Source, are_adjacent
from medosjepa.video.images import ImageSequence
from medosjepa.video.tensors import to_tensor

Sample = tuple[int, float, Pixels]  # frame number, seconds, and the frame at the model's size


@dataclass(frozen=True)
class Chunk:
    """Successive samples of one video, with their features."""

    frames: np.ndarray  # (n,), frame numbers
    times: np.ndarray  # (n,), seconds
    features: FrameFeatures

    def __getitem__(self, rows: slice) -> "Chunk":
        return Chunk(self.frames[rows], self.times[rows], self.features[rows])

    def as_first(self) -> "Chunk":
        """The same samples at a clip's start, where no flow leads into the first."""
        features = self.features
        inside = torch.arange(len(self.times), device=features.visual.device)[:, None] > 0
        motions = motion_of(features.visual) * inside, features.own_motion * inside
        return Chunk(self.frames, self.times, features.with_motion(*motions))


def expected_samples(source: Source, rate: float | None) -> int:
    """An estimate, without decoding, of the samples at `rate` a second, or else of all frames.

    A video of unknown length counts as 0.
    """
    if rate and isinstance(source, ImageSequence):  # its frame numbers may have gaps
        return len(source.sample_intervals(rate))
    share = min(rate / source.frame_rate(), 1) if rate else 1
    return math.ceil((source.expected_frames() or 0) * share)


def feature_precision(device: torch.device, precision: str, is_tested: bool) -> str:
    """What the `precision` setting means for a video's features: float32 or bfloat16."""
    # On a CPU, a test video's predictions are exactly those of `predict`, on any processor.
    is_exact = is_tested and device.type == "cpu"
    return "bfloat16" if uses_bfloat16(device, precision) and not is_exact else "float32"


def extract_features(
    backbone: MCJEPA, samples: Iterable[Sample], rate: float, precision: str = "float32"
) -> Iterator[Chunk]:
    """The backbone's features of one video's samples, computed as they are consumed.

    Args:
        samples: In order of time.
        rate: Samples a second. A sample that comes after a missing one has zero motion.
        precision: As for `run_in_batches`.

    Yields:
        Chunks with patch tokens, on the backbone's device.
    """
    device = next(backbone.parameters()).device
    # The last sample of a chunk is encoded again with the next, whose first flow starts from it.
    overlap: list[Sample] = []

    def to_chunk(batch: list[Sample]) -> Chunk:
        frames, times, pixels = zip(*overlap, *batch, strict=True)
        adjacent = are_adjacent(np.diff(times, prepend=-np.inf), rate)
        follows = torch.from_numpy(adjacent).to(device) if adjacent.any() else None
        features = frame_features(backbone, to_tensor(pixels, device), follows)
        overlap[:] = batch[-1:] if backbone.config.flow_width else []
        return Chunk(np.array(frames), np.array(times), features)[-len(batch) :]

    return run_in_batches(to_chunk, samples, device, precision)


@torch.no_grad()
def embed(encoder: FrozenEncoder, features: str, images: Sequence[Pixels]) -> np.ndarray:
    """A frozen encoder's features of B images, each (size, size, 3) uint8.

    Returns:
        By `features`: (B, width) for "cls" and "patch-mean", (B, h, w, width) for "patches", and
        (B, h, w) for "salience".
    """
    batch = to_tensor(images, encoder.device)
    if features == "salience":
        assert isinstance(encoder, FrozenViT)
        return encoder.network.salience(batch).cpu().numpy()
    if features == "cls":
        return encoder.embed(batch).float().cpu().numpy()
    tokens = encoder.patch_tokens(batch).float()
    return (tokens if features == "patches" else tokens.mean((1, 2))).cpu().numpy()


def embed_in_batches(
    encoder: FrozenEncoder, features: str, images: Iterable[Pixels]
) -> Iterator[np.ndarray]:
    """`embed` of any number of images, a batch at a time.

    Only scores come of these features, so they are computed in the quickest precision.
    """
    return run_in_batches(partial(embed, encoder, features), images, encoder.device, "auto")
