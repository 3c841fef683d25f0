"""What `prepare` and `pretrain` share: from the user's paths and flags to the training copies.

Training reads copies because seeking in long recordings is too slow, and decord gives wrong frames
in some containers. The scope's surround and still overlays stay out of the motion losses, and no
pair of frames crosses a cut. Moving overlays and slow dissolves are not found.
"""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from medosjepa.archive.edits import Edits, Exclusion
from medosjepa.archive.sketch import notes_of
from medosjepa.archive.store import (
    SUMMARY_FILE,
    TABLE_FILE,
    PreparedCopy,
    check_prepared_folder,
    copy_names,
    fingerprint_in,
)
from medosjepa.archive.transcode import NothingToCopy
from medosjepa.core.constants import PREPARED_MARKER
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.storage.default_paths import default_folder
from medosjepa.core.storage.disk import check_free_space, readable_size
from medosjepa.core.storage.files import PARTIAL_PREFIX, StrPath
from medosjepa.core.storage.shared_cache import cache_root
from medosjepa.core.text import first_few, rough_duration
from medosjepa.datasets.readers.exclusions import SourceNames, read_exclusions
from medosjepa.datasets.sources import assumed_rate, find_sources, require_rates
from medosjepa.preparing.copying import make_copies
from medosjepa.preparing.plan import Job, Plan
from medosjepa.preparing.remembering import keep_hidden, leave_traces, traces_near, without_hidden
from medosjepa.preparing.versions import (
    bytes_of_other_versions,
    settle_other_versions,
    usable_copies,
)
from medosjepa.video.discovery import DiscoveredSources
from medosjepa.video.source_reading import fingerprints

_EXCLUDED = "it is excluded until prepare --unhide"


@dataclass(frozen=True, slots=True)
class PreparedVideo:
    source: str
    width: int  # of the source, in pixels
    height: int
    fps: float
    crop: list[int]  # left, top, width and height, in the source's pixels
    frames: int  # frames kept in the copy
    seconds: float  # duration of the kept frames
    blank_frames: int  # left out of the copy
    repeated_frames: int  # left out of the copy
    excluded_frames: int  # left out of the copy
    layout: str  # "plain", or the kind of stereo of which the copy has the left eye
    hdr: str | None  # "pq" or "hlg", if the copy is tone-mapped
    cached: bool  # False if this command made the copy
    copy: PreparedCopy = field(repr=False)


@dataclass(frozen=True)
class PrepareResult:
    out: Path
    videos: list[PreparedVideo]
    hours: float
    blank_share: float  # fraction of all frames that were read and not excluded
    repeated_share: float  # the same
    skipped: dict[str, str]  # the reason, by source name
    duplicates: dict[str, str]  # for each duplicate's name, the source that it repeats
    warnings: list[str]
    passed_over: dict[str, int] = field(default_factory=dict)  # files that are no video, by suffix
    excluded: list[str] = field(default_factory=list)  # the sources that were left out whole
    review: Path | None = None  # the review page


@dataclass(frozen=True)
class Footage:
    """The sources that a command was given, and what it was asked to do with them."""

    paths: list[Path]
    discovered: DiscoveredSources
    edits: Edits
    exclusions: dict[str, list[Exclusion]]  # by source name
    ready: list[PreparedCopy]  # those in the prepared folders among `paths`
    excluded: list[PreparedCopy]  # the others there, whose videos have been excluded since


