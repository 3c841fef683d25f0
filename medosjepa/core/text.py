"""Names from users' files, counts and lengths of time, made fit to be shown."""

import re
from collections.abc import Sequence

# Control characters, the bytes of a file name that is not UTF-8, and two non-characters.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(name: str) -> str:
    """`name` on one line, without the characters that XML forbids or that a terminal obeys."""
    return _UNPRINTABLE.sub(lambda match: " " if match[0].isspace() else "\ufffd", name)


def first_few(names: Sequence[object]) -> str:
    """A list for a message, cut off after five."""
    return ", ".join(map(str, names[:5])) + (" and more" if len(names) > 5 else "")


def counted(count: int, noun: str) -> str:
    """Such as "1 step" or "3 steps", for a `noun` whose plural adds an s."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def rough_duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} seconds"
