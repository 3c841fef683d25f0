"""The scores of each video's predictions, and their averages. docs/evaluation.md defines them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from medosjepa.core.constants import STEP_CHANGE_CAP
from medosjepa.core.keys import class_key
from medosjepa.core.scores import KNN_PREFIX, gain
from medosjepa.core.settings.medos import Vocabulary
from medosjepa.datasets.forecasts import END, ForecastTargets
from medosjepa.datasets.labels import Labels
from medosjepa.datasets.predictions import Predictions
from medosjepa.evaluation import label_metrics, phase_metrics
from medosjepa.evaluation.anticipation_metrics import (
    risk_counts,
    risk_scores,
    wait_counts,
    wait_scores,
)
from medosjepa.evaluation.label_metrics import mean_of_known
from medosjepa.evaluation.phase_metrics import ByClass
from medosjepa.evaluation.pooled import Pooled

MODEL = "model"  # the model's name, where its scores stand beside the baselines'
# For each single-label head, the first word of its scores that have one value a class.
CLASS_SCORE_PREFIXES = {"step": "phase", "action": "action"}
_OVERLAPS = {"step_f1_10": 0.1, "step_f1_25": 0.25, "step_f1_50": 0.5}  # the IoU of each F1@k
_NULL_TRIPLETS = slice(94, 100)  # of CholecT50: each instrument with no verb and no target

# One video's scores, mostly floats. waypoint_mm is an array by horizon, an average precision (AP)
# of multi-label actions an array by class, and a single-label head's score by class a `ByClass`.
VideoScores = dict[str, Any]
# Averages over videos. Only waypoint_mm is still a list.
Scores = dict[str, float | list[float]]


@dataclass(frozen=True)
class ScoredVideo:
    """The results on one held-out video of N samples."""

    name: str
    scores: dict[str, VideoScores]  # of the model and of each baseline, by name
    # A patient's masks have none of the next three.
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    times: np.ndarray = field(default_factory=lambda: np.empty(0))  # (N,) seconds
    # For each single-label head: the (N,) true class keys, and the (N,) predicted ones.
    predicted_classes: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    leak: str = ""  # how the model had already seen this video, if it had
    patient: int = 0  # a number that the videos of one patient share

    def ignoring_null(self) -> "ScoredVideo":
        """A copy in which every AP_IVT leaves out the null triplets."""
        scores = {name: without_null_triplets(each) for name, each in self.scores.items()}
        return replace(self, scores=scores)


def without_null_triplets(scores: VideoScores) -> VideoScores:
    """AP_IVT over the 94 real triplets, as with `ignore_null` in CAMMA's ivtmetrics.

    The null triplets still count towards every other AP, as they do there.
    """
    kept = dict(scores)
    for key in scores.keys() & {"ap_ivt", "knn_ap_ivt"}:
        by_class = np.array(scores[key])
        by_class[_NULL_TRIPLETS] = np.nan
        kept[key] = by_class
    return kept


def single_label_classes(vocabulary: Vocabulary) -> dict[str, tuple[str, ...]]:
    """The classes of each head that picks exactly one of them."""
    actions = {} if vocabulary.action_groups else {"action": vocabulary.actions}
    return {"step": vocabulary.steps, **actions}


def predicted_classes_of(
    predictions: Predictions, labels: Labels, vocabulary: Vocabulary
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each single-label head that was predicted: (N,) true and (N,) predicted class keys."""
    pairs = {}
    for head, names in single_label_classes(vocabulary).items():
        if head in predictions:
            keys = np.array([class_key(name) for name in names])
            truth = labels.step if head == "step" else labels.action
            pairs[head] = (truth, keys[predictions[head].argmax(1)])
    return pairs


def scores_of(name: str, videos: Sequence[ScoredVideo]) -> Scores:
    """The average scores of `MODEL`, or of the baseline with this name."""
    return average([video.scores[name] for video in videos if name in video.scores])


def baselines_in(videos: Sequence[ScoredVideo]) -> list[str]:
    """The names of the baselines that were scored on any of the videos."""
    names = dict.fromkeys(name for video in videos for name in video.scores)
    return [name for name in names if name != MODEL]


