"""Keeping absolute paths out of reports. People pass reports on, and a folder may name a person."""

import os
import re

# An absolute path's root, and then its folders up to any space. It begins a word, so that "in/out",
# "+/- 2" and a URL are none.
_ABSOLUTE = re.compile(
    r"""(?<![^\s"'(\[=,:])(?:/|[A-Za-z]:[\\/]|\\\\)(?=[^\s/])(?P<folders>\S*[\\/](?=\S))?"""
)
_SEPARATOR = re.compile(r"[\\/](?=\S)")
_MAX_PATH = 4096  # characters


def without_folders(text: str) -> str:
    """`text` with each absolute path cut down to its last name."""
    kept = []
    position = 0
    while found := _ABSOLUTE.search(text, position):
        start = found.start()
        end = found.end() if found["folders"] else start
        # A folder's name may have spaces, so only the disk can tell where the path ends.
        for separator in _SEPARATOR.finditer(text, found.end(), start + _MAX_PATH):
            if os.path.isdir(text[start : separator.end()]):  # noqa: PTH112, as Path raises on long text
                end = separator.end()
        kept.append(text[position:start] if end > start else text[position : found.end()])
        position = max(end, found.end())
    return "".join(kept) + text[position:]
