"""Metrics of the predicted labels of one video. `scoring.average` averages them over videos."""

from collections.abc import Sequence

import numpy as np

from medosjepa.evaluation.pooled import Pooled


def mean_of_known(values: np.ndarray | Sequence, axis: int = 0) -> np.ndarray:
    """`numpy.nanmean` without its warning: a slice that is all NaN just gives NaN."""
    values = np.asarray(values, float)
    count = np.isfinite(values).sum(axis)
    return np.where(count > 0, np.nansum(values, axis) / np.maximum(count, 1), np.nan)


def grouped_average_precision(
    scores: np.ndarray, truth: np.ndarray, groups: Sequence[int]
) -> np.ndarray:
    """Average precision (AP) of groups of classes, such as the triplets of each instrument.

    A group's score and truth in a frame are the maximum over its classes.

    Args:
        scores: (N, classes), higher for likelier.
        truth: (N, classes) of 0 and 1.
        groups: The group of each class.

    Returns:
        (groups,) percent, in the order of the groups' numbers. A group that never occurs is NaN:
        counted as 0, it would hold a perfect predictor far below 100.
    """
    from sklearn.metrics import average_precision_score  # here, as it is slow to import

    precisions = []
    for group in np.unique(groups):
        members = np.equal(groups, group)
        present = truth[:, members].max(1)
        score = scores[:, members].max(1)
        precision = average_precision_score(present, score) if present.any() else np.nan
        precisions.append(100 * precision)
    return np.array(precisions)


def binned_calibration_error(bins: Sequence[float]) -> Pooled:
    """From the number of samples, and then each bin's sum of accuracy minus confidence."""
    return Pooled.of(lambda counts: np.abs(counts[1:]).sum() / counts[0], np.array(bins))


def calibration_error(confidence: np.ndarray, is_right: np.ndarray, bins: int = 10) -> Pooled:
    """The expected calibration error (Naeini et al., AAAI 2015), over bins of equal width.

    Args:
        confidence: (N,), the probability that was given to each answer.
        is_right: (N,) bool.

    Returns:
        The mean distance between a bin's confidence and its accuracy, from 0 to 1.
    """
    index = (confidence * bins).astype(int).clip(0, bins - 1)
    gaps = np.bincount(index, is_right - confidence, bins)
    return binned_calibration_error([len(confidence), *gaps])


def inside_a_box(points: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Whether each point lies in at least one of its boxes, edges included.

    Args:
        points: (..., 2), x and y.
        boxes: (..., max_boxes, 4): left, top, width and height in the points' unit. NaN pads.

    Returns:
        (...) bool.
    """
    offset = points[..., None, :] - boxes[..., :2]
    return ((offset >= 0) & (offset <= boxes[..., 2:])).all(-1).any(-1)
