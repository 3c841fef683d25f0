"""Looking around a command's paths for signs that its videos were masked or excluded."""

import csv
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from medosjepa.archive.edits import Exclusion, redaction_of
from medosjepa.archive.hidden import Hidden, folders_records
from medosjepa.archive.store import copy_names, fingerprint_in
from medosjepa.core.constants import PREPARED_MARKER, RUN_MARKER
from medosjepa.core.errors import UserError
from medosjepa.core.storage.shared_cache import cache_root
from medosjepa.datasets.readers.exclusions import SourceNames
from medosjepa.preparing.plan import seen_fingerprints
from medosjepa.preparing.remembering import Traces
from medosjepa.video.frames import Source
from medosjepa.video.source_reading import fingerprints

EXCLUDED_BEFORE = "excluded before"  # in a review's exclude file, the note on the user's own rows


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
    if unrecorded and (rows := list(_listed_as_excluded(folders))):
        names = SourceNames(sources, paths)
        listed = fingerprints(source for row in rows for source in names.find(row))
        whole = Hidden((Exclusion(),))
        for folder in unrecorded if listed else ():
            left_out = seen_fingerprints(folder) - set(map(fingerprint_in, copy_names(folder)))
            for video in listed & left_out:
                traces.setdefault(video, {})[whole.redaction] = whole
    return traces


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
