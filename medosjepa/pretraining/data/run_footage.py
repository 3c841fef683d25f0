"""The copies that a pretraining run trains on: all, or excerpts if it is short."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from medosjepa.archive.edits import whole_name
from medosjepa.archive.store import PreparedCopy
from medosjepa.core.cpus import core_count
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.core.text import printable
from medosjepa.preparing.footage import Footage, copy_footage, planning
from medosjepa.preparing.plan import Plan
from medosjepa.preparing.thinning import Appetite, choose_excerpts, keep_only
from medosjepa.pretraining.data.footage_record import (
    FootageRecord,
    refuse_other_videos,
    stored_footage,
)
from medosjepa.pretraining.data.sampler import SLOW_FPS
from medosjepa.training.run_folder import RunFolder

# A run's speed is assumed and not measured, so that the same command finds its excerpts again.
_CPU_STEPS_A_SECOND = 2
_GPU_STEPS_A_SECOND = 5


@dataclass(frozen=True)
class RunFootage:
    record: FootageRecord
    copies: dict[PreparedCopy, str] = field(default_factory=dict)  # each with its source's name
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by source name


def appetite_of(config: PretrainConfig, device: torch.device) -> Appetite:
    """The footage that a run of this length reads."""
    speed = _GPU_STEPS_A_SECOND if device.type == "cuda" else _CPU_STEPS_A_SECOND
    steps = 60 * (config.max_minutes or 0) * speed if config.steps is None else config.steps
    data = config.data
    gap_seconds = (data.min_gap_seconds + data.max_gap_seconds) / 2
    return Appetite(steps * config.clips_per_read, data.clip_frames, gap_seconds)


def prepare_for_run(
    footage: Footage,
    run: RunFolder,
    appetite: Appetite | None,
    no_pictures: bool,
    recorder: WarningRecorder,
) -> RunFootage:
    """Make or find the run's copies. A run that resumes gets the same as before, or is refused.

    Args:
        appetite: None if the run's length follows its footage.
    """
    stored = stored_footage(run)
    with planning(footage, None, core_count(), recorder) as plan:
        jobs = {job.name: job for job in plan.jobs}
        given = {whole_name(copy.folder.name): str(copy.folder) for copy in footage.ready}
        given |= {name: job.source.name for name, job in jobs.items()}

        def is_usable(name: str) -> bool:
            return name not in jobs or plan.would_hold_a_frame(jobs[name])

        if stored:
            refuse_other_videos(run, stored.videos, given, is_usable)
        record = stored or FootageRecord(
            no_pictures=no_pictures,
            videos={c: "" if no_pictures else printable(Path(s).name) for c, s in given.items()},
            excerpts=choose_excerpts(plan, appetite) if appetite else None,
            clips=appetite.clips if appetite else 0,
        )
        if record.excerpts and jobs:
            keep_only(plan, record.excerpts)
            _explain_excerpts(plan, len(jobs), record, appetite, recorder)
        prepared = copy_footage(footage, plan, recorder, replace=False)
    # A copy's folder is named by its content, so this order does not depend on the videos' names.
    ordered = sorted(prepared.videos, key=lambda video: video.copy.folder.name)
    if stored:  # a video that could not be read may have become readable, or the reverse
        made = {whole_name(video.copy.folder.name): video.source for video in ordered}
        unread = {name: source for name, source in stored.videos.items() if name not in made}
        refuse_other_videos(run, unread, made, lambda _: True)
    recorder.note(
        f"{len(ordered)} video(s), {60 * prepared.hours:.1f} minutes. Copies: {prepared.out}"
    )
    _warn_of_slow_footage([video.copy for video in ordered], recorder)
    return RunFootage(record, {video.copy: video.source for video in ordered}, prepared.skipped)


def _explain_excerpts(
    plan: Plan, videos: int, record: FootageRecord, appetite: Appetite | None, observer: Observer
) -> None:
    observer.note(
        "This run is too short to use all the footage, so only excerpts are prepared, spread over "
        f"{len(plan.jobs)} of the {videos} video(s). Run prepare first to train on all of it."
    )
    if appetite and appetite.clips > 2 * record.clips:
        observer.warn(
            "This run keeps the excerpts that were chosen when it was shorter. To use more of the "
            "footage, start a new run with --init and this one's folder."
        )


def _warn_of_slow_footage(copies: list[PreparedCopy], observer: Observer) -> None:
    slow = [copy.summary for copy in copies if copy.summary.fps < SLOW_FPS]
    total_frames = sum(copy.summary.frames for copy in copies)
    slow_fraction = sum(summary.frames for summary in slow) / total_frames
    if slow_fraction > 0.25:
        gap = 1 / max(summary.fps for summary in slow)
        apart = "a second" if round(gap, 1) == 1 else f"{gap:.2g} seconds"
        observer.warn(
            f"{slow_fraction:.0%} of the frames are {apart} apart or more, and such frames teach "
            "little flow and no salience: motion will be learned mostly from known warps. Add "
            "full-rate video if you have it. If your frame folders are not at 1 fps, give "
            "--folder-fps."
        )
