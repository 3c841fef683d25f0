"""`prepare`: list what the videos are, and make their training copies."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from medosjepa.data.copying import ensure_copy
from medosjepa.data.discovery import Found, discover
from medosjepa.data.frames import Source, UnreadableSource
from medosjepa.data.prepared import PreparedCopy, claim_prepared_folder, open_prepared_folder
from medosjepa.devices import core_count
from medosjepa.errors import UserError
from medosjepa.files import StrPath
from medosjepa.observer import Observer, WarningRecorder
from medosjepa.workflows.arguments import Paths, as_paths, cache_folder, default_folder


@dataclass(frozen=True)
class PreparedVideo:
    source: str
    width: int
    height: int
    fps: float
    crop: list[int]  # left, top, width, height
    frames: int  # those kept
    seconds: float
    blank_frames: int
    repeated_frames: int
    cached: bool
    copy: PreparedCopy = field(repr=False)


@dataclass(frozen=True)
class PrepareResult:
    out: Path
    videos: list[PreparedVideo]
    hours: float
    skipped: dict[str, str]  # why, by name
    duplicates: dict[str, str]  # the source that each repeats
    warnings: list[str]


def prepare(
    videos: Paths,
    *,
    out: StrPath | None = None,
    folder_fps: float = 1.0,
    workers: int | None = None,
    observer: Observer | None = None,
) -> PrepareResult:
    """Make a small, fast copy of each video and frame folder. Copies that exist are kept."""
    paths, recorder = as_paths(videos), WarningRecorder(observer)
    found = discover(paths, folder_fps)
    root = Path(out or cache_folder("prepared", default_folder("prepare", paths)))
    if found.prepared and out:
        raise UserError(f"{found.prepared[0]} is prepared already. Copy or move it as it is.")
    listed = [
        _describe(str(copy.folder), copy, cached=True)
        for folder in found.prepared
        for copy in open_prepared_folder(folder)
    ]
    if found.footage:
        claim_prepared_folder(root)
        listed += _copy_all(found, root, workers or core_count(), recorder)
    if not listed:
        raise _nothing_usable(paths, found)
    for name, reason in found.skipped.items():
        recorder.warn(f"Skipped {name}: {reason}.")

    unique: dict[str, PreparedVideo] = {}
    duplicates = {}
    for video in listed:
        if (first := unique.setdefault(video.copy.summary.fingerprint, video)) is not video:
            duplicates[video.source] = first.source
    hours = sum(video.seconds for video in unique.values()) / 3600
    where = root if found.footage else found.prepared[0]
    return PrepareResult(
        where, list(unique.values()), hours, found.skipped, duplicates, recorder.warnings
    )


def _describe(source: str, copy: PreparedCopy, cached: bool) -> PreparedVideo:
    summary = copy.summary
    return PreparedVideo(
        source=source,
        width=summary.width,
        height=summary.height,
        fps=summary.fps,
        crop=summary.crop,
        frames=summary.frames,
        seconds=round(summary.frames / summary.fps, 2),
        blank_frames=summary.blank_frames,
        repeated_frames=summary.repeated_frames,
        cached=cached,
        copy=copy,
    )


def _copy_all(found: Found, root: Path, workers: int, observer: Observer) -> list[PreparedVideo]:
    """Threads suffice, because decoding, scaling and encoding all release the GIL."""
    sources, stopped = found.footage, threading.Event()
    shares = [0.0] * len(sources)

    def copy_one(index: int, source: Source) -> PreparedVideo:
        frame_share: float | None = None

        def on_frame() -> None:
            nonlocal frame_share
            if stopped.is_set():
                raise KeyboardInterrupt
            if frame_share is None:  # only now, so that a source with a copy is not opened
                frame_share = 1 / (source.expected_frames() or 10**6)
            shares[index] = min(shares[index] + frame_share, 0.99)

        try:
            copy, made = ensure_copy(source, root, on_frame, observer.warn)
        finally:
            shares[index] = 1
        return _describe(source.name, copy, cached=not made)

    pool = ThreadPoolExecutor(workers)
    try:
        jobs = [pool.submit(copy_one, index, source) for index, source in enumerate(sources)]
        pending = set(jobs)
        while pending:
            done, pending = wait(pending, timeout=0.2)
            for job in done:
                with suppress(UnreadableSource):
                    job.result()  # a full disk stops them all
            detail = f"{len(jobs) - len(pending)} of {len(jobs)} videos"
            observer.progress("Preparing", sum(shares), len(jobs), detail)
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)
    for source, job in zip(sources, jobs, strict=True):
        if isinstance(error := job.exception(), UnreadableSource):
            found.skipped[source.name] = error.reason
    return [job.result() for job in jobs if job.exception() is None]


def _nothing_usable(paths: list[Path], found: Found) -> UserError:
    where = ", ".join(map(str, paths[:3]))
    if found.skipped:
        causes = "; ".join(f"{name}: {why}" for name, why in list(found.skipped.items())[:5])
        return UserError(f"No video in {where} can be used ({causes}). Check that they play.")
    return UserError(
        f"No video was found in {where}. Give video files (.mp4, .avi, .mov, .mkv and others), "
        "folders of numbered frames, or a prepared folder."
    )
