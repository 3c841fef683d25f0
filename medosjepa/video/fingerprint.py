"""Hashes and IDs that identify a recording without its file name, which may name a patient."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from medosjepa.video.frames import NoVideo, Source, UnreadableSource
from medosjepa.video.images import ImageSequence

_NUM_BLOCKS = 16  # a fingerprint reads this many blocks, evenly spread over the source
_BLOCK_BYTES = 64 * 1024


def fingerprint(source: Source) -> str:
    """A content hash of the source, which survives renaming and moving.

    It covers the file sizes, sampled blocks of the content, and a frame folder's frame numbers. So
    it misses an edit that keeps the size and touches none of the blocks.
    """
    digest = hashlib.sha256()
    with _reporting_os_errors(source):
        sizes = [path.stat().st_size for path in source.files]
        digest.update(repr(sizes).encode())
        if isinstance(source, ImageSequence):
            digest.update(repr(source.numbers).encode())
        if isinstance(source, NoVideo):
            digest.update(ascii(source.part).encode())
        for block in range(_NUM_BLOCKS):
            fraction = block / (_NUM_BLOCKS - 1)
            # The same fraction picks the file, and the position within that file.
            index = round(fraction * (len(sizes) - 1))
            with source.files[index].open("rb") as file:
                file.seek(int(fraction * max(sizes[index] - _BLOCK_BYTES, 0)))
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:24]


def file_state(source: Source) -> str:
    """A hash of the files' paths and metadata, which shows a change without reading them.

    It includes the inode and the times, so nobody can confirm a guessed file name by hashing it.
    """
    digest = hashlib.sha256()
    with _reporting_os_errors(source):
        for path in source.files:
            stat = path.stat()
            state = (
                str(path.absolute()),
                stat.st_ino,
                stat.st_size,
                stat.st_mtime_ns,
                stat.st_ctime_ns,
            )
            digest.update(ascii(state).encode())
    return digest.hexdigest()[:24]


@contextmanager
def _reporting_os_errors(source: Source) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = str(error.strerror).lower()
        raise UnreadableSource(source.name, reason, "Check its permissions.") from error


def public_id(name: str) -> str | None:
    """The ID of the public dataset's recording that a file is named after, or None.

    Unlike a fingerprint, it survives re-encoding. Cholec80's video06 and CholecT50's VID06 show the
    same operation, so both give "cholec:6".
    """
    stem = Path(name).stem
    if match := re.match(r"(?:video|vid)([0-9]{2,3})(?![0-9])", stem, re.IGNORECASE):
        return f"cholec:{int(match[1])}"
    jigsaws_trial = r"(?:suturing|knot_tying|needle_passing)_[b-i][0-9]{3}"
    if match := re.match(jigsaws_trial, stem, re.IGNORECASE):
        return f"jigsaws:{match[0].lower()}"
    return None
