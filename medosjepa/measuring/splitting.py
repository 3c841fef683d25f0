"""From one frame's mask to its instruments, each with its tip and the place where it enters.

An instrument is a straight shaft that comes in over the rim of the view. So the mask is covered
with rods, the largest first. A rod may run under another, which separates instruments that cross.
What no rod covers, such as jaws or a bent wrist, goes to the rod that it hangs on.
"""

from typing import NamedTuple

import cv2
import numpy as np

AREA = 224 * 126  # pixels of a frame. The lengths and areas below are in those
_MAX_INSTRUMENTS = 6
_MIN_AREA = 60
_MIN_FLOATING_AREA = 250  # of a piece that does not reach the rim
_MIN_FREE_LENGTH = 50  # of a shaft that enters together with another. Open jaws are shorter
_RIM = 5  # its width
_MARGIN = 20  # a tip nearer to the rim than this may be glare, or lie beyond the picture
_CRACK = 5  # in a mask, which does not divide an instrument
_NECK = 0.7  # of the shafts' thickness, where two instruments meet tip to tip
_TIP_LENGTH = 4.0
_PIVOTS = 16  # places through which rods are tried
_STEP = 2  # along a rod
_ANGLES = np.linspace(0, np.pi, 60, endpoint=False)
_DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1).astype(np.float32)


class Instrument(NamedTuple):
    mask: np.ndarray  # (h, w) bool
    tip: np.ndarray  # (x, y)
    entry: np.ndarray  # (x, y), where its shaft crosses the rim, or else its outer end
    confidence: float  # from 0 to 1


class _Rod(NamedTuple):
    axis: np.ndarray  # (n, 2) whole pixels, x and y, from the outer end to the inner
    radii: np.ndarray  # (n,)

    def along(self, image: np.ndarray) -> np.ndarray:
        return image[self.axis[:, 1], self.axis[:, 0]]

    def part(self, steps: slice) -> "_Rod":
        return _Rod(self.axis[steps], self.radii[steps])

    def drawn(self, shape: tuple[int, ...], scale: float = 1, margin: float = 0) -> np.ndarray:
        canvas = np.zeros(shape, np.uint8)
        for place, radius in zip(self.axis.tolist(), self.radii, strict=True):
            cv2.circle(canvas, place, int(radius * scale + margin), (1,), cv2.FILLED)
        return canvas > 0


def split_instruments(chances: np.ndarray, view: np.ndarray) -> list[Instrument]:
    """The instruments in a frame of about `AREA` square pixels.

    Args:
        chances: (h, w), each pixel's probability of lying on an instrument.
        view: (h, w) bool, the scope's field of view.
    """
    mask = chances > 0.5
    if mask.sum() < _MIN_AREA:
        return []
    view = view | mask
    to_rim = _depth(np.pad(view, 1))[1:-1, 1:-1]
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (_CRACK, _CRACK))
    solid = cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_CLOSE, kernel) > 0
    depth = _depth(solid | ~view) * solid  # a shaft goes on beyond the rim
    rods = _rods(depth, to_rim)
    return [
        _measured(region & mask, rod, chances, to_rim)
        for rod, region in zip(rods, _regions(rods, depth), strict=True)
        if (region & mask).sum() >= _MIN_AREA
    ]


def _depth(mask: np.ndarray) -> np.ndarray:
    """Each pixel's distance from the nearest one outside the mask."""
    return cv2.distanceTransform(mask.astype(np.uint8), cv2.DIST_L2, 5).clip(max=max(mask.shape))


def _rods(depth: np.ndarray, to_rim: np.ndarray) -> list[_Rod]:
    free = depth > 0
    pieces = cv2.connectedComponents(free.astype(np.uint8))[1]
    entries = cv2.connectedComponents((free & (to_rim <= _RIM)).astype(np.uint8))[1]
    taken_pieces: set[int] = set()
    taken_entries: set[int] = set()
    rods: list[_Rod] = []
    for _ in range(2 * _MAX_INSTRUMENTS):
        if free.sum() < _MIN_AREA or len(rods) == _MAX_INSTRUMENTS:
            break
        room = np.minimum(_depth(free | (to_rim == 0)), depth)
        rod = _up_to_neck(_best_rod(room, depth, to_rim), to_rim)
        covered = rod.drawn(depth.shape, 1.2, 2)
        area = (covered & free).sum()
        free &= ~covered
        own_entries = set(entries[covered].tolist()) - {0}
        own_pieces = set(rod.along(pieces).tolist()) - {0}
        # A jaw, or a strip beside a thick shaft, has no way in of its own.
        if own_entries:
            free_length = _STEP * rod.along((room == depth) & (depth > 0)).sum()
            is_apart = bool(own_entries - taken_entries) or free_length >= _MIN_FREE_LENGTH
        else:
            fades_near_rim = rod.along(to_rim)[0] <= _MARGIN and rod.along(room)[0] > 0
            is_apart = fades_near_rim or not own_pieces & taken_pieces
        if is_apart and area >= (_MIN_AREA if own_entries else _MIN_FLOATING_AREA):
            taken_pieces |= own_pieces
            taken_entries |= own_entries
            rods.append(rod)
    return [_trimmed(rod, [each for each in rods if each is not rod]) for rod in rods]


