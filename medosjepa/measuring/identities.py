"""Which sightings are of one instrument.

An instrument pivots in its port, so it comes back from where it left, and points the same way.
That keeps its identity while it is hidden or out of view, and when two tips meet.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from medosjepa.measuring.sighting import Sightings

MAX_ABSENCE = 8.0  # seconds. What comes in later may be another instrument
# A pairing costs 1 for each of these differences, and is refused from `_MAX_COST` on.
_ENTRY_SHIFT = 0.6  # heights of the picture
_TURN = 1.0  # radians
_MAX_COST = 2.2
_JUMP = 0.2  # heights, of a tip from where the flow puts it. That costs at most `_JUMP_COST`
_JUMP_COST = 0.6
_YOUTH_COST = 0.8  # at first, and it fades in a second. A mask that splits makes no new instrument
_MEMORY = 0.3  # seconds over which an entry and a direction are averaged


@dataclass
class _Known:
    identity: int
    tip: complex
    entry: complex
    direction: complex  # from the entry to the tip
    time: float  # at which it was last seen
    first_time: float


def identities(sightings: Sightings) -> np.ndarray:
    """A number for each sighting, (sightings,). Frames that are far apart in time share none."""
    frames, seen = sightings
    result = np.empty(len(seen), int)
    ends = np.searchsorted(seen["number"], frames["number"], "right")
    known: list[_Known] = []
    count = start = 0
    for frame, end in zip(frames, ends, strict=True):
        time = float(frame["time"])
        known = [each for each in known if frame["follows"] and time - each.time <= MAX_ABSENCE]
        here = seen[start:end]
        pairs = _pairs(known, here, time)
        for row, (tip, entry) in enumerate(here[["tip", "entry"]].tolist()):
            if row in pairs:
                match = known[pairs[row]]
                share = 1 - np.exp((match.time - time) / _MEMORY)
                match.entry += share * (entry - match.entry)
                match.direction += share * (tip - entry - match.direction)
                match.tip, match.time = tip, time
            else:
                match = _Known(count, tip, entry, tip - entry, time, time)
                known.append(match)
                count += 1
            result[start + row] = match.identity
        start = end
    return result


def _pairs(known: list[_Known], here: np.ndarray, time: float) -> dict[int, int]:
    """For the sightings that match a known instrument, its index in `known`."""
    if not known or not len(here):
        return {}
    tips, entries, directions, times, starts = np.array(
        [(each.tip, each.entry, each.direction, each.time, each.first_time) for each in known]
    ).T[..., None]
    turns = abs(np.angle((here["tip"] - here["entry"]) * directions.conj()))
    jumps = abs(here["tip"] - here["moved"] - tips) / _JUMP + time - times.real
    costs = abs(here["entry"] - entries) / _ENTRY_SHIFT + turns / _TURN
    costs = (costs + _JUMP_COST * jumps.clip(max=1)).clip(max=_MAX_COST)
    youth = _YOUTH_COST * np.exp(starts.real - times.real)
    pairs = zip(*linear_sum_assignment(costs + youth), strict=True)
    return {int(row): int(index) for index, row in pairs if costs[index, row] < _MAX_COST}
