"""Formatting names, counts and times for messages."""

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


def first_line(error: Exception) -> str:
    """An error's cause for a message. A compiler's or a driver's goes on for pages."""
    return (str(error).strip() or repr(error)).splitlines()[0]


def counted(count: int, noun: str) -> str:
    """Such as "1 step" or "3 steps", for a `noun` whose plural adds an s."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def rough_duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} seconds"


def clock_text(seconds: float) -> str:
    """A time as m:ss or, from an hour on, as h:mm:ss."""
    minutes, rest = divmod(int(seconds + 2e-3), 60)  # files round times, so 4.999 s shows as 0:05
    if minutes < 60:
        return f"{minutes}:{rest:02d}"
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"