def _best_rod(room: np.ndarray, depth: np.ndarray, to_rim: np.ndarray) -> _Rod:
    """The straight stretch that runs longest and deepest through `room`, the uncovered depth."""
    rows, columns = np.nonzero(
        (room >= cv2.dilate(room, np.ones((3, 3)))) & (room >= room.max() / 2)
    )
    pivots = np.stack([columns, rows], 1)[:: -(-len(rows) // _PIVOTS)].astype(np.float32)
    steps = np.arange(0, max(depth.shape), _STEP, dtype=np.float32)
    rays = _DIRECTIONS[:, None, None] * np.stack([steps, -steps])[..., None]
    places = pivots[:, None, None, None] + rays  # (pivots, angles, both ways, steps, 2)
    # Under another rod it costs next to nothing, and off the mask as much as it could gain.
    gains = np.select([room > 0, depth > 0], [depth, np.float32(-0.1)], -room.max())
    flat = places.reshape(-1, len(steps), 2)
    along = cv2.remap(gains, flat, None, cv2.INTER_NEAREST, borderValue=(-1e4,))
    totals = along.reshape(places.shape[:-1]).cumsum(-1)
    scores = totals.max(-1).sum(-1)
    best = np.unravel_index(scores.argmax(), scores.shape)
    forwards, backwards = totals[best].argmax(-1)
    axis = np.concatenate([places[best][1, backwards:0:-1], places[best][0, : forwards + 1]])
    axis = np.rint(axis).astype(int).clip(0, np.array(depth.shape[::-1]) - 1)
    # Where another instrument crosses, the mask is deeper than the shaft is thick.
    radii = depth[axis[:, 1], axis[:, 0]]
    rod = _Rod(axis, np.minimum(radii, 1.3 * np.percentile(radii, 75)))
    # Its outer end is the one nearer to the rim. If both lie on that, it is the thicker.
    first, last = np.maximum(rod.along(to_rim)[[0, -1]], _RIM)
    half = len(radii) // 2 + 1
    is_reversed = (first, -rod.radii[:half].mean()) > (last, -rod.radii[-half:].mean())
    return rod.part(slice(None, None, -1)) if is_reversed else rod


def _up_to_neck(rod: _Rod, to_rim: np.ndarray) -> _Rod:
    """A rod that thins, and then thickens on its way out again, has run into another instrument."""
    before = np.maximum.accumulate(rod.radii)
    after = np.maximum.accumulate(rod.radii[::-1])[::-1]
    thickness = (rod.radii + 1) / (np.minimum(before, after) + 1)
    inside = rod.along(to_rim)
    thickness[inside <= 1.2 * inside[-1]] = 1
    return rod if thickness.min() > _NECK else rod.part(slice(thickness.argmin()))


def _trimmed(rod: _Rod, others: list[_Rod]) -> _Rod:
    """The rod without the end that lies in another. It has only touched that one."""
    is_own = np.ones(len(rod.axis), bool)
    for other in others:
        distances = np.linalg.norm(rod.axis[:, None] - other.axis, axis=2)
        is_own &= (distances > other.radii + rod.radii[:, None] / 2).all(1)
    return rod.part(slice(np.flatnonzero(is_own).max(initial=0) + 1))


def _regions(rods: list[_Rod], depth: np.ndarray) -> list[np.ndarray]:
    """Each rod's pixels. They spread through the deep parts first, and so meet at the necks."""
    owners = np.zeros(depth.shape, np.uint8)
    cores = [rod.drawn(depth.shape) & (depth > 0) for rod in rods]
    for number, core in enumerate(cores, 1):
        owners[core & (owners == 0)] = number
    for level in (8, 6, 4, 3, 2, 0):
        while (
            grown := cv2.dilate(owners, np.ones((3, 3))) * ((depth > level) & (owners == 0))
        ).any():
            owners += grown
    return [(owners == number) | core for number, core in enumerate(cores, 1)]


def _measured(mask: np.ndarray, rod: _Rod, chances: np.ndarray, to_rim: np.ndarray) -> Instrument:
    places = np.argwhere(mask)[:, ::-1]
    on_rim = places[to_rim[mask] <= _RIM]
    on_rim = on_rim[np.linalg.norm(on_rim - rod.axis[0], axis=1) < 3 * rod.radii.max() + _RIM]
    entry = on_rim.mean(0) if len(on_rim) else rod.axis[0].astype(float)
    # A soft maximum lies between open jaws, and does not jump from one to the other.
    reach = np.linalg.norm(places - entry, axis=1)
    tip = np.average(places, 0, np.exp((reach - reach.max()) / _TIP_LENGTH))
    inside = min(to_rim[round(tip[1]), round(tip[0])] / _MARGIN, 1)
    return Instrument(mask, tip, entry, float((2 * chances[mask].mean() - 1) * inside))
