"""Finding the videos that show one patient, from a column of their labels and from their names."""

import re
from collections.abc import Iterable, Iterator

from medosjepa.core.keys import class_key
from medosjepa.datasets.episode import Episode
from medosjepa.datasets.tables.table import Table

Mark = tuple[str, ...]  # an identifier; videos that share one are of the same patient

_ID = r"(?:id|no|nr|num|number|code|name|key)"
# By what they hold, the headings of columns. A patient may have several cases, so it comes first.
_HEADINGS = {
    "patient": rf"(?:patient|animal){_ID}?|(?:pat|pt|subject){_ID}|pid|mrn",
    "case": rf"case{_ID}?|(?:operation|surgery|procedure|op)(?:id|no|nr|num|number)",
}
# These may also hold a kind of operation or a topic, so they count only if every cell has a digit.
_IF_NUMBERED = {"subject": "patient", "operation": "case", "surgery": "case"}
# Cells that identify nobody: a kind of subject or of case, or a placeholder.
_NO_ONE = re.compile(
    r"|unknown|none|anon(ym(ous|i[sz]ed)?)?|human|(fe)?male|adult|child|cadaver|phantom|pig|porcine"
    r"|swine|sheep|ovine|bovine|dog|canine|rabbit|rat|mouse|chicken|elective|emergency|urgent"
    r"|acute|routine|normal|control|easy|simple|difficult|complex"
)
# The first group of each is what the paths of one patient's videos have in common.
_NAMES = [
    r"(.*[^\W_])[\W_]*(?<![a-z])(?:part|chapter)[\W_]*(?:[0-9]+|(?<![a-z])[a-z])[^0-9a-z/]*",
    # These words are weaker evidence, so a number must precede them. "pt01" is a patient.
    r"(.*[0-9])[-_. (]*(?:(?:part|clip|seg|segment|cam|camera)[-_. ]*[0-9]|pt[1-9]$)[^/]*",
    # A long number followed by another, as in case_2024_01, is not a case number.
    r"(.*?(?<![a-z])(?:case|patient|op|operation|surgery)[-_. #]*"
    r"(?:[0-9]{1,3}|[0-9]+(?![-_. ][0-9])))(?![0-9]).*",
]


def heading_kind(name: str) -> str | None:
    """Whether a column of this name holds each row's "patient", its "case" or neither."""
    word = name.replace("_", "")
    return next((kind for kind, pattern in _HEADINGS.items() if re.fullmatch(pattern, word)), None)


def patient_columns(table: Table) -> dict[str, str]:
    """The kind of each column that tells patients apart, by its name. Cases come last."""
    kinds = {name: kind for name in table.columns if (kind := heading_kind(name))}
    for name in (name for name in _IF_NUMBERED if name in table.columns):
        is_actor = name == "subject" and "behavior" in table.columns  # in BORIS, whoever acts
        if not is_actor and all(re.search("[0-9]", cell) for cell in table.values(name)):
            kinds[name] = _IF_NUMBERED[name]
    filled = [(name, kind) for name, kind in kinds.items() if any(table.columns[name])]
    return dict(sorted(filled, key=lambda item: item[1] == "case"))


def fill_down(table: Table, name: str) -> None:
    """Fills empty cells from above, if the column names each patient only in their first row."""
    named = list(filter(None, table.columns[name]))
    if len(named) == len(set(named)):
        last = ""
        table.columns[name] = [last := cell or last for cell in table.columns[name]]


def column_marks(table: Table, kinds: dict[str, str]) -> set[Mark]:
    """The marks in one video's rows, from the columns that `kinds` calls "patient" or "case"."""
    marks = {(kind, *_words(cell)) for name, kind in kinds.items() for cell in table.values(name)}
    marks = {mark for mark in marks if not _NO_ONE.fullmatch(" ".join(mark[1:]))}
    # Cases may be numbered anew for each patient, so they count only where no patient is named.
    return {mark for mark in marks if mark[0] == "patient"} or marks


def name_marks(name: str, path: str, pattern: str | None = None) -> Iterator[Mark]:
    """The marks in a video's name, and in its path within the dataset, without the suffix.

    Args:
        pattern: A public set's own way to name parts, as in `_NAMES`.
    """
    patterns = [pattern] if pattern else _NAMES
    for text in (name.casefold(), path.casefold()):
        yield ("name", text)  # op1_part2 goes on from op1
        for match in filter(None, (re.fullmatch(each, text) for each in patterns)):
            yield ("name", match[1])


def first_sharing(marks: Iterable[set[Mark]]) -> list[int]:
    """For each video's marks, the index of the first video that shares one, transitively."""
    earlier: list[int] = []  # an earlier video of the same patient, or itself

    def first(index: int) -> int:
        while earlier[index] != index:
            index = earlier[index]
        return index

    holders: dict[Mark, int] = {}
    for index, own in enumerate(marks):
        earlier.append(index)
        for mark in own:
            low, high = sorted([first(holders.setdefault(mark, index)), first(index)])
            earlier[high] = low
    return [first(index) for index in range(len(earlier))]


def join_patients(episodes: list[Episode], marks: Iterable[set[Mark]]) -> None:
    """Sets each episode's `patient`, from each one's marks."""
    for episode, first in zip(episodes, first_sharing(marks), strict=True):
        episode.patient = episodes[first].name


def _words(text: str) -> tuple[str, ...]:
    """A name without its letter case, punctuation and leading zeros."""
    return tuple(word.lstrip("0") or "0" for word in re.findall(r"[^\W\d_]+|\d+", class_key(text)))
