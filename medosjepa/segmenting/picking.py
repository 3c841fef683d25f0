"""Choosing the frames that are most worth labelling.

The frames' mean tokens are clustered, with each frame weighted by how unsure its mask is, and each
cluster gives its most central frame. This is CLUE (Prabhu et al., ICCV 2021).
"""

import warnings
from collections.abc import Iterable

import numpy as np

from medosjepa.compute.runtime import run_in_batches
from medosjepa.segmenter.model import Segmenter
from medosjepa.video.frames import Pixels
from medosjepa.video.tensors import to_array, to_tensor


def most_worth_labelling(segmenter: Segmenter, frames: Iterable[Pixels], count: int) -> list[int]:
    """The indices of up to `count` frames, each (H, W, 3) at the segmenter's size, in order."""
    from sklearn.cluster import KMeans  # here, as it is slow to import

    device = segmenter.device
    decoder = segmenter.mask_decoder

    def describe(batch: list[Pixels]) -> np.ndarray:
        """A row for each frame: its doubt, and then its mean token."""
        images = to_tensor(batch, device)
        tokens = segmenter.tokens(images)
        doubt = 1 - decoder(images, tokens).softmax(1).amax(1, keepdim=True)
        return np.hstack(
            [to_array(each).mean((1, 2)) for each in (doubt, decoder.standardised(tokens))]
        )

    batches = list(run_in_batches(describe, frames, device, "auto"))
    if sum(map(len, batches)) <= count:
        return list(range(sum(map(len, batches))))
    doubts, embeddings = np.split(np.concatenate(batches), [1], 1)
    with warnings.catch_warnings(action="ignore"):  # repeated frames may leave fewer clusters
        clusters = KMeans(count, n_init=3, random_state=0).fit(
            embeddings, None, doubts[:, 0] + 1e-6
        )
    distances = clusters.transform(embeddings)
    members = (np.flatnonzero(clusters.labels_ == each) for each in range(count))
    return sorted(int(own[distances[own, n].argmin()]) for n, own in enumerate(members) if len(own))
