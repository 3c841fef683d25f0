"""From a source's samples to rows of embeddings, for each kind of `encode --features`."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch

from medosjepa.embeddings.store import Rows
from medosjepa.features.extraction import CHUNK_SIZE, Sample, extract_features
from medosjepa.mcjepa.frozen import FrozenEncoder, FrozenViT
from medosjepa.medos.model import MedOS
from medosjepa.video.tensors import to_tensor

NamedSamples = Iterator[tuple[str, Sample]]  # each sample comes with its source's name


@torch.no_grad()
def embed(encoder: FrozenEncoder, images: torch.Tensor, features: str) -> np.ndarray:
    """The features of (B, 3, H, W) images: (B, width), (B, h, w, width) or (B, h, w)."""
    if features == "salience":
        assert isinstance(encoder, FrozenViT)
        return encoder.network.salience(images).cpu().numpy()
    if features == "cls":
        return encoder.embed(images).cpu().numpy()
    tokens = encoder.patch_tokens(images)
    return (tokens if features == "patches" else tokens.mean((1, 2))).cpu().numpy()


def token_batches(encoder: FrozenEncoder, features: str, samples: NamedSamples) -> Iterator[Rows]:
    """Each sample's embedding, its patch tokens, their mean, or their salience."""
    while batch := list(itertools.islice(samples, CHUNK_SIZE)):
        names, frames, times, pixels = zip(*((name, *rest) for name, rest in batch), strict=True)
        embeddings = embed(encoder, to_tensor(pixels, encoder.device), features)
        yield Rows(embeddings, np.array(names), np.array(frames), np.array(times))


def fused_batches(medos: MedOS, rate: float, samples: NamedSamples) -> Iterator[Rows]:
    """The vector that System 1 is given for each sample, as `predict` computes it."""
    for name, group in itertools.groupby(samples, key=lambda named: named[0]):
        memory = medos.new_memory()
        for chunk in extract_features(medos.backbone, (sample for _, sample in group), rate):
            times = torch.tensor(chunk.times, dtype=torch.float32, device=medos.device)
            with torch.no_grad():
                fused = medos.fused(memory.add(chunk.features, times)).cpu().numpy()
            yield Rows(fused, np.full(len(fused), name), chunk.frames, chunk.times)
