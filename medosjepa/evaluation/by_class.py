"""Test scores for each class, under the classes' names, and confusion matrices.

The videos may come from several folds and seeds, whose models need not know the same classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from medosjepa.core.keys import class_key
from medosjepa.datasets.episode import class_indices
from medosjepa.evaluation.anticipation_metrics import POOLED
from medosjepa.evaluation.phase_metrics import ByClass
from medosjepa.evaluation.scoring import (
    CLASS_SCORE_PREFIXES,
    MODEL,
    ScoredVideo,
    Scores,
    average_by_class,
    scores_of,
    single_label_classes,
)
from medosjepa.evaluation.segmentation_metrics import counts_by_class

# These letters make up the keys of the AP scores, such as "ap_iv".
PARTS_OF_A_TRIPLET = {"i": "instrument", "v": "verb", "t": "target"}
# One video's scores as they are saved. A score with a value for each class has them by name.
NamedScores = dict[str, float | list[float] | ByClass]


@dataclass(frozen=True)
class Confusion:
    """Labelled samples, counted by their true class (rows) and their predicted one (columns)."""

    classes: list[str]
    counts: list[list[int]]


def class_names(head: str, videos: Sequence[ScoredVideo]) -> dict[str, str]:
    """The name of each class key of a single-label head, in the order of the videos' labels."""
    names: dict[str, str] = {}
    predicted = [video for video in videos if head in video.predicted_classes]
    for video in predicted:
        for name in single_label_classes(video.vocabulary)[head]:
            names.setdefault(class_key(name), name)
    for video in predicted:
        for key in filter(None, np.unique(video.predicted_classes[head][0]).tolist()):
            names.setdefault(key, key)
    places: dict[str, list[float]] = {}  # how far through each video a class lies, on average
    for truth in (video.predicted_classes[head][0] for video in predicted):
        for key in np.unique(truth).tolist():
            places.setdefault(key, []).append(np.flatnonzero(truth == key).mean() / len(truth))
    return dict(sorted(names.items(), key=lambda item: float(np.mean(places.get(item[0], 2)))))


def confusions(videos: Sequence[ScoredVideo]) -> dict[str, Confusion]:
    """The confusion matrix of each single-label head, summed over the videos."""
    matrices = {}
    for head in CLASS_SCORE_PREFIXES:
        names = list(class_names(head, videos).values())
        counts = np.zeros((len(names), len(names)), int)
        for video in videos:
            if head in video.predicted_classes:
                truth, predicted = (class_indices(k, names) for k in video.predicted_classes[head])
                np.add.at(counts, (truth[truth >= 0], predicted[truth >= 0]), 1)
        if counts.any():
            matrices[head] = Confusion(names, counts.tolist())
    return matrices


def named_scores(videos: Sequence[ScoredVideo], predictor: str = MODEL) -> list[NamedScores]:
    """Each video's scores for the model or a baseline, without the undefined ones."""
    names = {prefix: class_names(head, videos) for head, prefix in CLASS_SCORE_PREFIXES.items()}
    named = []
    for video in videos:
        scores: NamedScores = {}
        for key, value in video.scores.get(predictor, {}).items():
            if isinstance(value, dict):
                spelling = names[key.partition("_")[0]]
                scores[key] = {spelling[each]: score for each, score in value.items()}
            elif key in video.vocabulary.action_groups:
                groups = zip(video.vocabulary.group_names(key), np.ravel(value), strict=True)
                scores[key] = {name: float(ap) for name, ap in groups if np.isfinite(ap)}
            elif np.isfinite(value).any():
                scores[key] = np.asarray(value).tolist()
        named.append(scores)
    return named


@dataclass(frozen=True)
class FoldScores:
    """One predictor's saved test scores in one fold. All but `metrics` are by video."""

    metrics: Scores
    videos: dict[str, NamedScores]
    calibration: dict[str, list[float]]  # the bins that `step_ece` pools
    pixels: dict[str, dict[str, list[int]]]  # by class, what the scores of masks pool
    counts: dict[str, dict[str, dict[str, float]]]  # by the keys of `POOLED`, what those pool


def fold_scores(videos: Sequence[ScoredVideo], predictor: str = MODEL) -> FoldScores:
    own = {video.name: video.scores[predictor] for video in videos}
    return FoldScores(
        scores_of(predictor, videos),
        dict(zip(own, named_scores(videos, predictor), strict=True)),
        {name: s["step_ece"].counts.tolist() for name, s in own.items() if "step_ece" in s},
        {name: counts_by_class(s) for name, s in own.items() if "miou" in s},
        {name: {k: dict(s[k].counts) for k in POOLED if k in s} for name, s in own.items()},
    )


def scores_by_class(videos: Sequence[ScoredVideo], predictor: str = MODEL) -> dict[str, ByClass]:
    """For each score that has a value a class: its mean over the videos that show each class."""
    by_key: dict[str, list[ByClass]] = {}
    for scores in named_scores(videos, predictor):
        for key, value in scores.items():
            if isinstance(value, dict):
                by_key.setdefault(key, []).append(value)
    return {key: average_by_class(values) for key, values in by_key.items()}
