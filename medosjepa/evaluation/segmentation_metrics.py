"""Intersection over union (IoU) of segmentation masks, and the comparison of two models by it."""

from collections.abc import Sequence

import numpy as np

from medosjepa.evaluation.scoring import Scores
from medosjepa.evaluation.significance import Comparison, paired_test


def confusion_matrix(truth: np.ndarray, predicted: np.ndarray, count: int) -> np.ndarray:
    """(count, count) pixels by true and predicted class, from two (n,) arrays of class indices."""
    cells = truth.astype(np.int64) * count + predicted
    return np.bincount(cells, minlength=count * count).reshape(count, count)


def class_ious(confusion: np.ndarray) -> np.ndarray:
    """Each class's IoU in percent, from a confusion matrix.

    It is NaN for a class that the truth lacks, so all models are averaged over the same classes.
    """
    hits = confusion.diagonal()
    true = confusion.sum(1)
    union = true + confusion.sum(0) - hits
    return np.where(true > 0, 100 * hits / union.clip(min=1), np.nan)


def iou_scores(confusion: np.ndarray, classes: Sequence[str]) -> Scores:
    """`miou`, and `iou_CLASS` for each class that the truth has, in percent."""
    ious = dict(zip(classes, class_ious(confusion).tolist(), strict=True))
    scores: Scores = {"miou": _miou(confusion)}
    return scores | {f"iou_{name}": iou for name, iou in ious.items() if np.isfinite(iou)}


def compare_miou(model: str, ours: np.ndarray, against: str, theirs: np.ndarray) -> Comparison:
    """Compares two models' mean IoU over all test pixels, with the noise between patients.

    Args:
        model: The first model's name.
        ours: (patients, classes, classes), its confusion matrices.
        against: The second model's name.
        theirs: Its matrices for the same patients, in the same order.
    """

    def difference(patients: list[int]) -> float:
        return _miou(ours[patients].sum(0)) - _miou(theirs[patients].sum(0))

    return paired_test(model, against, "miou", list(range(len(ours))), difference)


def _miou(confusion: np.ndarray) -> float:
    return float(np.nanmean(class_ious(confusion)))
