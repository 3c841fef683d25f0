"""Images with a class for every pixel, grouped by patient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.datasets.episode import Dataset, Episode, Signals
from medosjepa.video.images import ImageSequence

MASKS_KIND = "masks"  # as `Dataset.kind`, whatever the format
UNKNOWN = 255  # in a numbered mask, and among class indices
BACKGROUND = "background"  # the first class of a format that has one


@dataclass(frozen=True)
class MaskDataset:
    """N images, each with a class for every pixel."""

    format: str  # such as "COCO"
    classes: list[str]  # the format's names, or else numbers such as "6" or colours, "#ff0000"
    images: list[Path]
    decoders: list[Callable[[], np.ndarray]]  # for `mask`; they can be sent to another process
    pixel_counts: np.ndarray  # (N, classes) int64; unknown pixels count for no class
    unknown_counts: np.ndarray  # (N,) int64
    values: list[int] | None  # each class's pixel value, if the masks are numbered pictures
    patients: dict[str, list[int]]  # each patient's indices into `images`
    split_refusal: str = ""  # why the patients cannot be split, if so

    @property
    def unknown_share(self) -> float:
        unknown = self.unknown_counts.sum()
        return float(unknown / (unknown + self.pixel_counts.sum()))

    def mask(self, row: int) -> np.ndarray:
        """(H, W) uint8 indices into `classes`, or UNKNOWN, at the upright image's own size."""
        return self.decoders[row]()

    def require_patients(self) -> None:
        """Refuses a dataset that cannot be split into patients to train on and to test on."""
        if self.split_refusal:
            raise UserError(self.split_refusal)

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
