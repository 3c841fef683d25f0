"""A run's footage by patient and by timeline, and its division into training and held-out frames.

A timeline is a recording, or the parts of a case laid end to end. It is a whole operation if it is
long enough and lacks no part. Only then does a frame's share of it say how far the surgery is.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from medosjepa.archive.in_body import in_body_rows
from medosjepa.archive.store import PreparedCopy
from medosjepa.core.indices import evenly_spaced
from medosjepa.preparing.cases import Case, Cases

MIN_OPERATION_SECONDS = 600
_MIN_SHARE_OF_USUAL = 0.25  # of the operations' median length. A shorter one is taken for a clip
_MAX_CASE_SECONDS = 12 * 3600  # names that join more footage than this name a collection
MIN_OPERATIONS_TO_HOLD_OUT = 3
_HELD_OUT_SHARE = 0.1  # of the operations
_MAX_HELD_OUT = 12  # operations
# If no operation is held out, the end of each video is: this share, up to so many frames.
_END_SHARE = 0.05
_MAX_END_FRAMES = 1500
_FULL_WORTH_SECONDS = 60  # a patient's footage past this counts by its square root

Item = TypeVar("Item")


@dataclass(frozen=True)
class Track:
    """The frames of one copy that are used, and their place on a timeline."""

    copy: PreparedCopy
    rows: np.ndarray  # (K, 2) stretches of its frame table: the first row, and one past the last
    timeline: int = 0
    offset: float = 0.0  # the timeline's seconds less the copy's
    length: float | None = None  # of the timeline in seconds, if that is a whole operation

    @property
    def frames(self) -> int:
        return int(np.diff(self.rows).sum())

    @property
    def seconds(self) -> float:
        """The seconds that have a frame. So each frame of slow footage counts in full."""
        return self.frames / max(self.copy.summary.fps, 1)

    def stretch_at(self, index: int) -> tuple[int, int, int]:
        """The table's row of the frame `index`, and the start and the end of its stretch."""
        totals = np.cumsum(np.diff(self.rows))
        stretch = int(np.searchsorted(totals, index, side="right"))
        start, end = self.rows[stretch].tolist()
        return int(end - (totals[stretch] - index)), start, end


Patient = list[Track]
Place = tuple[Track, int]  # a frame, by its row in the copy's table


