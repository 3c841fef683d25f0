"""From sightings to tracks: each instrument's steady tip, and its path without the camera's motion.

A mask's tip is right on average, but jumps. The flow is smooth, but drifts while the instrument
moves. A Kalman smoother takes the good part of each.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solveh_banded

from medosjepa.measuring.identities import identities
from medosjepa.measuring.sighting import Sightings

CONFIDENT = 0.35  # an instrument must reach this, and may then fall below it (as in ByteTrack)
_MAX_GAP = 0.3  # seconds for which a tip may be missed, in a stretch that goes on
_MIN_STRETCH = 0.3  # seconds. A shorter one is a flicker of the mask
_TIP_NOISE = 0.02  # heights of the picture
# The flow's error within a second: a share of the distance moved, heights where it is in doubt, and
# heights in any case.
_FLOW_DRIFT = 0.7
_DOUBT_DRIFT = 0.6
_STILL_DRIFT = 0.003


class Stretch(NamedTuple):
    """An instrument while it stays in view."""

    instrument: int
    times: np.ndarray  # (n,) seconds, of consecutive frames
    places: np.ndarray  # (n,) complex, in heights. Its steps are the tip's, less the camera's


class Tracks(NamedTuple):
    frames: np.ndarray  # (frames,) of FRAME
    seen: np.ndarray  # (sightings,) of SIGHTING, with steady tips and sides
    instruments: np.ndarray  # (sightings,), counted from 1 in the order of their first frames
    stretches: list[Stretch]  # those of two frames or more


def follow_instruments(sightings: Sightings) -> Tracks:
    frames, seen = sightings.frames, sightings.seen.copy()
    rows = np.searchsorted(frames["number"], seen["number"])
    is_start = ~frames["follows"] | frames["is_cut"]
    is_edge = is_start | np.roll(
        is_start, -1
    )  # there, a stretch may be short by no fault of its own
    shots = is_start.cumsum()[rows]
    identity = identities(sightings)
    order = np.argsort(identity, kind="stable")
    ends = np.diff(identity[order]) != 0
    ends |= (np.diff(shots[order]) != 0) | (np.diff(frames["time"][rows[order]]) > _MAX_GAP)
    kept: dict[int, list[np.ndarray]] = {}
    for own in np.split(order, np.flatnonzero(ends) + 1) if len(seen) else ():
        is_brief = np.ptp(frames["time"][rows[own]]) < _MIN_STRETCH
        if seen["confidence"][own].max() >= CONFIDENT and (
            not is_brief or is_edge[rows[own[[0, -1]]]].all()
        ):
            kept.setdefault(identity[own[0]], []).append(own)

    instruments = np.zeros(len(seen), int)
    stretches = []
    for number, parts in enumerate(sorted(kept.values(), key=lambda parts: parts[0][0]), 1):
        for own in parts:
            instruments[own] = number
            seen["side"][own] = np.bincount(seen["side"][own]).argmax()
            seen["tip"][own] = _steady_tips(
                frames["time"][rows[own]], seen[own], np.diff(rows[own])
            )
        own = np.concatenate(parts)
        path = _camera_free_path(frames, rows[own], seen["tip"][own])
        for part in (each for each in parts if len(each) > 1):
            span = np.arange(rows[part[0]], rows[part[-1]] + 1)
            stretches.append(Stretch(number, frames["time"][span], path[span - rows[own[0]]]))
    return Tracks(frames, seen[instruments > 0], instruments[instruments > 0], stretches)


def _steady_tips(times: np.ndarray, seen: np.ndarray, frames_apart: np.ndarray) -> np.ndarray:
    """The tips of one stretch, (n,). They follow the flow, plus an offset that changes slowly."""
    if len(seen) < 2:
        return seen["tip"]
    intervals = np.diff(times)
    steps = seen["moved"][1:].astype(complex) * frames_apart
    carried = np.concatenate([[0], steps.cumsum()])
    measured = seen["tip"] - carried
    drifts = _FLOW_DRIFT * abs(steps) / intervals + _DOUBT_DRIFT * seen["doubt"][1:] + _STILL_DRIFT
    stiffness = 1 / (drifts**2 * intervals)
    above, below = np.pad(stiffness, (1, 0)), np.pad(stiffness, (0, 1))
    errors = np.zeros(len(seen))
    for _ in range(6):  # reweighted, so that a tip that jumped counts for little
        weights = np.median(intervals) / (_TIP_NOISE**2 + errors**2)
        offsets = solveh_banded([-above, weights + above + below], weights * measured)
        errors = abs(measured - offsets)
    return carried + offsets


def _camera_free_path(frames: np.ndarray, rows: np.ndarray, tips: np.ndarray) -> np.ndarray:
    """A place for each frame from the first of `rows` to the last."""
    span = np.arange(rows[0], rows[-1] + 1)
    tips = np.interp(span, rows, tips)
    camera = frames["camera"][span[1:]]
    carried = camera[:, 0] * tips[1:].real + camera[:, 1] * tips[1:].imag + camera[:, 2]
    return tips - np.concatenate([[0], carried.cumsum()])
