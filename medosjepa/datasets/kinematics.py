"""Robot kinematics: the tools' poses, and the states, actions and waypoints derived from them.

A movement has MOVEMENT numbers: a change of position in mm and a rotation vector in radians, both
in the robot's axes, and then the change of the gripper's opening.
"""

from dataclasses import dataclass

import numpy as np

from medosjepa.core.constants import PAST_SECONDS, WAYPOINT_SECONDS

TIME_TOLERANCE = 2e-3  # seconds by which a row may be late and still count; files round their times
_STALE_SECONDS = 1.0  # a pose older than this counts as unknown
_VELOCITY_SECONDS = 0.1  # the span of the backward difference in `velocity`


def rotation_matrices(vectors: np.ndarray) -> np.ndarray:
    """Rotation matrices from rotation vectors, by Rodrigues' formula.

    Args:
        vectors: (..., 3), each the axis times the angle in radians.

    Returns:
        (..., 3, 3), NaN for a vector that holds NaN.
    """
    # scipy's Rotation.from_rotvec rounds differently. Waypoint labels derive from these matrices,
    # and a stored fine-tuning run resumes only if its labels hash to the same bytes as before.
    angle = np.linalg.norm(vectors, axis=-1)[..., None, None] / np.pi
    cross = np.cross(np.eye(3), vectors[..., None, :])
    return np.eye(3) + np.sinc(angle) * cross + np.sinc(angle / 2) ** 2 / 2 * cross @ cross


def rotation_vectors(matrices: np.ndarray) -> np.ndarray:
    """Rotation vectors from rotation matrices, for angles below 180 degrees.

    Args:
        matrices: (..., 3, 3).

    Returns:
        (..., 3), each the axis times the angle in radians.
    """
    # scipy's Rotation.from_matrix refuses a degenerate matrix, which a robot's log can hold.
    skew = (matrices - matrices.swapaxes(-1, -2))[..., [2, 0, 1], [1, 2, 0]] / 2
    cosine = (np.trace(matrices, axis1=-2, axis2=-1) - 1) / 2
    angle = np.arctan2(np.linalg.norm(skew, axis=-1), cosine)
    return skew / np.sinc(angle / np.pi).clip(1e-6)[..., None]


@dataclass(frozen=True)
class Kinematics:
    """A robot's log: K rows of poses for each tool. Waypoints are predicted for the first tool."""

    time: np.ndarray  # (K,) seconds, increasing
    position: np.ndarray  # (K, tools, 3) in mm
    rotation: np.ndarray  # (K, tools, 3, 3)
    gripper: np.ndarray  # (K, tools), the opening in the log's own unit

    @property
    def tools(self) -> int:
        return self.position.shape[1]

    def state(self, times: np.ndarray) -> np.ndarray:
        """The robot state that the model reads. It is causal: no later row is used.

        Args:
            times: (N,) seconds.

        Returns:
            (N, tools, TOOL_STATE): the pose, then the movement since each of PAST_SECONDS ago.
            NaN where the pose is unknown.
        """
        now = self._row_at(times)
        rotation = self.rotation[now].reshape(len(times), self.tools, 9)
        parts = [self.position[now], rotation, self.gripper[now, :, None]]
        parts += [self._movement(self._row_at(times - past), now) for past in PAST_SECONDS]
        return np.where(self._is_fresh(times)[:, None, None], np.concatenate(parts, -1), np.nan)

    def movement(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """The movement between two times. Only the positions are interpolated between rows.

        Args:
            start: (N,) seconds.
            end: (N,) seconds.

        Returns:
            (N, tools, MOVEMENT). NaN where either pose is unknown, or the log stops before `end`.
        """
        moved = self._movement(self._row_at(start), self._row_at(end))
        for tool, axis in np.ndindex(self.tools, 3):
            coordinate = self.position[:, tool, axis]
            before = np.interp(start, self.time, coordinate)
            after = np.interp(end, self.time, coordinate)
            moved[:, tool, axis] = after - before
        within_log = end <= self.time[-1] + TIME_TOLERANCE
        known = self._is_fresh(start) & self._is_fresh(end) & within_log
        return np.where(known[:, None, None], moved, np.nan)

    def logged_movement(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """As `movement`, but with no interpolation, so that no row after `end` is looked at."""
        moved = self._movement(self._row_at(start), self._row_at(end))
        return np.where((self._is_fresh(start) & self._is_fresh(end))[:, None, None], moved, np.nan)

    def velocity(self, times: np.ndarray) -> np.ndarray:
        """The velocity, by a backward difference.

        Args:
            times: (N,) seconds.

        Returns:
            (N, tools, MOVEMENT) a second. Zero where the pose is unknown or has no row before it.
        """
        now = self._row_at(times)
        before = np.minimum(self._row_at(times - _VELOCITY_SECONDS), now - 1).clip(0)
        known = self._is_fresh(times) & (before < now)
        seconds = np.where(known, self.time[now] - self.time[before], np.inf)
        return self._movement(before, now) / seconds[:, None, None]

    def waypoints(self, times: np.ndarray) -> np.ndarray:
        """The waypoint head's targets: the first tool's movement up to each of WAYPOINT_SECONDS.

        Args:
            times: (N,) seconds.

        Returns:
            (N, 3, 6): for each horizon, the change of position in mm and the rotation vector in
            radians. NaN where that movement is unknown.
        """
        ahead = [self.movement(times, times + seconds) for seconds in WAYPOINT_SECONDS]
        return np.stack(ahead, 1)[:, :, 0, :6]

    def _row_at(self, times: np.ndarray) -> np.ndarray:
        """The index of the latest row at each time, and 0 before the log starts."""
        return (np.searchsorted(self.time, times + TIME_TOLERANCE, side="right") - 1).clip(0)

    def _is_fresh(self, times: np.ndarray) -> np.ndarray:
        """Whether the pose is known at each time: the log has started, and its row is recent."""
        age = times - self.time[self._row_at(times)]
        return (age >= -TIME_TOLERANCE) & (age <= _STALE_SECONDS)

    def _movement(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """(N, tools, MOVEMENT) between two arrays of row indices."""
        turn = rotation_vectors(self.rotation[last] @ self.rotation[first].swapaxes(-1, -2))
        opening = (self.gripper[last] - self.gripper[first])[..., None]
        return np.concatenate([self.position[last] - self.position[first], turn, opening], -1)
