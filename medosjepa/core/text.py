"""Names from users' files, made fit to be shown."""

import re

# Control characters, the bytes of a file name that is not UTF-8, and two non-characters.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(name: str) -> str:
    """`name` on one line, without the characters that XML forbids or that a terminal obeys."""
    return _UNPRINTABLE.sub(lambda match: " " if match[0].isspace() else "\ufffd", name)
