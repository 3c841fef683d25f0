"""Which recordings show one patient, and which are the parts of one case, from their names.

A prepared folder holds no names, so it keeps the result by the recordings' fingerprints.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from medosjepa.core.errors import UserError
from medosjepa.core.storage.files import write_atomically
from medosjepa.core.storage.shared_cache import share
from medosjepa.datasets.readers.pairing import stem_of
from medosjepa.datasets.readers.patients import first_sharing, name_marks
from medosjepa.video.frames import Source

CASES_FILE = ".cases.json"
# Two ways to number parts. Each has the text before the counter, the counter, and the text after.
_CALLED_A_PART = re.compile(
    r"(.*?)[\W_]*(?<![a-z])(?:part|chapter)[\W_]*([0-9]{1,4}|[a-h](?![a-z]))"
    r"(?:[\W_]*of[\W_]*[0-9]+)?([^/]*)"
)
_ENDS_IN_A_COUNTER = re.compile(r"(.*?)[\W_]*((?<![0-9])[0-9]{1,4}|(?<![a-z])[a-h])([\W_]*)")
# After these words a counter numbers views or operations, which do not follow on from each other.
_NOT_A_PART = re.compile(
    r".*(?<![a-z])(?:cam|camera|ch|channel|view|scope|case|patient|op|operation|surgery|day|trial)"
)
# video_1, video_2 may be any videos. If so many names each count from 1, they count parts.
_MIN_RESTARTS = 3


@dataclass(frozen=True)
class Case:
    """A recording's place among others. Each name is the fingerprint of one of the recordings."""

    patient: str
    timeline: str  # shared by recordings that follow on from each other
    part: int = 1  # the number in its name, which orders them
    parts: int = 1  # how many were given, though some may be excluded or unreadable


class _Counted(NamedTuple):
    stem: str  # what a name shares with the others of its series
    number: int = 1
    is_called_a_part: bool = False


Cases = dict[str, Case]  # by fingerprint. A recording that stands alone has no entry
_STORED = TypeAdapter(Cases)


def cases_of(sources: Mapping[str, Source]) -> Cases:
    """The cases among these sources, which are by fingerprint."""
    if not sources:
        return {}
    hashes = sorted(sources)
    paths = [Path(os.path.normpath(stem_of(sources[each]).absolute())) for each in hashes]
    # The folders above all the sources, such as surgery2024/, say nothing of their patients.
    top = Path(os.path.commonpath([path.parent for path in paths]))
    names = [path.relative_to(top).as_posix().casefold() for path in paths]
    counted = _counted(names)
    marks = [set(name_marks(name, name)) for name in names]
    pairs = zip(names, counted, strict=True)
    restarts = {each.stem for name, each in pairs if each.number == 1 and each.stem != name}
    called_parts = {each.stem for each in counted if each.is_called_a_part}
    part_stems = called_parts | (restarts if len(restarts) >= _MIN_RESTARTS else set())
    for own, each in zip(marks, counted, strict=True):
        if each.stem in part_stems:
            own.add(("name", each.stem))
    patients = first_sharing(marks)

    timelines = defaultdict(list)  # the indices of each one's recordings
    for index, (patient, each) in enumerate(zip(patients, counted, strict=True)):
        timelines[patient, each.stem].append(index)
    sizes = Counter(patients)
    cases = {}
    for (patient, stem), members in timelines.items():
        for index in members:
            # By itself, case07_2 is a part, and video02 is not.
            is_part = len(members) > 1 or ("name", stem) in marks[index]
            number = counted[index].number if is_part else 1
            if sizes[patient] > 1 or number > 1:
                first = hashes[members[0]]
                cases[hashes[index]] = Case(hashes[patient], first, number, len(members))
    return cases


def _counted(names: list[str]) -> list[_Counted]:
    """Each name's series and number. One without a counter is a first part."""

    def read(name: str) -> _Counted:
        called = _CALLED_A_PART.fullmatch(name)
        match = called or _ENDS_IN_A_COUNTER.fullmatch(name)
        if not match or (not called and _NOT_A_PART.fullmatch(match[1])):
            return _Counted(name)
        before, counter, after = match.groups()
        number = int(counter) if counter.isdigit() else ord(counter) - ord("a") + 1
        return _Counted(before + after.strip(" _-.()[]"), number, bool(called))

    counted = list(map(read, names))
    stems = {each.stem for each in counted if each.is_called_a_part}
    # lap07 is where lap07_part2 goes on from, and not the seventh of a series.
    pairs = zip(names, counted, strict=True)
    return [_Counted(name) if name in stems else each for name, each in pairs]


def stored_cases(folder: Path) -> Cases:
    """The cases of a prepared folder. One from an earlier release has none."""
    path = folder / CASES_FILE
    try:
        return _STORED.validate_json(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is damaged. Delete it, and prepare the videos again.") from error


def store_cases(folder: Path, sources: Mapping[str, Source]) -> None:
    """Record the cases of these sources in a prepared folder, unless it is another user's.

    A patient's record is replaced only if all their recordings are among the sources.
    """
    known = stored_cases(folder)
    partly_given = {case.patient for each, case in known.items() if each not in sources}
    kept = {each: case for each, case in known.items() if case.patient in partly_given}
    cases = cases_of(sources) | kept
    if cases != known:
        with suppress(UserError):
            write_atomically(folder / CASES_FILE, _STORED.dump_json(cases))
            share(folder / CASES_FILE)
