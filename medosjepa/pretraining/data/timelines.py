"""A run's footage by patient and by timeline, and its division into training and held-out frames.

A timeline is a recording, or the parts of a case laid end to end. It is a whole operation if it is
long enough and lacks no part. Only then does a frame's share of it say how far the surgery is.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from medosjepa.archive.in_body import in_body_rows
from medosjepa.archive.store import PreparedCopy
from medosjepa.core.indices import evenly_spaced
from medosjepa.preparing.cases import Case, Cases

MIN_OPERATION_SECONDS = 600
_MIN_OPERATION_FRAMES = 16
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
        patients = _patients(copies, cases)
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


@dataclass(frozen=True)
class _Timeline:
    tracks: list[Track]  # without their `length`
    seconds: float
    patient: str
    has_every_part: bool


def _timeline(
    number: int, copies: list[PreparedCopy], case_of: dict[PreparedCopy, Case]
) -> _Timeline:
    """The in-body footage of a case's parts, laid end to end."""
    copies = sorted(copies, key=lambda copy: case_of[copy].part)
    tracks = []
    elapsed = 0.0
    for copy, rows in zip(copies, in_body_rows(copies), strict=True):
        if len(rows):
            first, last = copy.table()["time"][[rows[0, 0], rows[-1, 1] - 1]].tolist()
            tracks.append(Track(copy, rows, number, offset=elapsed - first))
            elapsed += last - first
    case = case_of[copies[0]]
    counters = [case_of[copy].part for copy in copies]
    has_every_part = case.part <= 1 and counters == list(range(case.part, case.part + case.parts))
    return _Timeline(tracks, elapsed, case.patient, has_every_part)


def _patients(copies: Sequence[PreparedCopy], cases: Cases) -> list[Patient]:
    """The copies' tracks by patient, each placed on its timeline."""

    def alone(copy: PreparedCopy) -> Case:
        return Case(copy.summary.fingerprint, copy.summary.fingerprint)

    case_of = {copy: cases.get(copy.summary.fingerprint, alone(copy)) for copy in copies}
    for named_alike in _grouped(copies, [case_of[copy].patient for copy in copies]):
        if sum(float(copy.table()["time"][-1]) for copy in named_alike) > _MAX_CASE_SECONDS:
            case_of |= {copy: alone(copy) for copy in named_alike}
    by_timeline = _grouped(copies, [case_of[copy].timeline for copy in copies])
    timelines = [_timeline(number, parts, case_of) for number, parts in enumerate(by_timeline)]

    long_ones = [each for each in timelines if each.seconds >= MIN_OPERATION_SECONDS]
    usual = statistics.median(each.seconds for each in long_ones) if long_ones else 0
    long_by_patient = Counter(each.patient for each in long_ones)
    patients = defaultdict(list)
    for timeline in timelines:
        is_whole = (
            timeline.has_every_part
            and timeline.seconds >= max(MIN_OPERATION_SECONDS, _MIN_SHARE_OF_USUAL * usual)
            and sum(track.frames for track in timeline.tracks) >= _MIN_OPERATION_FRAMES
            and long_by_patient[timeline.patient] == 1  # another may be the rest of this one
        )
        for track in timeline.tracks:
            length = timeline.seconds if is_whole else None
            patients[timeline.patient].append(replace(track, length=length))
    return _joined_by_public_id(list(patients.values()))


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
