from functools import cache
from itertools import groupby

import numpy as np
import pytest
from sklearn import metrics

from medosjepa.core.settings.medos import Vocabulary
from medosjepa.evaluation import phase_metrics
from medosjepa.evaluation.by_class import confusions, scores_by_class
from medosjepa.evaluation.scoring import (
    MODEL,
    ScoredVideo,
    predicted_classes_of,
    score_classes_and_segments,
    scores_of,
)

from .test_scoring import labels, plain_ap


def keys(text):
    return np.array([letter.strip() for letter in text])


def scored(predicted, truth, steps="abc"):
    """A video with one sample a second and a letter a sample. A space has no label."""
    vocabulary = Vocabulary(steps=tuple(steps))
    predictions = {"step": np.eye(len(steps))[[steps.lower().index(each) for each in predicted]]}
    times = np.arange(len(truth))
    known = labels(len(truth), step=keys(truth))
    scores = score_classes_and_segments(predictions, known, vocabulary, times)
    classes = predicted_classes_of(predictions, known, vocabulary)
    return ScoredVideo("video", {MODEL: scores}, vocabulary, times, classes)


def test_each_classes_scores_and_the_confusion_matrix_are_scikit_learns():
    rng = np.random.default_rng(0)
    predicted, truth = rng.choice(list("abc"), (2, 60))
    video = scored(predicted, truth)
    expected = {
        "precision": metrics.precision_score,
        "recall": metrics.recall_score,
        "f1": metrics.f1_score,
        "jaccard": metrics.jaccard_score,
    }
    for name, score in expected.items():
        by_class = dict(zip("abc", 100 * score(truth, predicted, average=None), strict=True))
        assert video.scores[MODEL][f"phase_{name}"] == pytest.approx(by_class)
    in_order = sorted("abc", key=lambda name: np.flatnonzero(truth == name).mean())
    matrix = metrics.confusion_matrix(truth, predicted, labels=in_order)
    confusion = confusions([video, video])["step"]
    assert (confusion.classes, confusion.counts) == (in_order, (2 * matrix).tolist())


def test_ap_ranks_by_each_samples_share_of_votes_and_an_unknown_class_scores_chance():
    rng = np.random.default_rng(0)
    votes = rng.integers(1, 9, (40, 2))
    truth = rng.choice(list("abz"), 40)
    shares = votes / votes.sum(1, keepdims=True)
    expected = {key: plain_ap(shares[:, i], truth == key) for i, key in enumerate("ab")}
    expected["z"] = 100 * np.mean(truth == "z")
    assert phase_metrics.class_average_precisions(votes, "ab", truth) == pytest.approx(expected)


def test_videos_are_averaged_before_phases_even_where_the_models_classes_differ():
    # The first video has no c, and the second one's model knows no b and spells a otherwise.
    videos = [scored("aacb", "aabb"), scored("aaacc", "aabc ", steps="cA")]
    by_class = scores_by_class(videos)
    assert by_class["phase_recall"] == {"a": 100, "b": 25, "c": 100}
    assert by_class["phase_precision"] == pytest.approx({"a": 250 / 3, "b": 100, "c": 100})
    assert by_class["phase_f1"] == pytest.approx({"a": 90, "b": 100 / 3, "c": 100})
    assert scores_of(MODEL, videos)["phase_recall"] == 75
    assert confusions(videos)["step"].counts == [[4, 0, 0], [1, 1, 1], [0, 0, 1]]


@pytest.mark.parametrize(
    ("predicted", "wrong"),
    [
        ("a" * 40 + "b" * 20 + "c" * 30, 0),  # 10 s late
        ("a" * 42 + "b" * 18 + "c" * 30, 2),
        ("a" * 20 + "b" * 40 + "c" * 30, 0),  # 10 s early
        ("a" * 17 + "b" * 43 + "c" * 30, 3),
        ("a" * 28 + "c" * 4 + "b" * 28 + "c" * 30, 4),  # c does not meet a here
        # The published script would clear the first five, because b's last ten are early.
        ("a" * 30 + "c" * 5 + "b" * 15 + "c" * 40, 5),
    ],
)
def test_relaxing_forgives_only_a_change_that_is_up_to_ten_seconds_off(predicted, wrong):
    scores = scored(predicted, "a" * 30 + "b" * 30 + "c" * 30).scores[MODEL]
    assert scores["step_accuracy_relaxed"] == pytest.approx(100 * (1 - wrong / 90))
    for name in ("precision", "recall", "f1", "jaccard"):
        by_class = scores[f"phase_{name}_relaxed"].values()
        assert max(by_class) <= 100 and (min(by_class) == 100) == (wrong == 0)


def test_relaxing_counts_seconds_and_not_samples():
    relaxed = phase_metrics.relax_boundaries(keys("aaaaaa"), keys("aabbbb"), 4.0 * np.arange(6))
    assert "".join(relaxed) == "aabbaa"
    # Over an unlabelled minute, nobody knows where the change was.
    relaxed = phase_metrics.relax_boundaries(keys("baa"), keys("abb"), np.array([0, 60, 61]))
    assert "".join(relaxed) == "baa"


def test_the_edit_score_is_levenshteins_distance_between_the_segments():
    @cache
    def distance(a, b):
        if not (a and b):
            return len(a + b)
        replaced = distance(a[1:], b[1:]) + (a[0] != b[0])
        return min(replaced, distance(a[1:], b) + 1, distance(a, b[1:]) + 1)

    kitten = phase_metrics.edit_score(keys("kkitxeen"), keys("sitxinng"))
    assert kitten == pytest.approx(100 * 4 / 7)
    for pair in np.random.default_rng(0).choice(list("aabc"), (50, 2, 14)):
        a, b = ("".join(key for key, _ in groupby(each)) for each in pair)
        expected = 100 * (1 - distance(a, b) / max(len(a), len(b)))
        assert phase_metrics.edit_score(*pair) == pytest.approx(expected)


def test_segmental_f1_of_a_case_worked_by_hand():
    # The predicted segments' overlaps are 1/2, 0, 3/10 (with a segment that is taken), 1/5 and 1/3.
    truth = "aaaaaaaaaabbbbbcc "
    guess = "aaaaaccaaabcccccca"
    scores = scored(guess, truth).scores[MODEL]
    assert [scores[f"step_f1_{k}"] for k in (10, 25, 50)] == [75, 50, 25]
    assert scores["step_edit"] == 60
