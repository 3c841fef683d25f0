"""TAP-Vid's scores of point tracking (Doersch et al., NeurIPS 2022), in its `first` mode."""

from collections.abc import Callable

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.keys import class_key
from medosjepa.tracking.marks import Marks
from medosjepa.tracking.tracker import Positions
from medosjepa.video.frames import Size

THRESHOLDS = np.array([1, 2, 4, 8, 16])  # in pixels of a picture that is scaled to SIDE x SIDE
SIDE = 256


class TrackScores:
    """Counts one video's hits and misses, a frame at a time."""

    def __init__(self, size: Size) -> None:
        self._scale = SIDE / np.array(size)
        self._cases = 0
        self.visible = 0
        self._right_visibility = 0
        self._said_visible = 0
        self._near = np.zeros(len(THRESHOLDS))
        self._near_and_said_visible = np.zeros(len(THRESHOLDS))

    def add(self, truth: np.ndarray, places: np.ndarray, said_visible: np.ndarray) -> None:
        """Count N points in a frame after their start.

        Args:
            truth: (N, 2) in pixels, and NaN for a point that is hidden.
            places: (N, 2), the estimates.
            said_visible: (N,) bool.
        """
        visible = np.isfinite(truth[:, 0])
        near = np.linalg.norm((places - truth) * self._scale, axis=1)[:, None] < THRESHOLDS
        self._cases += len(truth)
        self.visible += visible.sum()
        self._right_visibility += (visible == said_visible).sum()
        self._said_visible += said_visible.sum()
        self._near += near.sum(0)
        self._near_and_said_visible += near[said_visible].sum(0)

    def percents(self) -> dict[str, float]:
        """The three scores, in percent."""
        hits = self._near_and_said_visible
        jaccard = hits / np.maximum(self.visible + self._said_visible - hits, 1)
        return {
            "position_accuracy": 100 * float(self._near.mean() / max(self.visible, 1)),
            "occlusion_accuracy": 100 * float(self._right_visibility / max(self._cases, 1)),
            "average_jaccard": 100 * float(jaccard.mean()),
        }


class TruthScorer:
    """Scores tracks, and points that stay put, in each marked frame after a point's start."""

    def __init__(
        self, starts: Marks, truth: Marks, size: Size, warn: Callable[[str], None]
    ) -> None:
        """`starts` has one sighting of each point. Points are paired with `truth` by name."""
        true_index = {class_key(name): index for index, name in enumerate(truth.names)}
        paired = np.array([true_index.get(class_key(name), -1) for name in starts.names])
        self._scored = np.flatnonzero(paired >= 0)
        self._true_index = paired[self._scored]
        self._start_frames = starts.frames[self._scored]
        self._start_places = starts.places[self._scored]
        self._truth = truth
        self._warn = warn
        self._model = TrackScores(size)
        self._still = TrackScores(size)
        last_seen = np.full(len(truth.names), -1)
        np.maximum.at(last_seen, truth.points, truth.frames)
        if not (last_seen[self._true_index] > self._start_frames).any():
            raise UserError(
                "--truth marks none of the points after its start, so nothing can be scored. "
                "Give later marks, under the points' own names."
            )
        if unpaired := [name for name, each in zip(starts.names, paired, strict=True) if each < 0]:
            warn(f"{len(unpaired)} point(s), such as {unpaired[0]}, have no truth and no score.")

    def add(self, number: int, positions: Positions) -> None:
        """Count the frame with this number, if it is marked."""
        if number not in self._truth.marked_frames:
            return
        has_started = self._start_frames < number
        truth = self._truth.in_frame(number)[self._true_index[has_started]]
        scored = self._scored[has_started]
        self._model.add(truth, positions.places[scored], positions.visible[scored])
        self._still.add(truth, self._start_places[has_started], np.ones(len(scored), bool))

    def percents(self) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
        """The model's scores, and the baseline's by its name."""
        if not self._model.visible:
            self._warn("--fps leaves out every frame that --truth marks, so nothing is scored.")
            return {}, {}
        return self._model.percents(), {"hold_still": self._still.percents()}