def score_video(predictions: Predictions, labels: Labels, vocabulary: Vocabulary) -> VideoScores:
    """Every score of one video for which there are both predictions and labels.

    Args:
        predictions: Any of "step" (N, steps), "action" (N, actions), "risk" (N,), "waypoints"
            (N, 3, 6) and "peak" (N, 2), the heatmap's maximum as fractions of the image.
        labels: Of the same N samples. A score skips the samples that lack its label.
        vocabulary: Names the class columns, and groups the actions for each AP.

    Returns:
        Percentages, except for "risk_auroc" from 0 to 1 and "waypoint_mm" (3,) in mm.
    """
    scores: VideoScores = {}
    for head, (truth, predicted) in predicted_classes_of(predictions, labels, vocabulary).items():
        known = truth != ""
        if known.any() and head == "step":
            scores["step_accuracy"] = 100 * (predicted == truth)[known].mean()
            by_step = phase_metrics.class_scores(predicted[known], truth[known])["jaccard"]
            scores["step_jaccard"] = np.mean(list(by_step.values()))
        elif known.any():
            scores["action_accuracy"] = 100 * (predicted == truth)[known].mean()
    if "action" in predictions and labels.known("action").any():
        known = labels.known("action")
        probs = predictions["action"][known]
        truth = labels.action[known]
        for key, groups in vocabulary.action_groups.items():
            scores[key] = label_metrics.grouped_average_precision(probs, truth, groups)
    if "risk" in predictions and labels.known("risk").any():
        known = labels.known("risk")
        counts = risk_counts(predictions["risk"][known], labels.risk[known], None)
        scores["risk_auroc"] = risk_scores(counts)["risk_auroc"]
    if "peak" in predictions and labels.known("heatmap").any():
        known = labels.known("heatmap")
        hits = label_metrics.inside_a_box(predictions["peak"][known], labels.boxes[known])
        scores["heatmap_hit"] = 100 * hits.mean()
    if "waypoints" in predictions and labels.known("waypoints").any():
        offsets = (predictions["waypoints"] - labels.waypoints)[..., :3]
        scores["waypoint_mm"] = mean_of_known(np.linalg.norm(offsets, axis=2))
    return scores


def score_classes_and_segments(
    predictions: Predictions, labels: Labels, vocabulary: Vocabulary, times: np.ndarray
) -> VideoScores:
    """The scores that papers report besides `score_video`'s, in percent.

    They are those of each class of a single-label head and, for steps, those with relaxed
    boundaries, those of whole segments, and the calibration error from 0 to 1. The risk's are
    in their own units.

    Args:
        times: (N,) seconds. The others are as in `score_video`.
    """
    scores: VideoScores = {}
    for head, pair in predicted_classes_of(predictions, labels, vocabulary).items():
        known = pair[0] != ""
        if not known.any():
            continue
        truth, predicted = (keys[known] for keys in pair)
        by_class = phase_metrics.class_scores(predicted, truth)
        keys = [class_key(name) for name in single_label_classes(vocabulary)[head]]
        votes = np.nan_to_num(predictions[head][known], nan=1.0)  # a diverged model favours none
        by_class["ap"] = phase_metrics.class_average_precisions(votes, keys, truth)
        scores |= {f"{CLASS_SCORE_PREFIXES[head]}_{key}": each for key, each in by_class.items()}
        if head == "step":
            confidence = votes.max(1) / votes.sum(1).clip(min=1e-12)
            scores["step_ece"] = label_metrics.calibration_error(confidence, predicted == truth)
            scores["step_edit"] = phase_metrics.edit_score(predicted, truth)
            for key, overlap in _OVERLAPS.items():
                scores[key] = phase_metrics.segmental_f1(predicted, truth, overlap)
            relaxed = phase_metrics.relax_boundaries(predicted, truth, times[known])
            scores["step_accuracy_relaxed"] = 100 * (relaxed == truth).mean()
            by_class = phase_metrics.class_scores(relaxed, truth)
            scores |= {f"phase_{key}_relaxed": each for key, each in by_class.items()}
    if "risk" in predictions and (known := labels.known("risk")).any():
        scores |= risk_scores(
            risk_counts(predictions["risk"][known], labels.risk[known], times[known])
        )
    return scores


def score_forecasts(
    predictions: Predictions, truth: ForecastTargets, vocabulary: Vocabulary
) -> VideoScores:
    """The percent of next steps that are right, and the mean absolute errors in minutes."""
    scores: VideoScores = {}
    if "next_step" in predictions and (known := truth.next_step != "").any():
        keys = np.array([*map(class_key, vocabulary.steps), END])
        is_right = keys[predictions["next_step"].argmax(1)] == truth.next_step
        scores["next_step_accuracy"] = 100 * is_right[known].mean()
    for key, name, minutes in (
        ("step_change_mae", "step_change", truth.step_change),
        ("remaining_mae", "remaining", truth.remaining),
    ):
        if name in predictions:
            scores[key] = float(mean_of_known(abs(predictions[name] - minutes)))
    if "remaining_low" in predictions and (known := np.isfinite(truth.remaining)).any():
        low, high = (predictions[f"remaining_{end}"] for end in ("low", "high"))
        is_inside = (low <= truth.remaining) & (truth.remaining <= high)
        scores["remaining_coverage"] = 100 * is_inside[known].mean()
    return scores


