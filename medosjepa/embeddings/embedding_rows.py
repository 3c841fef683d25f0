"""From a source's samples to rows of embeddings, for each kind of `encode --features`."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch

from medosjepa.compute.runtime import run_in_batches
from medosjepa.embeddings.store import Rows
from medosjepa.features.extraction import Sample, embed, extract_features
from medosjepa.mcjepa.frozen import FrozenEncoder
from medosjepa.medos.model import MedOS

NamedSamples = Iterator[tuple[str, Sample]]  # each sample comes with its source's name


def token_batches(encoder: FrozenEncoder, features: str, samples: NamedSamples) -> Iterator[Rows]:
    """Each sample's embedding, its patch tokens, their mean, or their salience."""

    def to_rows(batch: list[tuple[str, Sample]]) -> Rows:
        names, frames, times, pixels = zip(*((name, *rest) for name, rest in batch), strict=True)
        embeddings = embed(encoder, features, pixels)
        return Rows(embeddings, np.array(names), np.array(frames), np.array(times))

    return run_in_batches(to_rows, samples, encoder.device)


def fused_batches(medos: MedOS, rate: float, samples: NamedSamples) -> Iterator[Rows]:
    """The vector that System 1 is given for each sample, as `predict` computes it."""
    for name, group in itertools.groupby(samples, key=lambda named: named[0]):
        memory = medos.new_memory()
        for chunk in extract_features(medos.backbone, (sample for _, sample in group), rate):
            times = torch.tensor(chunk.times, dtype=torch.float32, device=medos.device)
            with torch.no_grad():
                fused = medos.fused(memory.add(chunk.features, times)).cpu().numpy()
            yield Rows(fused, np.full(len(fused), name), chunk.frames, chunk.times)
