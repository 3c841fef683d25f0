"""The scores of segmentation masks, and the comparison of two models by their IoU."""

from collections.abc import Callable, Sequence
from functools import partial

import cv2
import numpy as np

from medosjepa.evaluation.label_metrics import mean_of_known
from medosjepa.evaluation.pooled import Pooled
from medosjepa.evaluation.scoring import Scores, VideoScores
from medosjepa.evaluation.significance import Comparison, paired_test

_TOLERANCE = 0.01  # of the picture's diagonal: outlines this near each other agree


def confusion_matrix(truth: np.ndarray, predicted: np.ndarray, count: int) -> np.ndarray:
    """(count, count) pixels by true and predicted class, from two (n,) arrays of class indices."""
    cells = truth.astype(np.int64) * count + predicted
    return np.bincount(cells, minlength=count * count).reshape(count, count)


def mask_counts(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """What a picture adds to the scores, from two (H, W) uint8 masks of class indices.

    A true index of `classes` or more is unknown, and that pixel is not scored.

    Returns:
        (classes, 5) pixels: right, true, predicted, on either outline and near the other, and on
        either outline.
    """
    is_known = truth < classes
    counts = np.zeros((classes, 5), np.int64)
    counts[:, :3] = _areas(confusion_matrix(truth[is_known], predicted[is_known], classes))
    tolerance = _TOLERANCE * np.hypot(*truth.shape)
    for index in np.flatnonzero(counts.any(1)):
        # Where the truth is unknown, a true outline ends, and so must the predicted one.
        outlines = [_outline((mask == index) & is_known) for mask in (truth, predicted)]
        for own, other in (outlines, outlines[::-1]):
            distances = cv2.distanceTransform((~other).view(np.uint8), cv2.DIST_L2, 5)[own]
            counts[index, 3:] += np.array([np.sum(distances <= tolerance), len(distances)])
    return counts


def mask_scores(counts: np.ndarray, classes: Sequence[str]) -> VideoScores:
    """The means over classes, and each class's IoU and Dice, from summed `mask_counts`.

    All are percent. A class that the truth lacks has NaN, and is left out of the means.
    """
    means = {"miou": _ious, "mean_dice": _dices, "surface_dice": _surface_dices}
    scores = {key: Pooled.of(partial(_mean, formula), counts) for key, formula in means.items()}
    for prefix, formula in (("iou", _ious), ("dice", _dices)):
        for index, name in enumerate(classes):
            scores[f"{prefix}_{name}"] = Pooled.of(partial(_mean, formula), counts[[index]])
    return scores


def counts_by_class(scores: VideoScores) -> dict[str, list[int]]:
    """The counts behind `mask_scores`, by the classes' names."""
    ious = {key: score for key, score in scores.items() if key.startswith("iou_")}
    return {key.removeprefix("iou_"): score.counts[0].tolist() for key, score in ious.items()}


def wrong_share(counts: np.ndarray) -> float:
    """The share of the known pixels that has the wrong class, from `mask_counts`."""
    return float(1 - counts[:, 0].sum() / counts[:, 1].sum())


def _areas(confusion: np.ndarray) -> np.ndarray:
    return np.stack([confusion.diagonal(), confusion.sum(1), confusion.sum(0)], 1)


def _outline(region: np.ndarray) -> np.ndarray:
    """The region's pixels that touch another's. The picture's border is no outline."""
    return region & (cv2.erode(region.view(np.uint8), np.ones((3, 3), np.uint8)) == 0)


def _ious(counts: np.ndarray) -> np.ndarray:
    right, true, predicted = counts.T[:3]
    return _percent(right, true + predicted - right, counts)


def _dices(counts: np.ndarray) -> np.ndarray:
    right, true, predicted = counts.T[:3]
    return _percent(2 * right, true + predicted, counts)


def _surface_dices(counts: np.ndarray) -> np.ndarray:
    """The share of both outlines that lies near the other (Nikolov et al., arXiv:1809.04430)."""
    return _percent(counts[:, 3], counts[:, 4], counts)


def _percent(part: np.ndarray, whole: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """NaN for a class that the truth lacks, so all models are averaged over the same classes."""
    return np.where((counts[:, 1] > 0) & (whole > 0), 100 * part / whole.clip(min=1), np.nan)


def _mean(formula: Callable[[np.ndarray], np.ndarray], counts: np.ndarray) -> float:
    return float(mean_of_known(formula(counts)))


def class_ious(confusion: np.ndarray) -> np.ndarray:
    """Each class's IoU in percent, from a confusion matrix."""
    return _ious(_areas(confusion))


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
