"""Trivial baselines that see no image. A useful model has to beat them."""

from collections.abc import Sequence

import numpy as np

from medosjepa.core.constants import WAYPOINT_SECONDS
from medosjepa.core.settings.medos import Vocabulary
from medosjepa.datasets.episode import class_indices
from medosjepa.datasets.labels import Labels
from medosjepa.datasets.predictions import Predictions
from medosjepa.evaluation.label_metrics import inside_a_box, mean_of_known

_CLOCK_NEIGHBOURS = 0.1  # the fraction of the training labels, nearest in time, that vote
# The candidates for a constant heatmap peak: a 24 x 24 grid, as fractions of the image.
_FIXED_POINTS = (np.mgrid[:24, :24].reshape(2, -1).T + 0.5) / 24


class Baselines:
    """The baselines for a vocabulary's heads, fitted on the same labels as the model.

    - "majority" gives each head one constant answer.
    - "clock" votes for the step by the time since the video's start.
    - "hold_still" and "constant_velocity" extrapolate the robot's movement to the waypoints.

    Args:
        labels: Each training video's.
        times: The (N,) seconds of each training video's samples.
    """

    def __init__(
        self, labels: Sequence[Labels], times: Sequence[np.ndarray], vocabulary: Vocabulary
    ) -> None:
        self._heads = vocabulary.heads
        self._majority: Predictions = {}
        if "step" in vocabulary.heads:
            steps = class_indices(np.concatenate([each.step for each in labels]), vocabulary.steps)
            labelled = steps >= 0
            step_times = np.concatenate(times)[labelled]
            self._step_times = np.sort(step_times)
            votes = np.eye(len(vocabulary.steps))[steps[labelled][step_times.argsort()]]
            # Row i counts each step among the i earliest labels, so a window is one subtraction.
            self._votes_before = np.vstack([np.zeros_like(votes[:1]), votes.cumsum(0)])
            self._majority["step"] = votes.mean(0)
        if "action" in vocabulary.heads:
            actions = np.concatenate([each.action for each in labels])
            if vocabulary.action_groups:
                self._majority["action"] = np.nan_to_num(mean_of_known(actions))
            else:
                indices = class_indices(actions, vocabulary.actions)
                self._majority["action"] = np.bincount(indices[indices >= 0])
        if "risk" in vocabulary.heads:
            self._majority["risk"] = mean_of_known(np.concatenate([each.risk for each in labels]))
        if "heatmap" in vocabulary.heads:
            self._majority["peak"] = _best_fixed_point(labels)

    def __call__(
        self, times: np.ndarray, velocity: np.ndarray | None = None
    ) -> dict[str, Predictions]:
        """Each baseline's predictions for a video, by name. Class scores may be counts of votes.

        Args:
            times: (N,) seconds.
            velocity: (N, tools, MOVEMENT) a second, if the video has a robot's log.
        """
        majority = {
            name: np.broadcast_to(answer, (len(times), *answer.shape))
            for name, answer in self._majority.items()
        }
        predictions = {"majority": majority}
        if "step" in self._heads:
            predictions["clock"] = {"step": self._step_votes(times)}
        if "waypoints" in self._heads and velocity is not None:
            # Of the first tool, without its gripper.
            waypoints = velocity[:, :1, :6] * np.array(WAYPOINT_SECONDS)[:, None]
            predictions["hold_still"] = {"waypoints": np.zeros_like(waypoints)}
            predictions["constant_velocity"] = {"waypoints": waypoints}
        return predictions

    def _step_votes(self, times: np.ndarray) -> np.ndarray:
        """(N, steps): how many of the training labels around each time have each step."""
        total = len(self._step_times)
        centre = np.searchsorted(self._step_times, times)
        radius = int(np.ceil(_CLOCK_NEIGHBOURS / 2 * total))
        low = (centre - radius).clip(0, total)
        high = (centre + radius).clip(0, total)
        return self._votes_before[high] - self._votes_before[low]


def _best_fixed_point(labels: Sequence[Labels]) -> np.ndarray:
    """The (x, y) that lies inside a box in the most training frames."""
    boxes = [each.boxes[each.known("heatmap")] for each in labels]
    hits = [sum(inside_a_box(point, each).sum() for each in boxes) for point in _FIXED_POINTS]
    return _FIXED_POINTS[np.argmax(hits)]
