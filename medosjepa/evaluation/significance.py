"""Paired significance tests: whether two models differ by more than the noise between videos."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar

import numpy as np
from scipy.special import stdtrit

from medosjepa.core.scores import HEADLINE_SCORES, format_score, gain
from medosjepa.evaluation.scoring import VideoScores, average

Patient = TypeVar("Patient")  # two models' results on one patient


@dataclass(frozen=True)
class Comparison:
    """How one model stands against another on one score."""

    model: str
    against: str
    score: str
    difference: float  # `model` minus `against`, in the score's unit
    margin: float | None  # half of the 95% interval; None with a single video
    verdict: Literal["better", "worse", "within the noise", "too few videos"]
    sentence: str


def compare(
    model: str,
    ours: Sequence[VideoScores],
    against: str,
    theirs: Sequence[VideoScores],
    patients: Sequence[int] = (),
) -> list[Comparison]:
    """Compares two models on each headline score that both have.

    The test is paired, so a video that is hard for both adds no noise.

    Args:
        model: The first model's name.
        ours: Its scores, one entry a test video.
        against: The second model's name.
        theirs: Its scores on the same videos, in the same order.
        patients: Each video's patient, as a number. By default each video has its own.
    """
    common = average(ours).keys() & average(theirs).keys()
    comparisons = []
    for key in HEADLINE_SCORES:
        if key not in common:
            continue
        by_patient: dict[int, list[tuple[VideoScores, VideoScores]]] = {}
        for patient, a, b in zip(patients or range(len(ours)), ours, theirs, strict=True):
            if key in a and key in b and np.isfinite(a[key]).any():
                by_patient.setdefault(patient, []).append(({key: a[key]}, {key: b[key]}))
        groups = list(by_patient.values())
        comparisons.append(paired_test(model, against, key, groups, partial(_difference, key)))
    return comparisons


def _difference(key: str, patients: list[list[tuple[VideoScores, VideoScores]]]) -> float:
    """The first model's average over these patients' videos, minus the second's."""
    ours, theirs = zip(*(pair for pairs in patients for pair in pairs), strict=True)
    return float(np.mean(average(ours)[key]) - np.mean(average(theirs)[key]))


def jackknife_margin(*leave_one_out: Sequence[float]) -> float:
    """Half of a statistic's 95% interval, from its value with each of the videos left out.

    Each further sequence is another source of noise, such as the seeds. Their variances are added,
    with the degrees of freedom of Welch and Satterthwaite.
    """
    degrees = np.array([len(values) - 1 for values in leave_one_out])
    variances = degrees * np.array([np.var(values) for values in leave_one_out])
    if not variances.any():
        return 0.0
    shares = variances / variances.sum()
    return float(stdtrit(1 / (shares**2 / degrees).sum(), 0.975) * np.sqrt(variances.sum()))


def paired_test(
    model: str,
    against: str,
    key: str,
    patients: list[Patient],
    difference_of: Callable[[list[Patient]], float],
) -> Comparison:
    """The verdict on a difference in the score `key`, by the jackknife over patients.

    For a plain mean this gives the paired t interval. It also suits mean AP and IoU.
    """
    difference = difference_of(patients)
    side = "above" if difference >= 0 else "below"
    gap = f"{model} is {format_score(key, abs(difference))} {side} {against} in {key}"
    comparison = partial(Comparison, model, against, key, difference)
    if len(patients) < 2:
        return comparison(None, "too few videos", f"{gap}; one video cannot tell the noise.")
    rests = (patients[:i] + patients[i + 1 :] for i in range(len(patients)))
    margin = jackknife_margin([difference_of(rest) for rest in rests])
    noise = f"the noise (+/- {format_score(key, margin)})"
    if abs(difference) <= margin:
        return comparison(margin, "within the noise", f"{gap}: within {noise}.")
    is_better = gain(key, difference) > 0
    return comparison(margin, "better" if is_better else "worse", f"{gap}: beyond {noise}.")
