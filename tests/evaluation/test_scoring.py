import numpy as np
import pytest

from medosjepa.core.settings.medos import Vocabulary
from medosjepa.datasets.labels import Labels
from medosjepa.evaluation.scoring import average, score_video, spread, unbeaten

GROUPS = {"ap_ivt": (0, 1, 2, 3), "ap_i": (0, 0, 1, 2)}
TRIPLETS = Vocabulary(actions=tuple("abcd"), action_groups=GROUPS)


def labels(count, **given):
    shapes = {"risk": (), "boxes": (1, 4), "waypoints": (3, 6), "moves": (7,)}
    absent = {name: np.full((count, *shape), np.nan) for name, shape in shapes.items()}
    absent |= {"step": np.full(count, ""), "action": np.full(count, "")}
    return Labels(**absent | {name: np.array(values) for name, values in given.items()})


def plain_ap(scores, truth):
    """Average precision: the sum over distinct thresholds of precision times gain in recall."""
    total = recalled = 0
    for threshold in sorted(set(scores), reverse=True):
        selected = truth[scores >= threshold]
        total += (selected.sum() - recalled) / truth.sum() * selected.mean()
        recalled = selected.sum()
    return 100 * total


def triplet_videos():
    rng = np.random.default_rng(0)
    # The third class occurs in one video, and the fourth in none.
    rates = ([0.3, 0.3, 0.3, 0], [0.5, 0.2, 0, 0])
    return [(rng.random((40, 4)).round(1), 1.0 * (rng.random((40, 4)) < rate)) for rate in rates]


def test_ap_takes_each_groups_maximum_then_averages_videos_before_classes():
    videos = triplet_videos()
    scores = average(
        [score_video({"action": s}, labels(40, action=t), TRIPLETS) for s, t in videos]
    )

    def over_videos(members):
        pairs = [(s[:, members].max(1), t[:, members].max(1)) for s, t in videos]
        return np.mean([plain_ap(s, t) for s, t in pairs if t.any()])

    assert scores["ap_ivt"] == pytest.approx(np.mean([over_videos([k]) for k in range(3)]))
    assert scores["ap_i"] == pytest.approx(np.mean([over_videos([0, 1]), over_videos([2])]))


def test_a_perfect_predictor_scores_100_though_classes_are_absent():
    scored = [
        score_video({"action": t}, labels(40, action=t), TRIPLETS) for _, t in triplet_videos()
    ]
    assert average(scored) == pytest.approx({"ap_ivt": 100, "ap_i": 100})


def test_scores_of_a_case_worked_by_hand():
    box = [[0.0, 0.0, 0.5, 0.25]]
    nothing = [[np.nan] * 4]
    truth = labels(
        4,
        step=["first", "first", "second", ""],
        risk=[0, 1, 0, 1.0],
        boxes=[box, box, nothing, nothing],
        waypoints=np.tile([3.0, 4, 0, 9, 9, 9], (4, 3, 1)) * [[1], [2], [np.nan]],
    )
    predictions = {
        "step": np.eye(2)[[0, 1, 1, 0]],
        "risk": np.array([0.1, 0.4, 0.5, 0.9]),
        "peak": np.array([[0.4, 0.2], [0.2, 0.4], [0.1, 0.1], [0.1, 0.1]]),
        "waypoints": np.zeros((4, 3, 6)),
    }
    scores = score_video(predictions, truth, Vocabulary())
    np.testing.assert_array_equal(scores.pop("waypoint_mm"), [5, 10, np.nan])
    expected = {"step_accuracy": 200 / 3, "step_jaccard": 50, "risk_auroc": 0.75, "heatmap_hit": 50}
    assert scores == pytest.approx(expected)


def test_the_spread_is_over_the_folds_that_have_a_score():
    assert spread([{"a": 1.0, "b": 5.0}, {"a": 3.0}]) == pytest.approx({"a": 2**0.5})


def test_a_baseline_is_beaten_by_a_higher_score_or_a_lower_error():
    scores = {"step_accuracy": 30, "heatmap_hit": 50, "waypoint_mm": [1, 5], "rollout_error": 0.7}
    baselines = {
        "majority": {"step_accuracy": 20, "heatmap_hit": 50},
        "clock": {"step_accuracy": 35},
        "hold_still": {"waypoint_mm": [2, 3], "rollout_error": 1},
    }
    assert unbeaten(scores, baselines) == {
        "step_accuracy": ["clock"],
        "heatmap_hit": ["majority"],
        "waypoint_mm": ["hold_still"],
    }
