"""Which recordings show one patient, and which are the parts of one case, from their names.

A prepared folder holds no names, so it keeps the result by the recordings' fingerprints.
"""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from medosjepa.core.errors import UserError
from medosjepa.core.storage.files import write_atomically
from medosjepa.core.storage.shared_cache import share
from medosjepa.datasets.readers.pairing import stem_of
from medosjepa.datasets.readers.patients import first_sharing, name_marks
from medosjepa.video.frames import Source

CASES_FILE = ".cases.json"
# A name that ends in a counter, such as case07_2 or smith_part_b: its stem, then the counter.
_COUNTED = re.compile(r"(.*?)[\W_]*((?<![0-9])[0-9]{1,4}|(?<![a-z])[a-z])[\W_]*")
_PART_WORD = re.compile(r"(.*?)[\W_]*(?<![a-z])(?:part|chapter|pt)")
# After these words a counter numbers views or operations, which do not follow on from each other.
_NOT_A_PART = re.compile(
    r".*(?<![a-z])(?:cam|camera|ch|channel|view|scope|case|patient|op|operation|surgery|day|trial)"
)


@dataclass(frozen=True)
class Case:
    """A recording's place among others. Each name is the fingerprint of one of the recordings."""

    patient: str
    timeline: str  # shared by recordings that follow on from each other
    part: int = 1  # the number in its name, which orders them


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
    patients = first_sharing([set(name_marks(name, name)) for name in names])
    timelines: dict[tuple[int, str], dict[str, int]] = defaultdict(dict)
    for fingerprint, name, patient in zip(hashes, names, patients, strict=True):
        stem, part = _stem_and_part(name)
        timelines[patient, stem][fingerprint] = part
    joined = {patient for index, patient in enumerate(patients) if index != patient}
    said_to_be_parts = {
        each for each, name in zip(hashes, names, strict=True) if _says_it_is_a_part(name)
    }
    cases = {}
    for (patient, _), parts in timelines.items():
        for fingerprint, part in parts.items():
            is_part = len(parts) > 1 or fingerprint in said_to_be_parts
            if is_part or patient in joined:
                cases[fingerprint] = Case(hashes[patient], min(parts), part if is_part else 1)
    return cases


def _stem_and_part(name: str) -> tuple[str, int]:
    """What a name shares with its other parts', and its number. Without one, it is the first."""
    counted = _COUNTED.fullmatch(name)
    if not counted or _NOT_A_PART.fullmatch(counted[1]):
        return name, 1
    stem, counter = counted.groups()
    if named := _PART_WORD.fullmatch(stem):
        stem = named[1]
    return stem, int(counter) if counter.isdigit() else ord(counter) - ord("a") + 1


def _says_it_is_a_part(name: str) -> bool:
    counted = _COUNTED.fullmatch(name)
    # By itself, pt07 is a patient.
    return bool(counted and _PART_WORD.fullmatch(counted[1]) and not counted[1].endswith("pt"))


def stored_cases(folder: Path) -> Cases:
    """The cases of a prepared folder. One from an earlier release has none."""
    path = folder / CASES_FILE
    try:
        return _STORED.validate_json(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is damaged. Delete it, and prepare the videos again.") from error


def store_cases(folder: Path, cases: Cases) -> None:
    """Add to those of a prepared folder, unless it is another user's."""
    known = stored_cases(folder)
    if known | cases != known:
        with suppress(UserError):
            write_atomically(folder / CASES_FILE, _STORED.dump_json(known | cases))
            share(folder / CASES_FILE)
