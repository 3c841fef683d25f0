"""Following points through a video.

Optical flow carries a point from frame to frame, which is exact at first, but drifts, and leaves it
behind when an instrument is quick. So at each key frame the point's first surroundings are aligned
both there and where its patch token matches best, and the better of the two wins. The correction
is spread over the frames since the last key frame.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from medosjepa.compute.runtime import run_in_batches
from medosjepa.core.errors import UserError
from medosjepa.core.settings.config import Quality
from medosjepa.mcjepa.encoder import SharedEncoder
from medosjepa.mcjepa.matching_tokens import MatchingTokens
from medosjepa.segmenter.model import Segmenter
from medosjepa.tracking.marks import Marks
from medosjepa.tracking.points import Points, correct_points, new_points
from medosjepa.tracking.templates import levels_of
from medosjepa.tracking.tokens import TokenMap
from medosjepa.video.frames import Frame, Pixels, Size, resize_pixels

_AREA = 640 * 360  # pixels, to which every video is scaled
# The ViT's patches in a key frame, and the seconds between key frames.
_BUDGETS: dict[Quality, tuple[int, float]] = {
    "fast": (300, 0.19),
    "standard": (600, 0.09),
    "best": (1200, 0.05),
}
_MAX_BETWEEN = 8  # frames between key frames, which bounds the memory
_BATCH = 4  # key frames
_CHUNK = 500  # points that are corrected together


@dataclass(frozen=True)
class Positions:
    """Where N points are in one frame."""

    places: np.ndarray  # (N, 2), x and y in pixels. NaN for a point that has not started
    confidences: np.ndarray  # (N,), from 0 to 1, that the point is seen at that place

    @property
    def visible(self) -> np.ndarray:
        return self.confidences >= 0.5


@dataclass(frozen=True)
class TrackingModel:
    encoder: SharedEncoder
    quality: Quality
    segmenter: Segmenter | None = None  # of instruments, on that encoder


_Run = list[tuple[Frame, Pixels]]  # the frames after one key frame, up to the next and with it


def follow_marks(
    model: TrackingModel, frames: Iterable[Frame], starts: Marks, size: Size
) -> Iterator[tuple[Frame, Positions]]:
    """Each frame from the first start on, with the points' positions in pixels of `size`."""
    zoom = math.sqrt(_AREA / (size[0] * size[1]))
    working = (max(round(size[0] * zoom), 64), max(round(size[1] * zoom), 64))
    scale = np.divide(working, size)
    patches, interval = _BUDGETS[model.quality]
    matching = MatchingTokens(model.encoder, patches)
    tracker = _Tracker(len(starts.names), matching.device)

    def with_tokens(runs: list[_Run]) -> list[tuple[_Run, TokenMap]]:
        images = matching.images([run[-1][1] for run in runs])
        encoding = model.encoder(images)
        instruments = images.new_zeros(len(runs), 1, 2, 2)
        if model.segmenter:
            instruments = model.segmenter.chances(images, encoding)[:, 1:]
        maps = zip(matching.of(encoding), instruments, strict=True)
        return [(run, TokenMap(*each, working)) for run, each in zip(runs, maps, strict=True)]

    runs = _runs(frames, set(starts.frames.tolist()), interval, working)
    for batch in run_in_batches(with_tokens, runs, matching.device, "auto", _BATCH):
        for run, tokens in batch:
            new_places = (starts.in_frame(run[-1][0].number) + 0.5) * scale - 0.5
            found = tracker.follow(run, tokens, new_places)
            for (frame, _), each in zip(run, found, strict=True):
                yield frame, Positions((each.places + 0.5) / scale - 0.5, each.confidences)


def _runs(frames: Iterable[Frame], starts: set[int], interval: float, size: Size) -> Iterator[_Run]:
    """A frame in which a point starts is a key frame, and so is the last."""
    first = min(starts)
    run: _Run = []
    key_time = math.nan
    for frame in frames:
        is_start = frame.number in starts
        starts.discard(frame.number)
        if starts and frame.number > min(starts):
            break
        if frame.number >= first:
            run.append((frame, frame.pixels(size)))
            if is_start or frame.time - key_time >= interval or len(run) > _MAX_BETWEEN:
                yield run
                run, key_time = [], frame.time
    if starts:
        raise UserError(f"Frame {min(starts)} is damaged. Mark its points in another frame.")
    if run:
        yield run


class _Tracker:
    def __init__(self, count: int, device: torch.device) -> None:
        self._device = device
        self._dis = cv2.DISOpticalFlow.create(cv2.DISOpticalFlow_PRESET_MEDIUM)
        self._dis.setFinestScale(0)
        self._grey: np.ndarray = np.empty(0)  # the latest frame, at half its size
        self._time = math.nan  # the latest key frame's
        self._latest = Positions(np.full((count, 2), np.nan), np.zeros(count))
        self._points: Points | None = None
        self._indices = np.empty(0, int)  # of the points that have started, in `_points`' order

    def follow(self, run: _Run, tokens: TokenMap, starts: np.ndarray) -> list[Positions]:
        """The positions in each frame. `starts`, (N, 2), is NaN but for new points."""
        before = self._latest
        chain = [before.places]
        for _, pixels in run:
            chain.append(self._carried(chain[-1], pixels))
        key, pixels = run[-1]
        levels = levels_of(pixels, self._device)
        places, confidences = chain[-1].copy(), before.confidences.copy()
        if self._points:
            moved = self._points._replace(places=self._tensor(places[self._indices]))
            corrected = [
                correct_points(Points(*chunk), levels, tokens, key.time - self._time)
                for chunk in zip(*(each.split(_CHUNK) for each in moved), strict=True)
            ]
            self._points = Points(*map(torch.cat, zip(*corrected, strict=True)))
            places[self._indices] = self._points.places.cpu().numpy()
            confidences[self._indices] = self._points.confidences.cpu().numpy()
        between = [
            Positions(
                carried + number / len(run) * (places - chain[-1]),
                np.minimum(before.confidences, confidences),
            )
            for number, carried in enumerate(chain[1:-1], 1)
        ]
        if len(new := np.flatnonzero(np.isfinite(starts[:, 0]))):
            places[new], confidences[new] = starts[new], 1
            added = new_points(self._tensor(starts[new]), levels, tokens)
            if self._points:
                added = Points(*map(torch.cat, zip(self._points, added, strict=True)))
            self._points, self._indices = added, np.concatenate([self._indices, new])
        self._latest, self._time = Positions(places, confidences), key.time
        return [_hidden_outside(each, pixels) for each in (*between, self._latest)]

    def _carried(self, places: np.ndarray, pixels: Pixels) -> np.ndarray:
        """(N, 2) places of the latest frame, in this one."""
        halved = resize_pixels(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2))
        before, self._grey = self._grey, cv2.cvtColor(halved, cv2.COLOR_RGB2GRAY)
        if not before.size:
            return places
        # The model's own flow takes twenty times as long, and gains only over longer steps.
        flow = self._dis.calc(before, self._grey, None)  # type: ignore[call-overload]
        x, y = np.nan_to_num(places / 2 - 0.25).T[:, None].astype(np.float32)
        moves = cv2.remap(flow, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return places + 2 * moves[0]

    def _tensor(self, places: np.ndarray) -> Tensor:
        return torch.from_numpy(places).float().to(self._device)


def _hidden_outside(positions: Positions, pixels: Pixels) -> Positions:
    places = positions.places + 0.5
    is_inside = ((places >= 0) & (places <= pixels.shape[1::-1])).all(1)
    return Positions(positions.places, np.where(is_inside, positions.confidences, 0))
