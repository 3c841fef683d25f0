"""Planning a `prepare` before anything is decoded: which copies are wanted, and what they cost."""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from medosjepa.archive.edits import Edits, Exclusion
from medosjepa.archive.store import PreparedCopy, copy_names, delete_copy, mark_prepared_folder
from medosjepa.archive.transcode import NothingToCopy, copy_size, has_usable_frame
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer
from medosjepa.core.storage.files import ensure_folder, make_folder
from medosjepa.core.storage.shared_cache import share
from medosjepa.video.decoding.header import Header, had_other_times, read_header
from medosjepa.video.fingerprint import file_state, fingerprint
from medosjepa.video.frames import Source, UnreadableSource
from medosjepa.video.images import ImageSequence
from medosjepa.video.viewing import Viewing

_SEEN = ".seen"  # a cache that saves reading a source again; any entry may be missing or unreadable
_CURRENT = ".current"  # the suffix of an entry which says that a copy is not outdated
_SOURCES_AT_ONCE = 256  # queued for the threads at a time
# A copy's cost in CPU-seconds and in bytes, as measured on H.264 recordings of operations.
_SECONDS_A_VIDEO = 0.03  # whatever its length
_SECONDS_A_SOURCE_PIXEL = 2.6e-9
_SECONDS_A_COPY_PIXEL = 3e-8
_BYTES_A_COPY_PIXEL = 0.06
_MAX_GROWTH = 10  # of a copy over its source, so that one wrong header cannot refuse an archive


@dataclass(slots=True)
class Job:
    """A source, and the copy that is wanted of it."""

    source: Source
    fingerprint: str
    edits: Edits
    header: Header | None = None  # it is read only if the copy has to be made

    @property
    def key(self) -> str:
        """What the names of all this source's copies start with."""
        # A frame folder's times depend on the rate that the user gives, so each rate has its own.
        is_folder = isinstance(self.source, ImageSequence)
        return self.fingerprint + (f"-{self.source.frame_rate():g}fps" if is_folder else "")

    @property
    def name(self) -> str:
        """The name of the copy's folder."""
        return self.key + self.edits.suffix()

    @property
    def frames(self) -> float:
        """About how many frames are read."""
        assert self.header is not None
        seconds = sum(end - start for start, end in self.edits.spans) or self.header.seconds
        return self.header.frames * seconds / self.header.seconds

    def cost(self) -> tuple[float, float]:
        """Roughly the CPU-seconds that making the copy takes, and its bytes."""
        assert self.header is not None
        width, height = self.header.size
        copy_width, copy_height = copy_size(self.header.size)
        pixels = self.frames * copy_width * copy_height
        decoding = self.frames * width * height * _SECONDS_A_SOURCE_PIXEL
        seconds = _SECONDS_A_VIDEO + decoding + pixels * _SECONDS_A_COPY_PIXEL
        return seconds, min(pixels * _BYTES_A_COPY_PIXEL, _MAX_GROWTH * self.header.file_bytes)


Item = TypeVar("Item", Source, Job)


