"""Choosing excerpts of an archive for a run that is too short to use all of it."""

from dataclasses import dataclass, replace

from medosjepa.preparing.plan import Job, Plan
from medosjepa.video.decoding.excerpts import Span

MIN_SECONDS = 600  # of footage, the least that is prepared for any run
_STRETCH_CLIPS = 16  # clips in a stretch, enough for the seek to it to cost little

Selection = dict[str, list[Span]]  # by the name of a whole copy: its spans, or none for all of it


@dataclass(frozen=True)
class Appetite:
    """How much footage a run reads."""

    clips: float  # in the whole run
    clip_frames: int
    gap_seconds: float  # the mean time from one frame of a clip to the next

    def clip_seconds(self, fps: float) -> float:
        """The footage that one clip spans."""
        return self.clip_frames * max(self.gap_seconds, 1 / fps)


def choose_excerpts(plan: Plan, appetite: Appetite) -> Selection | None:
    """Stretches that lie evenly over the archive, or None to prepare all of it.

    The videos are laid end to end, in an order that their names do not change, and cut into
    stretches. An evenly spaced share of those is taken.
    """
    needed, seconds = _size(plan.pending(), appetite)
    if needed < 2 * appetite.clips or seconds < 2 * MIN_SECONDS:
        return None
    plan.read_headers()
    jobs = sorted(plan.usable(), key=lambda job: job.key)
    clips, seconds = _size(jobs, appetite)
    share = max(appetite.clips / clips, MIN_SECONDS / seconds)
    selection: Selection = {}
    owed = 0.0  # the clips that should have been taken so far, less those that were
    for job in jobs:
        assert job.header is not None
        length = job.header.seconds
        count = max(round(_clips_in(job, appetite) / _STRETCH_CLIPS), 1)
        stretch_clips = _clips_in(job, appetite) / count
        spans: list[Span] = []
        for index in range(count):
            owed += share * stretch_clips
            if owed >= stretch_clips / 2:
                owed -= stretch_clips
                start, end = (round(length * edge / count, 3) for edge in (index, index + 1))
                if spans and spans[-1][1] == start:
                    start = spans.pop()[0]
                spans.append((start, end))
        if spans:
            selection[job.name] = [] if count == 1 else spans
    return selection or None


def keep_only(plan: Plan, selection: Selection) -> None:
    """Reduce a plan of whole copies to the selected excerpts."""
    plan.jobs = [job for job in plan.jobs if job.name in selection]
    for job in plan.jobs:
        job.edits = replace(job.edits, spans=tuple(selection[job.name]))


def _size(jobs: list[Job], appetite: Appetite) -> tuple[float, float]:
    """The jobs' footage, in clips and in seconds."""
    seconds = sum(job.header.seconds for job in jobs if job.header)
    return sum(_clips_in(job, appetite) for job in jobs), seconds


def _clips_in(job: Job, appetite: Appetite) -> float:
    assert job.header is not None
    return job.header.frames / job.header.fps / appetite.clip_seconds(job.header.fps)
