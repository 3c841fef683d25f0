"""Recognising a log of starts and stops, which must not be read as a list of changes."""

import re
from collections import Counter, defaultdict
from itertools import pairwise

from medosjepa.core.errors import UserError
from medosjepa.core.keys import class_key
from medosjepa.datasets.episode import Warn
from medosjepa.datasets.tables.headings import EDGES, PLAIN_EDGES
from medosjepa.datasets.tables.table import Table

_MAX_NAME = 500  # characters
_WORD = "|".join([*PLAIN_EDGES, "on", "off", "in", "out"])
_GAP = r"\s_:.,/()\[\]-"
_EVENTS = (
    re.compile(rf"(?i)[(\[]?(?P<edge>{_WORD})[{_GAP}]+(?:of[ _](?:the[ _])?)?(?P<name>.+)"),
    re.compile(rf"(?i)(?P<name>.*[^\s_:.,/(\[-])[\s_:.,/(\[-]+(?P<edge>{_WORD})[)\].]?"),
    re.compile(r"(?P<name>.*\w)(?P<edge>Start|Begin|Stop|End)"),
)


def split_events(table: Table, name: str, is_only_label: bool, warn: Warn) -> str | None:
    """Splits labels such as "dissect start". Returns a new column of statuses, if it does.

    The few rows without such a word are points in time.
    """
    cells = table.columns[name]
    counts = Counter(filter(None, cells))
    readings = {cell: _readings(cell) for cell in counts}
    seen = {(class_key(label), EDGES[word]) for each in readings.values() for label, word in each}
    paired = {key for key, edge in seen if edge == "start" and (key, "stop") in seen}
    # "End to end suture start" has two readings, and its partner shows which is meant.
    events = {
        cell: max(each, key=lambda event: class_key(event[0]) in paired)
        for cell, each in readings.items()
        if each
    }
    partners = [cell for cell, (label, _) in events.items() if class_key(label) in paired]
    plain = [cell for cell, (_, word) in events.items() if word in PLAIN_EDGES]
    has_both = len({EDGES[events[cell][1]] for cell in plain}) == 2
    is_log = (
        (has_both and len(plain) == len(counts))
        or (has_both and partners and 2 * sum(counts[cell] for cell in plain) > counts.total())
        # "Camera in" and "camera out" alone may be two classes.
        or (len(paired) > 1 and len(partners) == len(counts))
    )
    if not (is_log and is_only_label):
        if partners:
            problem = (
                f"'{partners[0]}' and '{partners[1]}' in {table.path} may start and stop one "
                "label. If so, write its row as start, end and label. If they are classes, each "
                "until the next row, give --columns end=."
            )
            if partners[0] in plain:
                raise UserError(problem)
            warn(f"{problem} They are read as classes.")
        # A row that says only "end" stops the label before it.
        stops = {cell for cell in counts if PLAIN_EDGES.get(cell.casefold()) == "stop"}
        table.columns[name] = ["" if cell in stops else cell for cell in cells]
        return None
    split = [events.get(cell, (cell, "point")) for cell in cells]
    table.columns[name] = [label for label, _ in split]
    table.columns[f"status of {name}"] = [word for _, word in split]
    return f"status of {name}"


def _readings(cell: str) -> list[tuple[str, str]]:
    """Each way to read a cell as a label and a word for its start or stop."""
    matches = filter(None, (pattern.fullmatch(cell[:_MAX_NAME]) for pattern in _EVENTS))
    return [(m["name"], m["edge"].casefold()) for m in matches if m["edge"].casefold() in EDGES]


def alternating_words(table: Table, name: str, labels: str) -> tuple[str, str] | None:
    """The two words in a column, if most rows of each label have the one and then the other."""
    words = [EDGES.get(cell.casefold(), cell.casefold()) for cell in table.columns[name]]
    kinds = tuple(dict.fromkeys(filter(None, words)))
    if {"start", "stop"} <= {*kinds}:
        kinds = ("start", "stop")
    if len(kinds) != 2:
        return None
    by_label = defaultdict(list)
    for label, word in zip(table.columns[labels], words, strict=True):
        by_label[label.casefold()].append(word)
    pairs = sum(list(pairwise(each)).count(kinds) for each in by_label.values())
    return kinds if 3 * pairs >= len(words) else None
