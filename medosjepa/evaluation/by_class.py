"""Test scores for each class, under the classes' names, and confusion matrices.

The videos may come from several folds and seeds, whose models need not know the same classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from medosjepa.core.settings.medos import Vocabulary
from medosjepa.datasets.episode import class_indices, class_key
from medosjepa.evaluation.phase_metrics import ByClass
from medosjepa.evaluation.scoring import (
    CLASS_SCORE_PREFIXES,
    MODEL,
    ScoredVideo,
    average_by_class,
    single_label_classes,
)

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
    """The name of each class key of a single-label head: the models' classes, then all others."""
    names: dict[str, str] = {}
    predicted = [video for video in videos if head in video.predicted_classes]
    for video in predicted:
        for name in single_label_classes(video.vocabulary)[head]:
            names.setdefault(class_key(name), name)
    for video in predicted:
        for key in filter(None, np.unique(video.predicted_classes[head][0]).tolist()):
            names.setdefault(key, key)
    return names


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
                groups = zip(_group_names(key, video.vocabulary), np.ravel(value), strict=True)
                scores[key] = {name: float(ap) for name, ap in groups if np.isfinite(ap)}
            elif np.isfinite(value).any():
                scores[key] = np.asarray(value).tolist()
        named.append(scores)
    return named


def scores_by_class(videos: Sequence[ScoredVideo], predictor: str = MODEL) -> dict[str, ByClass]:
    """For each score that has a value a class: its mean over the videos that show each class."""
    by_key: dict[str, list[ByClass]] = {}
    for scores in named_scores(videos, predictor):
        for key, value in scores.items():
            if isinstance(value, dict):
                by_key.setdefault(key, []).append(value)
    return {key: average_by_class(values) for key, values in by_key.items()}


def _group_names(key: str, vocabulary: Vocabulary) -> list[str]:
    """The names of one AP score's groups, which are all different.

    A triplet is called "instrument,verb,target", and its group takes the parts that `key` has
    letters for. Otherwise a group has the whole name of its first class.
    """
    groups = vocabulary.action_groups[key]
    firsts = [vocabulary.actions[groups.index(group)] for group in np.unique(groups)]
    if any(name.count(",") != 2 for name in firsts):
        return firsts
    triplets = [dict(zip(PARTS_OF_A_TRIPLET, name.split(","), strict=True)) for name in firsts]
    names = [", ".join(parts[letter] for letter in key.removeprefix("ap_")) for parts in triplets]
    return names if len(set(names)) == len(names) else firsts