def score_waits(predictions: Predictions, truth: np.ndarray, vocabulary: Vocabulary) -> VideoScores:
    """The anticipation scores, against the minutes (N, anticipated) until each thing begins."""
    scores: VideoScores = {}
    if "until" not in predictions:
        return scores
    steps = len(vocabulary.steps) if "step" in vocabulary.heads else 0
    names = [class_key(name) for name in vocabulary.anticipated]
    for prefix, own in (
        ("anticipation", slice(steps)),
        ("instrument_anticipation", slice(steps, None)),
    ):
        if names[own]:
            scores |= wait_scores(
                prefix, wait_counts(predictions["until"][:, own], truth[:, own], names[own])
            )
    if "until_low" in predictions:
        cap = STEP_CHANGE_CAP - 1e-3
        low, high, minutes = (
            each.clip(max=cap)
            for each in (predictions["until_low"], predictions["until_high"], truth)
        )
        # An interval of nothing but the cap is nearly always right, and would flatter the rest.
        if (counted := (minutes > 0) & ((minutes < cap) | (low < cap))).any():
            scores["anticipation_coverage"] = (
                100 * ((low <= minutes) & (minutes <= high))[counted].mean()
            )
    return scores


def average(videos: Sequence[VideoScores]) -> Scores:
    """The mean of each score over videos and then, if it has one value a class, over classes.

    NaN is skipped, and a score that no video has is left out. A `Pooled` score is that of
    all the videos' samples together.
    """
    scores: Scores = {}
    for key in dict.fromkeys(key for video in videos for key in video):
        values = [video[key] for video in videos if key in video]
        if all(isinstance(value, Pooled) for value in values):
            values = [Pooled.together(values)]
        if isinstance(values[0], dict):
            values = list(average_by_class(values).values())
        mean = mean_of_known(values)
        if key.removeprefix(KNN_PREFIX).startswith("ap_") and mean.ndim > 0:
            mean = mean_of_known(mean)
        if np.isfinite(mean).any():
            scores[key] = mean.tolist()
    return scores


def average_by_class(videos: Sequence[ByClass]) -> ByClass:
    """Each class's mean over the videos that have a value for it."""
    values: dict[str, list[float]] = {}
    for video in videos:
        for name, value in video.items():
            values.setdefault(name, []).append(value)
    return {name: sum(each) / len(each) for name, each in values.items()}


def average_folds(folds: Sequence[Sequence[VideoScores]]) -> Scores:
    """The mean over the folds of each fold's `average`, given its test videos' scores."""
    over_videos = average([video for fold in folds for video in fold])
    # With one video a fold, the videos are averaged before the classes, as within a fold.
    if all(len(fold) == 1 for fold in folds):
        return over_videos
    scores = average([average(fold) for fold in folds])
    pooled = {k for fold in folds for video in fold for k in video if isinstance(video[k], Pooled)}
    return scores | {key: over_videos[key] for key in pooled & over_videos.keys()}


def spread(folds: Sequence[Scores]) -> Scores:
    """The sample standard deviation over folds of each score that at least two of them have."""
    values = {key: [fold[key] for fold in folds if key in fold] for key in average(folds)}
    return {key: np.std(v, 0, ddof=1).tolist() for key, v in values.items() if len(v) > 1}


def unbeaten(scores: Scores, baselines: Mapping[str, Scores]) -> dict[str, list[str]]:
    """For each score, the baselines that the model does no better than, if there are any."""
    names_by_score: dict[str, list[str]] = {}
    for name, baseline in baselines.items():
        for key, score in scores.items():
            if key in baseline and gain(key, float(np.mean(score) - np.mean(baseline[key]))) <= 0:
                names_by_score.setdefault(key, []).append(name)
    return names_by_score


def selection_score(scores: Scores, hold_still: Scores) -> float:
    """The validation score that chooses a checkpoint: the mean of one score for each head.

    Each is scaled so that 1 is perfect. An error counts as 1 minus its ratio to that of the
    `hold_still` baseline, so it can be negative.
    """
    action_ap = "ap_ivt" if "ap_ivt" in scores else "ap_i"
    percents = ("step_accuracy", action_ap, "action_accuracy", "heatmap_hit")
    parts = [np.mean(scores[key]) / 100 for key in percents if key in scores]
    if "risk_auroc" in scores:
        parts.append(np.mean(scores["risk_auroc"]))
    for key in ("waypoint_mm", "rollout_error"):
        if key in scores and key in hold_still:
            parts.append(1 - np.mean(scores[key]) / max(float(np.mean(hold_still[key])), 1e-9))
    return float(np.mean(parts)) if parts else 0.0