class Plan:
    """The copies that are wanted in the folder `root`.

    Args:
        edits: those of every source.
        exclusions: more of them, by source name.
        lenders: other prepared folders, whose copies are taken over in place of making them again.

    Attributes:
        jobs: one for each different source, in the order of `sources`.
        duplicates: for the name of each source that repeats another, the other's.
        excluded: the sources that are left out whole, after `drop_excluded`.
        failures: by source name, why it cannot be copied.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        root: Path,
        edits: Edits,
        exclusions: Mapping[str, Sequence[Exclusion]],
        lenders: Sequence[Path],
        cores: int,
        observer: Observer,
    ) -> None:
        self.root = root
        self.lenders = lenders
        self.cores = cores
        self._observer = observer
        self.jobs: list[Job] = []
        self.duplicates: dict[str, str] = {}
        self.excluded: list[Job] = []
        self.failures: dict[str, UnreadableSource] = {}
        hashes: dict[str, str] = {}

        def identify(source: Source) -> None:
            hashes[source.name] = self._fingerprint(source)

        self.for_each("Looking for copies", sources, identify)
        self._twins: dict[str, list[Source]] = defaultdict(list)
        for source in sources:
            if source.name in hashes:
                self._twins[hashes[source.name]].append(source)
        for source_hash, same in self._twins.items():
            # What is excluded from a video is excluded from its duplicates, whichever was named.
            stretches = tuple(each for twin in same for each in exclusions.get(twin.name, ()))
            own = replace(edits, exclusions=stretches) if stretches else edits
            original, *others = sorted(same, key=_is_link)
            self.jobs.append(Job(original, source_hash, own))
            self.duplicates |= {other.name: original.name for other in others}

    def drop_excluded(self) -> None:
        """Move the sources that are left out whole, with their duplicates, to `excluded`."""
        whole = [job for job in self.jobs if any(each.is_whole for each in job.edits.exclusions)]
        for job in whole:
            self.excluded += (replace(job, source=twin) for twin in self._twins[job.fingerprint])
        gone = {job.source.name for job in self.excluded}
        self.jobs = [job for job in self.jobs if job.source.name not in gone]
        self.duplicates = {name: of for name, of in self.duplicates.items() if name not in gone}

    def pending(self) -> list[Job]:
        """The jobs whose copies have to be made, with their headers. Some may fail here."""
        lent = {name: folder / name for folder in self.lenders for name in copy_names(folder)}
        present = set(copy_names(self.root))

        def examine(job: Job) -> None:
            if job.name in present and _is_outdated(self.root / job.name, job.source):
                delete_copy(self.root / job.name)
            if not (self.root / _SEEN / f"{job.name}{_CURRENT}").exists():
                self._write_cache(f"{job.name}{_CURRENT}", "")
            if (self.root / job.name).is_dir():
                return
            if job.name in lent and not _is_outdated(lent[job.name], job.source):
                self._take_over(lent[job.name])
            else:
                self.refuse_if_known_empty(job)
                job.header = job.header or read_header(job.source)

        self.for_each("Reading headers", self.usable(), examine)
        present = set(copy_names(self.root))  # with those that were taken over
        return [job for job in self.usable() if job.name not in present]

    def read_headers(self) -> None:
        """Give every job its header, if its source has one."""

        def examine(job: Job) -> None:
            job.header = read_header(job.source)

        unread = [job for job in self.usable() if job.header is None]
        self.for_each("Reading headers", unread, examine)

    def sources(self) -> dict[str, Source]:
        """Every source by its fingerprint, also those that are excluded or unreadable."""
        return {job.fingerprint: job.source for job in (*self.excluded, *self.jobs)}

    def usable(self) -> list[Job]:
        """The jobs that have not failed so far."""
        return [job for job in self.jobs if job.source.name not in self.failures]

    def would_hold_a_frame(self, job: Job) -> bool:
        """Whether the job would give a copy. This reads no more than the first usable frame."""
        with suppress(UnreadableSource):
            self.refuse_if_known_empty(job)
            return has_usable_frame(job.source, job.edits)
        return False

    def remember_empty(self, job: Job, error: NothingToCopy) -> None:
        """Record that a source is all blank or excluded, so that it is not read again."""
        self._write_cache(f"{job.name}.empty", json.dumps(error.counts))

    def _fingerprint(self, source: Source) -> str:
        state = file_state(source)
        with suppress(OSError, ValueError):
            if (known := (self.root / _SEEN / state).read_text(encoding="ascii")).isalnum():
                return known
        source_hash = fingerprint(source)
        self._write_cache(state, source_hash)
        return source_hash

    def refuse_if_known_empty(self, job: Job) -> None:
        with suppress(OSError, ValueError, TypeError):
            counts = json.loads((self.root / _SEEN / f"{job.name}.empty").read_bytes())
            raise NothingToCopy(job.source.name, *counts)

    def _write_cache(self, name: str, text: str) -> None:
        with suppress(OSError, UserError):  # the folder may be another user's
            make_folder(self.root / _SEEN)
            (self.root / _SEEN / name).write_text(text, encoding="ascii")
            share(self.root / _SEEN / name)

    def _take_over(self, copy: Path) -> None:
        def fill(partial: Path) -> None:
            for file in copy.iterdir():
                try:
                    os.link(file, partial / file.name)  # it takes no space
                except OSError:  # the disk has no hard links, or the file is another user's
                    shutil.copyfile(file, partial / file.name)
            mark_prepared_folder(self.root)

        ensure_folder(self.root / copy.name, fill, self._observer.note)

    def for_each(self, task: str, items: Sequence[Item], work: Callable[[Item], None]) -> None:
        """Do the work in threads, and record the sources that it finds unreadable."""

        def attempt(item: Item) -> None:
            try:
                work(item)
            except UnreadableSource as error:
                source = item.source if isinstance(item, Job) else item
                self.failures[source.name] = without_frames(error)

        with ThreadPoolExecutor(self.cores) as executor:
            for start in range(0, len(items), _SOURCES_AT_ONCE):
                self._observer.progress(task, start, len(items), f"{start} of {len(items)} videos")
                list(executor.map(attempt, items[start : start + _SOURCES_AT_ONCE]))


def seen_fingerprints(root: Path) -> set[str]:
    """The fingerprints of all the sources that were given to `prepare` for this folder."""
    seen = set()
    for entry in (root / _SEEN).glob("*"):
        with suppress(OSError, ValueError):
            seen.add(entry.read_text(encoding="ascii"))
    return seen


def _is_outdated(copy: Path, source: Source) -> bool:
    """Whether an earlier release made the copy with other times or another track than a player's.

    Its exclusions would have missed their frames, and so would those read off its review page.
    """
    if (copy.parent / _SEEN / f"{copy.name}{_CURRENT}").exists():
        return False
    # Its first frames may be left out, so the time at which it began has to be added.
    times = [0, *PreparedCopy(copy).table()["time"]]
    return had_other_times(source, times) or source.viewed(Viewing("plain")).picture.track > 0


def without_frames(error: UnreadableSource) -> UnreadableSource:
    """The error without its tracebacks, which would keep a decoder and its pictures in memory."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


def _is_link(source: Source) -> tuple[bool, bool]:
    """A sort key that puts a file before the links to it or to its folder."""
    path = source.files[0]
    return path.is_symlink(), path.resolve() != path.absolute()
