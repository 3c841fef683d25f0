"""Choosing excerpts of an archive for a run that is too short to use all of it."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from medosjepa.preparing.cases import Cases
from medosjepa.preparing.plan import Job, Plan
from medosjepa.video.decoding.excerpts import Span
from medosjepa.video.decoding.header import Header

MIN_SECONDS = 600  # of footage, the least that is prepared for any run
_MIN_CLIPS = 16  # the fewest that are taken from a timeline
_MAX_CLIP_SECONDS = 2  # of slow footage, so that its frames are not taken in long runs

Selection = dict[str, list[Span]]  # by the name of a whole copy: its spans, or none for all of it


@dataclass(frozen=True)
class Appetite:
    """How much footage a run reads."""

    clips: float  # in the whole run
    clip_frames: int
    gap_seconds: float  # the mean time from one frame of a clip to the next

    def clips_in(self, header: Header) -> float:
        """How many clips a video holds. Each has two frames at least."""
        seconds = min(self.clip_frames * max(self.gap_seconds, 1 / header.fps), _MAX_CLIP_SECONDS)
        return header.frames / max(seconds * header.fps, 2)


def choose_excerpts(plan: Plan, appetite: Appetite, cases: Cases) -> Selection | None:
    """Single clips from all through each operation, or None to prepare all of the archive.

    Every timeline gives the same share of its clips. If that would be too few to show its course,
    some give enough and the others none. Their names do not change which.
    """
    needed, seconds = _size(plan.pending(), appetite)
    if needed < 2 * appetite.clips or seconds < 2 * MIN_SECONDS:
        return None
    plan.read_headers()
    clips, seconds = _size(plan.usable(), appetite)
    share = max(appetite.clips / clips, MIN_SECONDS / seconds)
    timelines = defaultdict(list)
    for job in sorted(plan.usable(), key=lambda job: job.key):
        case = cases.get(job.fingerprint)
        timelines[case.timeline if case else job.fingerprint].append(job)
    selection: Selection = {}
    owed = 0.0  # the clips that should have been taken so far, less those that were
    for jobs in timelines.values():
        held = _size(jobs, appetite)[0]
        taken = max(share * held, min(_MIN_CLIPS, held))
        owed += share * held
        if owed >= taken / 2:
            owed -= taken
            selection |= {job.name: _spans(job, appetite, taken / held) for job in jobs}
    return selection or None


def _spans(job: Job, appetite: Appetite, share: float) -> list[Span]:
    """This share of a video, as evenly spaced clips from its start to its end. None is all."""
    assert job.header is not None
    clips = appetite.clips_in(job.header)
    count = max(round(share * clips), 2)
    if count >= math.floor(clips):
        return []
    length = job.header.seconds / clips
    stride = (job.header.seconds - length) / (count - 1)
    return [(round(n * stride, 3), round(n * stride + length, 3)) for n in range(count)]


def keep_only(plan: Plan, selection: Selection) -> None:
    """Reduce a plan of whole copies to the selected excerpts."""
    plan.jobs = [job for job in plan.jobs if job.name in selection]
    for job in plan.jobs:
        job.edits = replace(job.edits, spans=tuple(selection[job.name]))


def _size(jobs: list[Job], appetite: Appetite) -> tuple[float, float]:
    """The jobs' footage, in clips and in seconds."""
    headers = [job.header for job in jobs if job.header]
    return sum(map(appetite.clips_in, headers)), sum(header.seconds for header in headers)
