"""The guard on a command's outputs: a result may replace an earlier result, and nothing else.

Some results are made to be edited, such as a table or labels. A hidden file in their folder lists
the hash of each that was written there. A file whose hash is not listed was edited, or is not ours.
"""

import codecs
import hashlib
import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from medosjepa.core.errors import UserError
from medosjepa.core.storage.files import (
    cannot_write,
    check_writable,
    file_hash,
    make_folder,
    write_atomically,
)

_HASHES_FILE = ".medosjepa-written"


@dataclass(frozen=True)
class Guard:
    """Which existing files one kind of result may replace."""

    may_replace: Callable[[Path], bool]
    refusal: str  # the cause and the remedy, to follow the file's name
    suffix: str = ""  # only outputs with this suffix are guarded; by default all are


def check_outputs(
    outputs: Iterable[Path | None],
    inputs: list[Path],
    note: Callable[[str], None],
    *guards: Guard,
) -> None:
    """Refuse outputs that cannot be written, or would replace each other or a user's file.

    Args:
        outputs: The files to be written. None stands for an output that was not asked for.
        inputs: The paths that the command reads.
        note: Receives a message for each existing file that will be replaced.
        guards: An existing output must pass all that apply to it.
    """
    paths = [path for path in outputs if path is not None]
    for first, second in itertools.combinations(paths, 2):
        if first.resolve() == second.resolve():
            raise UserError(f"Two outputs would both be {first}. Give each its own name.")
    for path in paths:
        check_writable(path.parent)
        try:
            if path.is_dir():
                raise UserError(f"{path} is a folder. Give the name of a file to write.")
        except OSError as error:  # such as a name that is too long
            raise cannot_write(path, error) from error
    existing = [path for path in paths if path.exists()]
    for output in existing:
        if any(path.exists() and output.samefile(path) for path in inputs):
            raise UserError(f"{output} is one of the inputs. Choose another name to write to.")
        for guard in guards:
            if output.name.lower().endswith(guard.suffix) and not guard.may_replace(output):
                raise UserError(f"{output} {guard.refusal}")
    for output in filter(Path.is_file, existing):
        note(f"{output} exists, and is replaced if this succeeds.")


def csv_guard(header: str, content: str) -> Guard:
    """Lets a CSV file be replaced only if it is empty, or its first line matches `header`.

    Args:
        header: A regular expression.
        content: What such a file holds, as in "tracks".
    """

    def has_header(path: Path) -> bool:
        if not path.stat().st_size:
            return True
        with path.open("rb") as file:
            first_line = file.readline(10_000).removeprefix(codecs.BOM_UTF8)
        return bool(re.fullmatch(header.encode(), first_line.rstrip()))

    return Guard(has_header, f"exists, and holds no {content}. Choose another name.", ".csv")


def is_unedited(path: Path) -> bool:
    """Whether `path` is a file that is still exactly as `write_editable` wrote it."""
    hashes = path.with_name(_HASHES_FILE)
    return path.is_file() and hashes.is_file() and file_hash(path).encode() in hashes.read_bytes()


UNEDITED = Guard(
    is_unedited, "was edited, or medosjepa did not write it. Move it away, or choose another --out."
)


def write_editable(path: Path, content: bytes, warn: Callable[[str], None]) -> None:
    """Write a file that people may edit. If they have, it is kept, with a warning.

    To refuse before any work is done, give `UNEDITED` to `check_outputs`.
    """
    content_hash = hashlib.sha256(content).hexdigest()
    if path.exists() and not is_unedited(path):
        if not (path.is_file() and file_hash(path) == content_hash):
            warn(
                f"{path} was edited, or medosjepa did not write it, so it is kept as it is. Move "
                "it away to get a new one."
            )
        return
    make_folder(path.parent)
    try:
        # The hash goes first, so that a command that is killed leaves no file that looks edited.
        with path.with_name(_HASHES_FILE).open("a", encoding="ascii") as hashes:
            hashes.write(content_hash + "\n")
    except OSError as error:
        raise cannot_write(path, error) from error
    write_atomically(path, content)
