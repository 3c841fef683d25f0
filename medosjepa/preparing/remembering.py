"""Applying a video's earlier masks and exclusions again, on top of a command's own.

The user's records hold everything that they asked for. A masked copy counts too, since it may be a
colleague's, or from before there were records.
"""

import csv
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from medosjepa.archive.edits import Exclusion, redaction_of, whole_name
from medosjepa.archive.hidden import (
    STATE_VARIABLE,
    Hidden,
    Record,
    folders_records,
    place_of,
    users_records,
)
from medosjepa.archive.store import PreparedCopy, copy_names, fingerprint_in, source_key
from medosjepa.core.constants import PREPARED_MARKER, RUN_MARKER
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer
from medosjepa.core.storage.shared_cache import cache_root
from medosjepa.core.text import first_few
from medosjepa.datasets.readers.exclusions import SourceNames
from medosjepa.preparing.plan import Job, Plan, seen_fingerprints
from medosjepa.video.decoding.header import numbers_and_times
from medosjepa.video.frames import Source
from medosjepa.video.images import ImageSequence
from medosjepa.video.source_reading import fingerprints

EXCLUDED_BEFORE = "excluded before"  # in a review's exclude file, the note on the user's own rows
# By fingerprint, and then by the hash in a copy's name: what it hides, or None if it does not say.
Traces = Mapping[str, Mapping[str, Hidden | None]]


def keep_hidden(plan: Plan, traces: Traces, unhide: bool, observer: Observer) -> None:
    """Remember what a plan hides, and make it hide all that is remembered of its videos.

    Args:
        unhide: whether to forget first what is remembered of them.
    """
    asked = {job.fingerprint: hidden_by(job) for job in plan.jobs}
    before = users_records().read()

    def check(job: Job) -> None:
        own = asked[job.fingerprint]
        if not own.is_whole:
            known = before.get(job.fingerprint, Record()).hidden
            _refuse_empty_stretches(job, own.without(known).exclusions)

    plan.for_each("Checking the exclusions", [j for j in plan.jobs if j.edits.exclusions], check)
    if not unhide:
        _refuse_changed_videos(plan.jobs, before)
    places = {place_of(job.source): job.fingerprint for job in plan.jobs}
    records = defaultdict(Record, _remember(asked, traces, unhide, places))
    if unknown := [job.source.name for job in plan.jobs if records[job.fingerprint].unknown]:
        raise UserError(
            f"{len(unknown)} video(s) have copies that were made with --mask or --exclude, and "
            f"do not say with which: {first_few(unknown)}. Give those flags once more, exactly as "
            "before, and they are remembered. To go on with others or none, run prepare --unhide."
        )
    repeated = {}
    for job in plan.jobs:
        own = asked[job.fingerprint]
        hidden = records[job.fingerprint].hidden.at_rate(own.folder_fps)
        job.edits = replace(job.edits, exclusions=hidden.exclusions, masks=hidden.masks)
        if earlier := hidden.without(own):
            repeated[job.source.name] = earlier
    plan.drop_excluded()
    _note_repeated(repeated, observer)
    if unhide:
        observer.note("What was masked or excluded before in these videos is forgotten.")


def hidden_by(job: Job) -> Hidden:
    rate = job.source.fps if isinstance(job.source, ImageSequence) else None
    return Hidden(job.edits.exclusions, job.edits.masks, rate)


def without_hidden(
    copies: Sequence[PreparedCopy], traces: Traces, observer: Observer
) -> list[PreparedCopy]:
    """The copies without those of excluded videos. A copy that shows hidden content is refused."""
    records = _remember({copy.summary.fingerprint: Hidden() for copy in copies}, traces, False, {})
    kept = []
    excluded = {}
    revealing = []
    for copy in copies:
        record = records.get(copy.summary.fingerprint, Record())
        redaction = redaction_of(copy.folder.name)
        its_own = traces.get(copy.summary.fingerprint, {}).get(redaction) or Hidden()
        shows_more = record.hidden.without(its_own) and redaction != record.hidden.redaction
        if record.hidden.is_whole:
            excluded[str(copy.folder)] = record.hidden
        elif shows_more or (record.unknown and not redaction):
            revealing.append(copy.folder)
        else:
            kept.append(copy)
    if revealing:
        raise UserError(
            f"{len(revealing)} copies show what has been masked or excluded elsewhere: "
            f"{first_few(revealing)}. Run prepare on their videos with --out "
            f"{revealing[0].parent}, and add --unhide if you want it shown. Or delete those copies."
        )
    _note_repeated(excluded, observer)
    return kept


