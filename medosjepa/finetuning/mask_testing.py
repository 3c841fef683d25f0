"""Scoring a fine-tuned segmenter on held-out patients, and showing where it does worst."""

import heapq
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from medosjepa.core.indices import evenly_spaced
from medosjepa.core.observer import Observer
from medosjepa.datasets.segmentation import UNKNOWN, MaskDataset
from medosjepa.evaluation.scoring import MODEL, ScoredVideo
from medosjepa.evaluation.segmentation_metrics import mask_counts, mask_scores, wrong_share
from medosjepa.reporting.mask_overlays import MaskPainter
from medosjepa.reporting.page import Page
from medosjepa.segmenter.masks import masks_of
from medosjepa.segmenter.model import Segmenter
from medosjepa.video.images import read_image

_WORST = 8  # pictures in the report
_BASELINE_SIDE = 64  # of the map of the commonest classes
_BASELINE_MASKS = 500  # that are read for it


class MaskTester:
    """Scores at each picture's own size. The pictures `training_rows` give the baseline."""

    def __init__(self, data: MaskDataset, training_rows: list[int], observer: Observer) -> None:
        self._data = data
        self._training_rows = training_rows
        self._observer = observer
        self._worst: list[tuple[float, int, np.ndarray]] = []  # a heap of errors, rows and masks

    def miou(self, segmenter: Segmenter, patients: Sequence[str]) -> float:
        classes = self._data.classes
        counts = [
            mask_counts(self._data.mask(row), mask, len(classes))
            for row, mask in self._predicted(segmenter, self._data.rows(patients))
        ]
        return float(mask_scores(np.sum(counts, 0), classes)["miou"])

    def test(self, segmenter: Segmenter, patients: Sequence[str]) -> list[ScoredVideo]:
        """Each patient's scores, beside those of the commonest training class at each place."""
        data = self._data
        trained = data.pixel_counts[self._training_rows].any(0)
        for index in np.flatnonzero(data.pixel_counts[data.rows(patients)].any(0) & ~trained):
            self._observer.warn(
                f"Class {data.classes[index]} is tested where no training picture has it, so it "
                "is scored as wrong there."
            )
        commonest = self._commonest_classes()
        tested = []
        for done, patient in enumerate(patients, 1):
            counts: dict[str, list[np.ndarray]] = {MODEL: [], "position": []}
            for row, mask in self._predicted(segmenter, data.patients[patient]):
                truth = data.mask(row)
                counts[MODEL].append(mask_counts(truth, mask, len(data.classes)))
                usual = _nearest(commonest, truth.shape[::-1])
                counts["position"].append(mask_counts(truth, usual, len(data.classes)))
                push = heapq.heappush if len(self._worst) < _WORST else heapq.heappushpop
                push(self._worst, (wrong_share(counts[MODEL][-1]), row, mask))
            scores = {
                name: mask_scores(np.sum(each, 0), data.classes) for name, each in counts.items()
            }
            tested.append(ScoredVideo(patient, scores))
            self._observer.progress("Testing", done, len(patients))
        return tested

    def add_worst_pictures(self, page: Page) -> None:
        page.section(
            "The worst pictures",
            "The test pictures with the most wrong pixels. Some may show a fault in their labels.",
        )
        data = self._data
        painter = MaskPainter(data.classes)
        painter.add_key(page, with_unknown=bool(data.unknown_share))
        for share, row, mask in sorted(self._worst, reverse=True):
            masks = [(data.mask(row), "truth"), (mask, f"model, {share:.0%} wrong")]
            painter.add_row(page, read_image(data.images[row]), data.images[row].name, masks)

    def _predicted(self, segmenter: Segmenter, rows: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        pictures = (read_image(self._data.images[row]) for row in rows)
        return zip(rows, masks_of(segmenter, pictures), strict=True)

    def _commonest_classes(self) -> np.ndarray:
        rows = self._training_rows
        votes = np.zeros((UNKNOWN + 1, _BASELINE_SIDE, _BASELINE_SIDE), int)
        for index in evenly_spaced(len(rows), _BASELINE_MASKS):
            small = _nearest(self._data.mask(rows[index]), (_BASELINE_SIDE, _BASELINE_SIDE))
            votes[small, *np.indices(small.shape)] += 1
        return votes[:UNKNOWN].argmax(0).astype(np.uint8)


def _nearest(mask: np.ndarray, size: Sequence[int]) -> np.ndarray:
    return cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT)
