"""The scores of surgical phase recognition and of action segmentation, for one video.

All are in percent. `truth` and `predicted` are (N,) class keys of the video's labelled samples, in
order of time.

Relaxed scores differ from those of the MATLAB script that was published with TMRNet. That script
finds early changes in a phase's last 10 s but clears its first 10 s, counts a forgiven sample for
both phases, and forgives by Cholec80's phase numbers, up to two apart.
"""

from collections.abc import Sequence

import numpy as np

from medosjepa.core.indices import run_bounds
from medosjepa.datasets.kinematics import TIME_TOLERANCE

RELAXED_SECONDS = 10  # on each side of a labelled change of phase
ByClass = dict[str, float]  # one value for each class key


def class_scores(predicted: np.ndarray, truth: np.ndarray) -> dict[str, ByClass]:
    """The "precision", "recall", "f1" and "jaccard" of each class that the labels show.

    As in Cholec80's evaluation (Twinanda et al., IEEE TMI 2017), a class that is absent from the
    labels has no score in this video, and one that is never predicted has no precision.
    """
    scores: dict[str, ByClass] = {"precision": {}, "recall": {}, "f1": {}, "jaccard": {}}
    for key in np.unique(truth).tolist():
        labelled = int((truth == key).sum())
        answered = int((predicted == key).sum())
        right = int((predicted[truth == key] == key).sum())
        if answered:
            scores["precision"][key] = 100 * right / answered
        scores["recall"][key] = 100 * right / labelled
        scores["f1"][key] = 200 * right / (labelled + answered)
        scores["jaccard"][key] = 100 * right / (labelled + answered - right)
    return scores


def class_average_precisions(votes: np.ndarray, keys: Sequence[str], truth: np.ndarray) -> ByClass:
    """The average precision (AP) of each class that the labels show, against all the others.

    Args:
        votes: (N, classes), probabilities or counts.
        keys: The class of each column. A class that has none gets a constant answer's AP.
    """
    from sklearn.metrics import average_precision_score  # here, as it is slow to import

    columns = dict(zip(keys, (votes / votes.sum(1, keepdims=True)).T, strict=True))
    constant = np.zeros(len(truth))
    return {
        key: 100 * float(average_precision_score(truth == key, columns.get(key, constant)))
        for key in np.unique(truth).tolist()
    }


def relax_boundaries(predicted: np.ndarray, truth: np.ndarray, times: np.ndarray) -> np.ndarray:
    """`predicted`, corrected wherever it only makes a labelled change of phase early or late.

    A phase may be predicted up to RELAXED_SECONDS before its first labelled sample, or after its
    last, and still count as right.

    Args:
        times: (N,) seconds.
    """
    relaxed = np.array(predicted, np.result_type(predicted, truth))
    starts, ends = run_bounds(truth)
    reach = RELAXED_SECONDS + TIME_TOLERANCE
    for start, change, end in zip(starts[:-1], starts[1:], ends[1:], strict=True):
        before = np.arange(start, change)
        after = np.arange(change, end)
        early = (predicted[before] == truth[change]) & (times[change] - times[before] <= reach)
        late = (predicted[after] == truth[start]) & (times[after] - times[change - 1] <= reach)
        relaxed[before[early]] = truth[start]
        relaxed[after[late]] = truth[change]
    return relaxed


def edit_score(predicted: np.ndarray, truth: np.ndarray) -> float:
    """The segmental edit score (Lea et al., ECCV 2016): how well the order of segments is kept.

    It is 100 minus the Levenshtein distance between the two sequences of segments' classes, in
    percent of the longer one.
    """
    shorter, longer = sorted((each[run_bounds(each)[0]] for each in (predicted, truth)), key=len)
    positions = np.arange(len(longer) + 1)
    distances = positions  # from the part of `shorter` read so far to each prefix of `longer`
    for count, key in enumerate(shorter, 1):
        row = np.append(count, np.minimum(distances[1:] + 1, distances[:-1] + (longer != key)))
        # Insertions cost one a position, so a running minimum finds the best place to start them.
        distances = np.minimum.accumulate(row - positions) + positions
    return 100 * (1 - int(distances[-1]) / len(longer))


def segmental_f1(predicted: np.ndarray, truth: np.ndarray, overlap: float) -> float:
    """F1@k (Lea et al., CVPR 2017): the F1 score of whole segments.

    A predicted segment claims the labelled one of its class that it overlaps best, if their
    intersection over union reaches `overlap`, from 0 to 1. Only one claim on a segment counts.
    """
    true_starts, true_ends = run_bounds(truth)
    starts, ends = run_bounds(predicted)
    classes = truth[true_starts]
    claimed = set()
    for start, end in zip(starts, ends, strict=True):
        intersection = np.minimum(end, true_ends) - np.maximum(start, true_starts)
        union = np.maximum(end, true_ends) - np.minimum(start, true_starts)
        ious = np.where(classes == predicted[start], intersection / union, 0)
        if ious.max() >= overlap:
            claimed.add(ious.argmax())
    return 200 * len(claimed) / (len(starts) + len(true_starts))