def leave_traces(plan: Plan) -> None:
    """Write down in the plan's folder what its copies hide, and which videos it leaves out."""
    jobs = [*plan.jobs, *plan.excluded]
    own = {whole_name(job.name): Record(hidden_by(job)) for job in jobs if hidden_by(job)}
    keys = {job.key for job in jobs}
    present = set(map(whole_name, copy_names(plan.root)))

    def changed(records: dict[str, Record]) -> dict[str, Record]:
        is_kept = (name for name in records if name in present or source_key(name) not in keys)
        return {name: records[name] for name in is_kept} | own

    with suppress(UserError, OSError):  # the folder may be read-only; the user's records have them
        folders_records(plan.root).change(changed)


def _refuse_changed_videos(jobs: Sequence[Job], records: Mapping[str, Record]) -> None:
    """Refuse a changed video at the path of a masked one, unless it gets the same masks or more.

    It may be the same recording, with a tag edited or a frame deleted. Its times may have moved,
    so the old masks and exclusions are not simply applied.
    """
    by_place = {place: record.hidden for record in records.values() for place in record.places}
    changed = [
        job.source.name
        for job in jobs
        if job.fingerprint not in records
        and by_place.get(place_of(job.source), Hidden()).without(hidden_by(job))
    ]
    if changed:
        raise UserError(
            f"{len(changed)} video(s) have changed since you masked or excluded parts of them: "
            f"{first_few(changed)}. Give those flags again. To go on with others or none, run "
            "prepare --unhide on them."
        )


def _remember(
    asked: Mapping[str, Hidden], traces: Traces, unhide: bool, places: Mapping[str, str]
) -> dict[str, Record]:
    """Bring the user's records of these fingerprints up to date. An empty one is not returned.

    Args:
        places: the fingerprint of the video that lies at each of these places now.
    """
    places_of = defaultdict(set)
    for place, video in places.items():
        places_of[video].add(place)

    def placed(video: str, record: Record) -> Record:
        own = {place for place in record.places if place not in places} | places_of[video]
        return replace(record, places=tuple(sorted(own)) if record.hidden else ())

    def changed(records: dict[str, Record]) -> dict[str, Record]:
        own = {
            video: _updated(records.get(video, Record()), hidden, traces.get(video, {}), unhide)
            for video, hidden in asked.items()
        }
        updated = {video: placed(video, each) for video, each in (records | own).items()}
        return {video: each for video, each in updated.items() if each != Record()}

    file = users_records()
    before = file.read()
    if file.path.is_absolute():  # or else each working folder would have its own
        with suppress(UserError, OSError):
            return file.change(changed)
    after = changed(before)
    # What was only read off copies may go unrecorded, as the next command can read it too.
    if any(after.get(video) != before.get(video) for video in asked if asked[video] or unhide):
        raise UserError(
            f"Cannot remember the masks and exclusions in {file.path}, so later commands would "
            f"not apply them. Set {STATE_VARIABLE} to the whole path of a folder that lasts, "
            "and that you can write in."
        )
    return after


def _updated(
    old: Record, asked: Hidden, found: Mapping[str, Hidden | None], unhide: bool
) -> Record:
    hidden = Hidden() if unhide else old.hidden
    settled = {*old.settled, *old.unknown, *found} if unhide else set(old.settled)
    for redaction in sorted(found.keys() - settled):
        if trace := found[redaction]:
            hidden = hidden.plus(trace)
            settled.add(redaction)
    hidden = hidden.plus(asked)
    settled |= {asked.redaction, hidden.at_rate(asked.folder_fps).redaction} - {""}
    unknown = {*old.unknown, *found} - settled
    return Record(hidden, tuple(sorted(settled)), tuple(sorted(unknown)), old.places)


