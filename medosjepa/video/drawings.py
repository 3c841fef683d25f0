"""The mark on the videos and images that medosjepa draws, such as flow and overlays.

People leave these beside their recordings, where they must not be taken for footage. The mark is a
comment inside the file, so it survives renaming and copying.
"""

import os
import struct
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from medosjepa.core.storage.outputs import Guard

DRAWN_COMMENT = "Drawn by medosjepa"
_MARK = DRAWN_COMMENT.encode()
_SEARCHED_BYTES = 512  # at the start of an image, and at the end of an MP4's index
_PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk, which must come first
_MAX_BOXES = 8  # an MP4 of ours has four at its top level


def marked_as_drawn(image: bytes) -> bytes:
    """The content of a PNG or JPEG file with the mark added. Other formats stay as they are."""
    if image.startswith(b"\x89PNG"):
        chunk = b"tEXtComment\0" + _MARK
        framed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        return image[:_PNG_HEADER_BYTES] + framed + image[_PNG_HEADER_BYTES:]
    if image.startswith(b"\xff\xd8"):
        end = 4 + int.from_bytes(image[4:6])  # of the JFIF segment, which must come first
        return image[:end] + b"\xff\xfe" + struct.pack(">H", len(_MARK) + 2) + _MARK + image[end:]
    return image


def is_drawn(path: Path) -> bool:
    """Whether a file has the mark. It reads a few hundred bytes, since archives have many files."""
    suffix = path.suffix.lower()
    if suffix in (".mp4", ".png", ".jpg", ".jpeg") and path.is_file():
        with suppress(OSError), path.open("rb") as file:  # its reader reports an unreadable file
            return _MARK in (
                _end_of_index(file) if suffix == ".mp4" else file.read(_SEARCHED_BYTES)
            )
    return False


# For `check_outputs`: a drawing may replace an earlier drawing or an empty file, never a recording.
DRAWING = Guard(
    lambda path: not path.stat().st_size or is_drawn(path),
    "exists, and medosjepa did not draw it. Choose another name.",
)
DRAWN_VIDEO = replace(DRAWING, suffix=".mp4")


def _end_of_index(file: BinaryIO) -> bytes:
    """The last bytes of an MP4's moov box, where FFmpeg puts the comment, or none."""
    for _ in range(_MAX_BOXES):
        header = file.read(16)
        size = int.from_bytes(header[:4])
        if size == 1:  # a box of over 4 GB gives its size after its name
            size = int.from_bytes(header[8:])
        if not 8 <= size < 2**60:
            break
        file.seek(size - len(header), os.SEEK_CUR)
        if header[4:8] == b"moov":
            file.seek(-min(size, _SEARCHED_BYTES), os.SEEK_CUR)
            return file.read(min(size, _SEARCHED_BYTES))
    return b""