def find_footage(
    paths: list[Path],
    folder_fps: float | None,
    edits: Edits,
    exclude: StrPath | None,
    observer: Observer,
) -> Footage:
    """The sources under `paths`, without decoding any. Having none is an error."""
    discovered = find_sources(paths, folder_fps)
    if not (discovered.footage or discovered.prepared):
        raise _nothing_usable(paths, discovered.skipped)
    for source in discovered.footage:
        # As a video of its own, it would escape the masks and the leak checks of its source.
        if all((Path(source.name).parent / name).is_file() for name in (SUMMARY_FILE, TABLE_FILE)):
            raise UserError(
                f"{source.name} is a part of a training copy. Give the whole prepared folder, "
                "or the videos themselves."
            )
    if discovered.prepared and (exclude is not None or edits != Edits()):
        raise UserError(
            f"{discovered.prepared[0]} is prepared already, so --exclude, --mask, --layout and "
            "--tone cannot change it. Give them to prepare, with the videos themselves."
        )
    exclusions = {}
    timed = set()  # the sources with exclusions in seconds, which need a frame rate
    if exclude is not None:
        names = SourceNames(discovered.footage, paths)
        for name, stretches in read_exclusions(Path(exclude), names, observer.warn).items():
            exclusions[name] = [Exclusion(*stretch) for stretch in stretches]
            if not all(each.in_frames or each.is_whole for each in exclusions[name]):
                timed.add(name)
    require_rates([source for source in discovered.untimed if source.name in timed])
    if discovered.untimed:
        observer.note(assumed_rate(discovered.untimed))
    given = [copy for folder in discovered.prepared for copy in usable_copies(folder)]
    ready = without_hidden(given, traces_near(paths), observer) if given else []
    return Footage(paths, discovered, edits, exclusions, ready, list(set(given) - set(ready)))


def _default_root(footage: Footage) -> Path:
    def has_their_copies(folder: Path) -> bool:
        copied = map(fingerprint_in, copy_names(folder))
        return not fingerprints(footage.discovered.footage).isdisjoint(copied)

    if not footage.discovered.footage:
        return footage.discovered.prepared[0]
    if cache := cache_root():
        return cache / "prepared"
    return default_folder("prepare", footage.paths, is_own=has_their_copies)


@contextmanager
def planning(
    footage: Footage, out: StrPath | None, cores: int, observer: Observer, unhide: bool = False
) -> Iterator[Plan]:
    """The plan of the footage's copies. A new folder that gets no copy is removed at the end.

    Args:
        unhide: whether to forget what was masked or excluded before, and not to apply it again.
    """
    root = Path(out) if out else _default_root(footage)
    sources = footage.discovered.footage
    if sources:
        check_prepared_folder(root)
    lenders: list[Path] = []
    if sources and not (out or cache_root()):
        # That folder is named after the archive, which may have had another name before.
        for marker in sorted(root.parent.glob(f"prepare-*/{PREPARED_MARKER}")):
            with suppress(UserError):  # it is damaged, or from a later release
                check_prepared_folder(marker.parent)
                if marker.parent != root:
                    lenders.append(marker.parent)
    is_new = not root.exists()
    try:
        plan = Plan(sources, root, footage.edits, footage.exclusions, lenders, cores, observer)
        if sources:
            keep_hidden(plan, traces_near([*footage.paths, root], sources), unhide, observer)
        yield plan
    finally:
        in_use = (root / PREPARED_MARKER).exists() or any(root.glob(f"{PARTIAL_PREFIX}*"))
        if is_new and not in_use:
            shutil.rmtree(root, ignore_errors=True)