def _refuse_empty_stretches(job: Job, stretches: Sequence[Exclusion]) -> None:
    """Refuse an exclusion that holds no frame: the frames that it meant would stay in."""
    frames = numbers_and_times(job.source)
    frame = next(frames, None) if stretches else None
    if frame is None:  # a video without frames is skipped, and reported then
        return
    for stretch in sorted(stretches):
        while not stretch.has_begun(*frame) and (following := next(frames, None)):
            frame = following
        if not stretch.holds(*frame):
            span = f"{stretch.start:g} to {stretch.end:g}".replace("inf", "the end")
            raise UserError(
                f"The exclusion from {span} (in {'frames' if stretch.in_frames else 'seconds'}) "
                f"holds no frame of {job.source.name}, whose "
                f"{'next' if stretch.has_begun(*frame) else 'last'} is frame {frame[0]}, at "
                f"{frame[1]:.2f} s. Correct or remove that row. Write times as seconds or h:mm:ss."
            )


def _note_repeated(earlier: Mapping[str, Hidden], observer: Observer) -> None:
    """Say what is applied without a flag. `earlier` is by source name."""
    kinds = defaultdict(list)
    for name, hidden in earlier.items():
        if hidden.is_whole:
            kinds["left out whole"].append(name)
            continue
        if hidden.masks:
            kinds["masked"].append(name)
        if hidden.exclusions:
            kinds["without their excluded stretches"].append(name)
    if kinds:
        listed = (
            f"{len(names)} video(s) {kind} ({first_few(names)})" for kind, names in kinds.items()
        )
        observer.note(
            f"Earlier masks and exclusions are applied again: {'; '.join(listed)}. "
            "prepare --unhide lifts them."
        )


def traces_near(paths: Sequence[Path], sources: Sequence[Source] = ()) -> Traces:
    """What is hidden in the prepared folders among, in and beside `paths`, and in usual places."""
    folders = _folders_near(paths)
    prepared = [each for each in folders if os.path.isfile(each / PREPARED_MARKER)]
    traces: dict[str, dict[str, Hidden | None]] = {}
    for folder in prepared:
        for name in filter(redaction_of, copy_names(folder)):
            traces.setdefault(fingerprint_in(name), {}).setdefault(redaction_of(name), None)
        with suppress(UserError):  # its copies then count as unknown
            for name, record in folders_records(folder).read().items():
                traces.setdefault(fingerprint_in(name), {})[redaction_of(name)] = record.hidden

    # A folder without records has no sign of a video that was left out whole, but its review has.
    unrecorded = [each for each in prepared if not os.path.isfile(folders_records(each).path)]
    # The review of a folder that has records says nothing new, and its names may be other videos'.
    recorded = {path for each in set(prepared) - set(unrecorded) for path in _reviews_of(each)}
    reviews = [each for each in folders if each not in recorded]
    if unrecorded and (rows := list(_listed_as_excluded(reviews))):
        names = SourceNames(sources, paths)
        listed = fingerprints(source for row in rows for source in names.find(row))
        whole = Hidden((Exclusion(),))
        for folder in unrecorded if listed else ():
            left_out = seen_fingerprints(folder) - set(map(fingerprint_in, copy_names(folder)))
            for video in listed & left_out:
                traces.setdefault(video, {})[whole.redaction] = whole
    return traces


def _reviews_of(prepared: Path) -> tuple[Path, Path]:
    """Where a prepared folder's review is: after `--out`, and by default."""
    name = prepared.name
    return prepared.parent / f"{name}-review", prepared.parent / name.replace(
        "prepare", "review", 1
    )


def _folders_near(paths: Sequence[Path]) -> list[Path]:
    places = {Path.cwd(), Path("runs").absolute(), *filter(None, [cache_root()])}
    places |= {place for path in map(Path.resolve, paths) for place in (path, path.parent)}
    folders = set(places)
    for place in places:
        with suppress(OSError):  # it is a file, or not the user's to list
            folders |= {Path(entry) for entry in os.scandir(place) if entry.is_dir()}
    return sorted(folders)


def _listed_as_excluded(folders: Sequence[Path]) -> Iterator[str]:
    """The videos that the latest exclude file of each review folder has as excluded whole."""
    for folder in folders:
        with suppress(OSError, ValueError, csv.Error):  # it has none, or one that was edited
            if (folder / RUN_MARKER).is_file():
                latest = max(folder.glob("exclude*.csv"), key=lambda path: path.stat().st_mtime)
                for row in csv.reader(latest.read_text("utf-8-sig").splitlines()):
                    if row[1:] == ["", "", EXCLUDED_BEFORE]:
                        yield row[0].removeprefix("'")  # which keeps a name from being a formula
