"""Scoring a video's predictions against its labels, and averaging over videos."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from medosjepa import label_metrics
from medosjepa.config import Vocabulary
from medosjepa.data.datasets.episode import class_key
from medosjepa.data.datasets.labels import Labels, class_numbers
from medosjepa.io.predictions import Predictions
from medosjepa.label_metrics import mean_of_known
from medosjepa.models.medos import MedOS

ROLLOUT_STEPS = 3
VideoScores = dict[str, float | np.ndarray]  # an AP has one value a class
Scores = dict[str, float | list[float]]


def score_video(found: Predictions, labels: Labels, words: Vocabulary) -> VideoScores:
    """Each score for which there are both predictions and labels."""
    scores: VideoScores = {}
    if "step" in found and (known := labels.known("step")).any():
        said = np.array(words.steps)[found["step"][known].argmax(1)]
        said, truth = np.array([class_key(name) for name in said]), labels.step[known]
        scores["step_accuracy"] = 100 * (said == truth).mean()
        scores["step_jaccard"] = label_metrics.jaccard(said, truth)
    if "action" in found and (known := labels.known("action")).any():
        chances, truth = found["action"][known], labels.action[known]
        for key, groups in words.action_groups.items():
            scores[key] = label_metrics.grouped_average_precision(chances, truth, groups)
        if not words.action_groups:
            right = chances.argmax(1) == class_numbers(truth, words.actions)
            scores["action_accuracy"] = 100 * right.mean()
    if "risk" in found and (known := labels.known("risk")).any():
        scores["risk_auroc"] = label_metrics.auroc(found["risk"][known], labels.risk[known])
    if "peak" in found and (known := labels.known("heatmap")).any():
        hits = label_metrics.inside_a_box(found["peak"][known], labels.boxes[known])
        scores["heatmap_hit"] = 100 * hits.mean()
    if "waypoints" in found and labels.known("waypoints").any():
        offsets = (found["waypoints"] - labels.waypoints)[..., :3]
        scores["waypoint_mm"] = mean_of_known(np.linalg.norm(offsets, axis=2))
    return scores


@torch.no_grad()
def score_rollouts(
    model: MedOS, states: np.ndarray, moves: np.ndarray, shuffled: bool
) -> VideoScores:
    """Three steps ahead from every sample. `shuffled` gives each the actions of another."""
    ahead = np.arange(len(moves) - ROLLOUT_STEPS)[:, None] + np.arange(ROLLOUT_STEPS)
    ahead = ahead[np.isfinite(moves[ahead]).all((1, 2))]
    if not len(ahead):
        return {}
    actions = np.random.default_rng(0).permutation(moves[ahead]) if shuffled else moves[ahead]
    start, end = states[ahead[:, 0]], states[ahead[:, -1] + 1]
    device = next(model.parameters()).device
    tensors = (
        torch.tensor(array, dtype=torch.float32, device=device) for array in (start, actions)
    )
    reached = model.rollout(*tensors)[:, -1].cpu().numpy()
    error = np.square(reached - end).sum() / max(np.square(start - end).sum(), 1e-12)
    return {"rollout_error": error} | (
        {} if shuffled else {"state_deviation": states.std(0).mean()}
    )


def average(videos: Sequence[Mapping[str, float | np.ndarray | list[float]]]) -> Scores:
    """Over videos and then, for an AP, over classes. A score that no video has is left out."""
    scores: Scores = {}
    for key in dict.fromkeys(key for video in videos for key in video):
        mean = mean_of_known([video[key] for video in videos if key in video])
        mean = mean_of_known(mean) if key.startswith("ap_") and mean.ndim else mean
        if np.isfinite(mean).any():
            scores[key] = mean.tolist()
    return scores


def spread(folds: Sequence[Scores]) -> Scores:
    """The standard deviation of each score that at least two folds have."""
    values = {key: [fold[key] for fold in folds if key in fold] for key in average(folds)}
    return {key: np.std(v, 0, ddof=1).tolist() for key, v in values.items() if len(v) > 1}


def merit(scores: Scores, still: Scores) -> float:
    """One number for choosing a checkpoint: the mean of one score a head, each from 0 to 1."""
    actions = "ap_ivt" if "ap_ivt" in scores else "ap_i"
    percents = ("step_accuracy", actions, "action_accuracy", "heatmap_hit")
    parts = [np.mean(scores[key]) / 100 for key in percents if key in scores]
    if "risk_auroc" in scores:
        parts.append(np.mean(scores["risk_auroc"]))
    for key in ("waypoint_mm", "rollout_error"):
        if key in scores:
            parts.append(1 - np.mean(scores[key]) / max(float(np.mean(still[key])), 1e-9))
    return float(np.mean(parts)) if parts else 0.0