@dataclass(frozen=True)
class Timelines:
    training: list[Patient]
    held_out: list[Track]  # whole patients, or else the end of each video

    @classmethod
    def of(cls, copies: Sequence[PreparedCopy], cases: Cases) -> "Timelines":
        """Group and divide the copies. The result follows their order, and not their names."""
        patients = _patients([Track(copy, in_body_rows(copy)) for copy in copies], cases)
        with_operation = [index for index, each in enumerate(patients) if operations(each)]
        if len(with_operation) < MIN_OPERATIONS_TO_HOLD_OUT:
            halves = [[_split_off_end(track) for track in patient] for patient in patients]
            ends = [end for patient in halves for _, end in patient if end.frames]
            return cls([[start for start, _ in patient] for patient in halves], ends)
        # They come from the half with less footage, so that training loses little.
        with_operation.sort(key=lambda index: _seconds(patients[index]))
        count = min(max(round(_HELD_OUT_SHARE * len(with_operation)), 1), _MAX_HELD_OUT)
        held = {with_operation[rank] for rank in evenly_spaced(len(with_operation) // 2, count)}
        return cls(
            [patient for index, patient in enumerate(patients) if index not in held],
            [track for index in sorted(held) for track in patients[index]],
        )

    @property
    def training_tracks(self) -> list[Track]:
        return [track for patient in self.training for track in patient]

    def worth(self) -> np.ndarray:
        """What each training patient has to teach, in seconds. Another patient adds the most."""
        seconds = np.array([_seconds(patient) for patient in self.training])
        return np.minimum(seconds, np.sqrt(_FULL_WORTH_SECONDS * seconds))


def operations(tracks: Iterable[Track]) -> list[list[Track]]:
    """The tracks of each whole operation among these."""
    by_timeline = defaultdict(list)
    for track in tracks:
        if track.length:
            by_timeline[track.timeline].append(track)
    return list(by_timeline.values())


def spread_places(tracks: Sequence[Track], count: int) -> list[Place]:
    """Up to `count` frames, evenly over the seconds of these tracks."""
    ends = np.cumsum([track.seconds for track in tracks])
    count = min(count, sum(track.frames for track in tracks))
    places = {}
    for position in (np.arange(count) + 0.5) * ends[-1] / count:
        number = int(np.searchsorted(ends, position))
        track = tracks[number]
        index = int((1 - (ends[number] - position) / track.seconds) * track.frames)
        row = track.stretch_at(min(index, track.frames - 1))[0]
        places[number, row] = track, row
    return list(places.values())


def _seconds(tracks: Iterable[Track]) -> float:
    return sum(track.seconds for track in tracks)


def _span(track: Track) -> tuple[float, float]:
    """The times of a track's first and last frame, in its copy."""
    first, last = track.copy.table()["time"][[track.rows[0, 0], track.rows[-1, 1] - 1]]
    return float(first), float(last)


def _patients(tracks: list[Track], cases: Cases) -> list[Patient]:
    """The tracks by patient, each placed on its timeline."""
    spans = {track.copy: _span(track) for track in tracks}

    def length_of(parts: Iterable[Track]) -> float:
        return sum(spans[part.copy][1] - spans[part.copy][0] for part in parts)

    def alone(track: Track) -> Case:
        return Case(track.copy.summary.fingerprint, track.copy.summary.fingerprint)

    case_of = {t.copy: cases.get(t.copy.summary.fingerprint, alone(t)) for t in tracks}
    for named_alike in _grouped(tracks, [case_of[t.copy].patient for t in tracks]):
        if length_of(named_alike) > _MAX_CASE_SECONDS:
            case_of |= {track.copy: alone(track) for track in named_alike}

    timelines = _grouped(tracks, [case_of[track.copy].timeline for track in tracks])
    long_ones = [parts for parts in timelines if length_of(parts) >= MIN_OPERATION_SECONDS]
    usual = statistics.median(map(length_of, long_ones)) if long_ones else 0
    shortest = max(MIN_OPERATION_SECONDS, _MIN_SHARE_OF_USUAL * usual)
    long_by_patient: dict[str, int] = defaultdict(int)
    for parts in long_ones:
        long_by_patient[case_of[parts[0].copy].patient] += 1

    placed = []
    for number, parts in enumerate(timelines):
        parts.sort(key=lambda track: case_of[track.copy].part)
        counters = [case_of[track.copy].part for track in parts]
        is_complete = counters in (list(range(len(parts))), list(range(1, len(parts) + 1)))
        # A patient's other long recording may be the rest of this one.
        is_only = long_by_patient[case_of[parts[0].copy].patient] == 1
        length = length_of(parts)
        whole_length = length if is_complete and is_only and length >= shortest else None
        elapsed = 0.0
        for track in parts:
            first, last = spans[track.copy]
            placed.append(
                replace(track, timeline=number, offset=elapsed - first, length=whole_length)
            )
            elapsed += last - first
    return _joined_by_public_id(_grouped(placed, [case_of[t.copy].patient for t in placed]))


def _joined_by_public_id(patients: list[Patient]) -> list[Patient]:
    """Join the clips that are named after one video of a public set, such as video01_120.

    Several whole operations with one such name, as in a/video01 and b/video01, are not of that set.
    """
    ids = [patient[0].copy.summary.public_id for patient in patients]
    joined: list[Patient] = []
    for alike in _grouped(patients, [each or str(index) for index, each in enumerate(ids)]):
        tracks = [track for patient in alike for track in patient]
        joined += [tracks] if len(operations(tracks)) <= 1 else alike
    return joined


def _grouped(items: Sequence[Item], keys: Sequence[str]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item, key in zip(items, keys, strict=True):
        groups[key].append(item)
    return list(groups.values())


def _split_off_end(track: Track) -> tuple[Track, Track]:
    """A track without its end, and that end. Neither is scored as a whole operation's test."""
    kept = max(1, track.frames - min(math.ceil(_END_SHARE * track.frames), _MAX_END_FRAMES))
    cut = track.stretch_at(kept - 1)[0] + 1
    start = track.rows[track.rows[:, 0] < cut].clip(max=cut)
    end = track.rows[track.rows[:, 1] > cut].clip(min=cut)
    return replace(track, rows=start), replace(track, rows=end, length=None)
