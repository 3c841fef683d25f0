"""The file size that a container declares, which reveals a truncated file.

Unlike the declared duration, the size is exact, so it also shows a loss of a few bytes.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    import av

_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"
_MAX_EBML_HEADER_BYTES = 1024  # bounds the seek past a Matroska header whose size is damaged
_RIFF_HEADER_BYTES = 8  # an AVI's size field does not count the tag or itself
_RIFF_UNKNOWN_SIZE = 2**32 - 1


def declared_bytes(path: Path, container_format: str, stream: av.VideoStream) -> int:
    """The minimum size of the complete file, in bytes, or 0 if the container declares none.

    Args:
        container_format: FFmpeg's name for the demuxer. "mov" covers MP4, and "matroska" WebM.
    """
    if container_format == "mov":
        # The index gives the position of every packet, so the file must reach the last one's end.
        entries = stream.index_entries
        return entries[-1].pos + entries[-1].size if len(entries) else 0
    if container_format == "avi":
        return _avi_bytes(path)
    if container_format == "matroska":
        return _matroska_bytes(path)
    return 0


def _avi_bytes(path: Path) -> int:
    with path.open("rb") as file:
        file.seek(4)  # past the "RIFF" tag
        size = int.from_bytes(file.read(4), "little")
    return 0 if size == _RIFF_UNKNOWN_SIZE else _RIFF_HEADER_BYTES + size


def _matroska_bytes(path: Path) -> int:
    """The end of the Segment element, which follows the EBML header and holds all the streams."""
    with path.open("rb") as file:
        file.seek(4)  # past the ID of the EBML header
        header_size = _read_element_size(file)
        file.seek(min(header_size, _MAX_EBML_HEADER_BYTES), os.SEEK_CUR)
        if file.read(4) != _MATROSKA_SEGMENT_ID:
            return 0
        segment_size = _read_element_size(file)
        return file.tell() + segment_size if segment_size else 0


def _read_element_size(file: BinaryIO) -> int:
    """The size field of an EBML element, in bytes, or 0 if the size is unknown.

    The field is a variable-length integer: the leading zero bits of its first byte count the bytes
    that follow. A value of all ones means unknown.
    """
    first_byte = file.read(1)
    length = 9 - int.from_bytes(first_byte).bit_length()
    all_ones = (1 << 7 * length) - 1
    size = int.from_bytes(first_byte + file.read(length - 1)) & all_ones
    return 0 if size == all_ones else size
