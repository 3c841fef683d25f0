"""Images with a class for every pixel, grouped by patient."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medosjepa.datasets.episode import Dataset, Episode, Signals
from medosjepa.video.images import ImageSequence

MASKS_KIND = "masks"  # the format's name in results
MASK_SIZE = 64  # pixels a side at which masks are kept and scored
UNKNOWN = 255  # in a numbered mask, and among class indices


@dataclass(frozen=True)
class MaskDataset:
    """N images, each with a class for every pixel."""

    classes: list[str]  # numbers such as "6", or colours such as "#ff0000"
    images: list[Path]
    masks: np.ndarray  # (N, MASK_SIZE, MASK_SIZE) uint8, indices into `classes` or UNKNOWN
    patients: dict[str, list[int]]  # each patient's indices into `images`

    def rows(self, patients: Sequence[str]) -> list[int]:
        """The indices of these patients' images."""
        return [row for patient in patients for row in self.patients[patient]]

    def as_videos(self) -> Dataset:
        """Each patient as a video without labels, which is what splits and leak checks take."""
        episodes = []
        for patient, rows in self.patients.items():
            files = [self.images[row] for row in rows]
            source = ImageSequence(patient, files, list(range(len(files))), 1.0)
            episodes.append(Episode(patient, source, Signals()))
        return Dataset(episodes, sample_rate=1.0, kind=MASKS_KIND)
