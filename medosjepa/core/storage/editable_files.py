"""Writing results that people go on to edit, such as a table or labels, without losing an edit.

A hidden file in the folder lists the hash of everything that was written there. A file whose hash
is not listed was edited, or is someone else's.
"""

import hashlib
from pathlib import Path

from medosjepa.core.storage.files import cannot_write, make_folder, write_atomically

_HASHES_FILE = ".medosjepa-written"


def is_replaceable(path: Path) -> bool:
    """Whether `path` is absent, or still exactly as `write_editable` wrote it."""
    hashes = path.with_name(_HASHES_FILE)
    if not (path.is_file() and hashes.is_file()):
        return not path.exists()
    return file_hash(path).encode() in hashes.read_bytes()


def write_editable(path: Path, content: bytes) -> None:
    """Write a file atomically, so that `is_replaceable` can tell later whether it has changed."""
    make_folder(path.parent)
    try:
        # The hash goes first, so that a command that is killed leaves no file that looks edited.
        with path.with_name(_HASHES_FILE).open("a", encoding="ascii") as hashes:
            hashes.write(hashlib.sha256(content).hexdigest() + "\n")
    except OSError as error:
        raise cannot_write(path, error) from error
    write_atomically(path, content)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