def copy_footage(
    footage: Footage, plan: Plan, recorder: WarningRecorder, replace: bool, processes: int = 1
) -> PrepareResult:
    """Make the plan's copies, and describe them together with those of given prepared folders.

    Args:
        replace: whether to delete the copies of these sources that were made with other edits.
        processes: how many commands share the work.
    """
    pending = plan.pending()
    if pending:
        _announce(pending, plan, processes, recorder)
        freed = bytes_of_other_versions(plan) if replace else 0
        needed = round(sum(job.cost()[1] for job in pending))
        check_free_space(plan.root, needed - freed, "The copies")
    settle_other_versions(plan, replace, recorder)
    leave_traces(plan)
    made = make_copies(plan, pending, processes, recorder)

    skipped = dict(footage.discovered.skipped)
    blank = 0
    for job in plan.jobs:
        error = plan.failures.get(job.source.name)
        if isinstance(error, NothingToCopy):
            blank += error.counts[0]
            if job.edits.spans:  # the rest of the video may be fine
                del plan.failures[job.source.name]
    # A file that repeats an unreadable one is unreadable too.
    for source in footage.discovered.footage:
        if error := plan.failures.get(plan.duplicates.get(source.name, source.name)):
            skipped[source.name] = error.reason
    duplicates = {name: first for name, first in plan.duplicates.items() if name not in skipped}
    copies = [(str(copy.folder), copy) for copy in footage.ready]
    for job in plan.usable():
        if (plan.root / job.name).is_dir():
            copies.append((job.source.name, PreparedCopy(plan.root / job.name)))
    by_fingerprint: dict[str, PreparedVideo] = {}
    for name, copy in copies:
        if first := by_fingerprint.get(copy.summary.fingerprint):
            duplicates[name] = first.source
        else:
            by_fingerprint[copy.summary.fingerprint] = _describe(name, copy, made)
    videos = list(by_fingerprint.values())
    excluded = [job.source.name for job in plan.excluded]
    excluded += sorted(str(copy.folder) for copy in footage.excluded)
    if not videos:
        reasons = dict.fromkeys(excluded, _EXCLUDED)
        raise _nothing_usable(footage.paths, skipped | reasons)
    for name, reason in skipped.items():
        recorder.warn(f"Skipped {name}: {reason}.")
    for video in videos:
        for finding in findings(video):
            recorder.warn(f"{video.source} {finding}")
    ready = set(footage.ready)
    _warn_of_guesses([v for v in videos if v.copy not in ready], footage.edits, recorder)

    blank += sum(video.blank_frames for video in videos)
    repeated = sum(video.repeated_frames for video in videos)
    total_frames = blank + repeated + sum(video.frames for video in videos)
    stills = Counter(still.files[0].suffix.lower() for still in footage.discovered.stills)
    return PrepareResult(
        out=plan.root if footage.discovered.footage else footage.discovered.prepared[0],
        videos=videos,
        hours=sum(video.seconds for video in videos) / 3600,
        blank_share=blank / total_frames,
        repeated_share=repeated / total_frames,
        skipped=skipped,
        duplicates=duplicates,
        warnings=recorder.warnings,
        passed_over=dict((footage.discovered.others + stills).most_common()),
        excluded=excluded,
    )


def findings(video: PreparedVideo) -> list[str]:
    """What is damaged or odd in a video, each worded to follow its name."""
    return [*video.copy.summary.faults, *notes_of(video.copy).warnings]


def _announce(pending: list[Job], plan: Plan, processes: int, observer: Observer) -> None:
    seconds = sum(job.frames / job.header.fps for job in pending if job.header)
    cpu_seconds, size = map(sum, zip(*(job.cost() for job in pending), strict=True))
    cores = plan.cores * processes
    length = f"{seconds / 3600:,.1f} hours" if seconds >= 3600 else rough_duration(seconds)
    observer.note(
        f"Preparing {length} of footage from {len(pending)} video(s), which "
        f"should take roughly {rough_duration(max(cpu_seconds / cores, 2))} on {cores} core(s), "
        f"and {readable_size(size)} in {plan.root}."
    )


def _warn_of_guesses(videos: Sequence[PreparedVideo], edits: Edits, observer: Observer) -> None:
    """Say which videos were taken for stereo or HDR, without a flag that asked for it."""
    for layout in sorted({video.layout for video in videos} - {"plain", edits.layout}):
        names = [video.source for video in videos if video.layout == layout]
        observer.warn(
            f"{len(names)} video(s) are taken for {layout} stereo, and only the left eye is used: "
            f"{first_few(names)}. --layout plain keeps the whole picture."
        )
    if names := [video.source for video in videos if video.hdr not in (None, edits.tone)]:
        observer.warn(
            f"{len(names)} video(s) are HDR, and their copies are tone-mapped: {first_few(names)}. "
            "--tone sdr takes them as they are."
        )


def _describe(source: str, copy: PreparedCopy, made: set[str]) -> PreparedVideo:
    summary = copy.summary
    notes = notes_of(copy)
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
        excluded_frames=notes.excluded_frames,
        layout=notes.layout,
        hdr=notes.hdr,
        cached=copy.folder.name not in made,
        copy=copy,
    )


def _nothing_usable(paths: list[Path], skipped: dict[str, str]) -> UserError:
    where = ", ".join(map(str, paths[:3]))
    if skipped:
        causes = "; ".join(f"{name}: {why}" for name, why in list(skipped.items())[:5])
        remedy = "" if set(skipped.values()) == {_EXCLUDED} else " Check that they play."
        return UserError(f"No video in {where} can be used ({causes}).{remedy}")
    return UserError(
        f"No video was found in {where}. Give video files (.mp4, .avi, .mov, .mkv and others), "
        "folders of numbered frames, or a prepared folder."
    )
