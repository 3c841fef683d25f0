"""The copies that a pretraining run trains on: all, or excerpts if it is short."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from medosjepa.archive.edits import whole_name
from medosjepa.archive.store import PreparedCopy
from medosjepa.core.cpus import core_count
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.core.text import counted, first_few, printable
from medosjepa.preparing.cases import Cases, cases_of, store_cases, stored_cases
from medosjepa.preparing.footage import Footage, copy_footage, planning
from medosjepa.preparing.plan import Plan
from medosjepa.preparing.thinning import Appetite, choose_excerpts, keep_only
from medosjepa.pretraining.data.footage_record import (
    FootageRecord,
    refuse_other_videos,
    stored_footage,
)
from medosjepa.pretraining.data.sampler import SLOW_FPS
from medosjepa.pretraining.data.timelines import (
    MIN_OPERATION_SECONDS,
    MIN_OPERATIONS_TO_HOLD_OUT,
    Timelines,
    operations,
)
from medosjepa.training.run_folder import RunFolder

# A run's speed is assumed and not measured, so that the same command finds its excerpts again.
_CPU_STEPS_A_SECOND = 2
_GPU_STEPS_A_SECOND = 5
_MAX_SLOW_SHARE = 0.8  # of the clips. The few real pairs of a step come from the rest


@dataclass(frozen=True)
class RunFootage:
    record: FootageRecord
    copies: dict[PreparedCopy, str] = field(default_factory=dict)  # each with its source's name
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by source name
    timelines: Timelines | None = None  # None for generated scenes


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
        cases: Cases = {}
        for folder in footage.discovered.prepared:
            cases |= stored_cases(folder)
        sources = plan.sources()
        cases |= cases_of(sources)
        record = stored or FootageRecord(
            no_pictures=no_pictures,
            videos={c: "" if no_pictures else printable(Path(s).name) for c, s in given.items()},
            excerpts=choose_excerpts(plan, appetite, cases) if appetite else None,
            clips=appetite.clips if appetite else 0,
            cases=cases,
        )
        if record.excerpts and jobs:
            keep_only(plan, record.excerpts)
            _explain_excerpts(plan, len(jobs), record, appetite, recorder)
        prepared = copy_footage(footage, plan, recorder, replace=False)
        store_cases(plan.root, sources)
    # A copy's folder is named by its content, so this order does not depend on the videos' names.
    ordered = sorted(prepared.videos, key=lambda video: video.copy.folder.name)
    if stored:  # a video that could not be read may have become readable, or the reverse
        made = {whole_name(video.copy.folder.name): video.source for video in ordered}
        unread = {name: source for name, source in stored.videos.items() if name not in made}
        refuse_other_videos(run, unread, made, lambda _: True)
    recorder.note(
        f"{len(ordered)} video(s), {60 * prepared.hours:.1f} minutes. Copies: {prepared.out}"
    )
    copies = {video.copy: video.source for video in ordered}
    timelines = Timelines.of(list(copies), record.cases)
    _explain_timelines(timelines, copies, recorder)
    _warn_of_slow_footage(timelines, recorder)
    return RunFootage(record, copies, prepared.skipped, timelines)


def _explain_timelines(
    timelines: Timelines, names: dict[PreparedCopy, str], observer: Observer
) -> None:
    """Say what was taken for patients and whole operations, and what is left out."""
    tracks = [*timelines.training_tracks, *timelines.held_out]
    trained = operations(timelines.training_tracks)
    held = operations(timelines.held_out)
    found = f"Training on {counted(len(timelines.training), 'patient')}"
    if not trained:
        observer.note(
            f"{found}, with no whole operation of {MIN_OPERATION_SECONDS // 60} minutes or more. "
            "Whole operations teach the phases."
        )
    elif held:
        listed = first_few([Path(names[parts[0].copy]).name for parts in held])
        observer.note(
            f"{found}, with {counted(len(trained), 'whole operation')}. Held out: {listed}."
        )
    else:
        observer.note(
            f"{found}, with {counted(len(trained), 'whole operation')}. It takes "
            f"{MIN_OPERATIONS_TO_HOLD_OUT} to hold one out and score the order of its frames."
        )
    if in_parts := [parts for parts in (*trained, *held) if len(parts) > 1]:
        example = first_few([Path(names[part.copy]).name for part in in_parts[0]])
        observer.note(f"By their names, {len(in_parts)} operation(s) are in parts, as {example}.")
    outside = 1 - sum(t.frames for t in tracks) / sum(copy.summary.frames for copy in names)
    if outside >= 0.001:
        observer.note(f"{outside:.1%} of the frames show no tissue, and are taken for out of body.")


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


def _warn_of_slow_footage(timelines: Timelines, observer: Observer) -> None:
    slow_share = 0.0
    rates = []
    worths = timelines.worth()
    for patient, worth in zip(timelines.training, worths, strict=True):
        slow = [track for track in patient if track.copy.summary.fps < SLOW_FPS]
        rates += [track.copy.summary.fps for track in slow]
        slow_share += worth * sum(t.seconds for t in slow) / sum(t.seconds for t in patient)
    slow_share /= worths.sum()
    if slow_share > _MAX_SLOW_SHARE:
        gap = 1 / max(rates)
        apart = "a second" if round(gap, 1) == 1 else f"{gap:.2g} seconds"
        observer.warn(
            f"{slow_share:.0%} of the frames are {apart} apart or more, and such frames teach "
            "little flow and no salience: motion will be learned mostly from known warps. Add "
            "full-rate video if you have it. If your frame folders are not at 1 fps, give "
            "--folder-fps."
        )
