"""Following points through a video with optical flow.

A chain of frame-to-frame flows drifts, and an instrument that passes carries a point away for
good. So, as in MFT (Neoral, Serych and Matas, WACV 2024), each keyframe is linked to several
earlier ones, and each point takes the link that leaves the least doubt about it.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from medosjepa.core.errors import UserError
from medosjepa.core.settings.config import Quality
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.motion.video_flow import FlowFrame
from medosjepa.tracking.links import Link, look_difference, looks
from medosjepa.tracking.marks import Marks
from medosjepa.video.frames import Frame, Size

_MAX_PIXELS = 120_000  # of the frames between which flow is estimated
_KEYFRAME_SECONDS = 0.25
_RECENT_KEYFRAMES = 4  # always kept. While no point is lost, the oldest serves as an anchor
_MAX_KEYFRAMES = 24  # including those where points start, or where lost ones were last seen
_LOOK_SCALE = 0.032  # the change of a point's look since its start that counts as a doubt of 1


@dataclass(frozen=True)
class Positions:
    """Where N points are in one frame."""

    places: np.ndarray  # (N, 2), x and y in pixels. NaN for a point that has not started
    # (N,), summed over the links from each point's start. It is infinite where a point is hidden.
    doubts: np.ndarray

    @property
    def visible(self) -> np.ndarray:
        return np.isfinite(self.doubts)


@dataclass(frozen=True, eq=False)
class _Keyframe:
    frame: FlowFrame
    time: float  # seconds
    positions: Positions


def follow_marks(
    model: MCJEPA, quality: Quality, frames: Iterable[Frame], starts: Marks, size: Size
) -> Iterator[tuple[Frame, Positions]]:
    """Each frame from the first start on, with the points' positions in pixels of `size`."""
    shrink = max(math.sqrt(size[0] * size[1] / _MAX_PIXELS), 1)
    small = max(round(size[0] / shrink), 1), max(round(size[1] / shrink), 1)
    scale = np.divide(small, size)
    tracker = _Tracker(len(starts.names), quality)
    pending = set(starts.frames.tolist())
    first_number = min(pending)
    for frame in frames:
        pending.discard(frame.number)
        if pending and frame.number > min(pending):
            break
        if frame.number >= first_number:
            new_places = (starts.in_frame(frame.number) + 0.5) * scale - 0.5
            found = tracker.step(FlowFrame.of(model, frame.pixels(small)), frame.time, new_places)
            yield frame, Positions((found.places + 0.5) / scale - 0.5, found.doubts)
    if pending:
        raise UserError(f"Frame {min(pending)} is damaged. Mark its points in another frame.")


class _Tracker:
    """Follows points through frames that are given in order. It holds a bounded number of them."""

    def __init__(self, count: int, quality: Quality) -> None:
        """Prepare for `count` points. `quality` is that of the flow between keyframes."""
        self._quality = quality
        self._unstarted = Positions(np.full((count, 2), np.nan), np.full(count, np.inf))
        self._keyframes: list[_Keyframe] = []
        self._start_looks: torch.Tensor | None = None
        self._turn = 0

    def step(self, frame: FlowFrame, time: float, starts: np.ndarray) -> Positions:
        """The points' positions in the next frame.

        Args:
            time: the frame's, in seconds.
            starts: (N, 2), the pixels of the points that start in this frame, and else NaN.
        """
        is_new = np.isfinite(starts[:, 0])
        positions = self._unstarted
        if self._keyframes:
            latest = self._keyframes[-1]
            if time - latest.time < _KEYFRAME_SECONDS and not is_new.any():
                # Nothing is linked to this frame later, so its errors do not add up.
                return _follow(latest, frame, "fast", both_ways=False)
            links = [_follow(anchor, frame, self._quality) for anchor in self._anchors()]
            positions = self._best(links, frame)
        if is_new.any():
            new_looks = looks(frame.image, _on_device(starts, frame))
            if self._start_looks is None:
                self._start_looks = new_looks
            self._start_looks[is_new] = new_looks[is_new]
        positions = Positions(
            np.where(is_new[:, None], starts, positions.places),
            np.where(is_new, 0, positions.doubts),
        )
        self._keyframes.append(_Keyframe(frame, time, positions))
        self._drop_keyframes()
        return positions

    def _best(self, links: list[Positions], frame: FlowFrame) -> Positions:
        """Each point's best link. One that is hidden in them all keeps the first link's guess.

        A point that has slipped onto still tissue is tracked with little doubt, so the change in
        its appearance since its start is added to the cost.
        """
        assert self._start_looks is not None
        now = torch.stack([looks(frame.image, _on_device(link.places, frame)) for link in links])
        changes = look_difference(now, self._start_looks).cpu().numpy()
        doubts = np.stack([link.doubts for link in links])
        best = (doubts + (changes / _LOOK_SCALE) ** 2).argmin(0), np.arange(doubts.shape[1])
        return Positions(np.stack([link.places for link in links])[best], doubts[best])

    def _anchors(self) -> list[_Keyframe]:
        """The keyframes to link to: the latest, one with starts, and one that may find lost points.

        Where several could serve, they take turns.
        """
        self._turn += 1
        recent = self._keyframes[-_RECENT_KEYFRAMES:]
        groups = [recent[-1:], self._with_starts(), self._last_sightings() or recent[:1]]
        return list(dict.fromkeys(group[self._turn % len(group)] for group in groups if group))

    def _with_starts(self) -> list[_Keyframe]:
        return [each for each in self._keyframes if (each.positions.doubts == 0).any()]

    def _last_sightings(self) -> list[_Keyframe]:
        """For the points that are hidden now, the keyframes that last showed them well."""
        visible = np.stack([each.positions.visible for each in self._keyframes])
        is_lost = visible.any(0) & ~visible[-1]
        last = len(visible) - 1 - visible[::-1, is_lost].argmax(0)
        return [self._keyframes[index] for index in np.unique(last)]

    def _drop_keyframes(self) -> None:
        by_priority = [
            *self._keyframes[-_RECENT_KEYFRAMES:],
            *self._with_starts()[::-1][: _MAX_KEYFRAMES // 2],
            *self._last_sightings()[::-1],
        ]
        kept = list(dict.fromkeys(by_priority))[:_MAX_KEYFRAMES]
        self._keyframes = [each for each in self._keyframes if each in kept]


def _follow(
    anchor: _Keyframe, frame: FlowFrame, quality: Quality, both_ways: bool = True
) -> Positions:
    """Carry a keyframe's points to `frame`. With `both_ways`, the flow back checks each."""
    flow = anchor.frame.flow_to(frame, quality).final
    backward = frame.flow_to(anchor.frame, "fast").final if both_ways else None
    link = Link(anchor.frame.image, frame.image, flow, backward)
    ends, doubts = link.carry(_on_device(anchor.positions.places, frame))
    places = np.where(np.isnan(anchor.positions.places), np.nan, ends.T.cpu().numpy())
    # Each link adds some doubt, because a doubt of exactly 0 marks a point's start.
    return Positions(places, anchor.positions.doubts + doubts.cpu().numpy() + 1e-6)


def _on_device(places: np.ndarray, frame: FlowFrame) -> torch.Tensor:
    """(2, N), from (N, 2). A point that has not started lies at 0."""
    return torch.from_numpy(np.nan_to_num(places.T)).float().to(frame.image.device)
