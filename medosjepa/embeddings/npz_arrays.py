"""Reading the arrays of an .npz file a few rows at a time. `numpy.load` reads each one whole."""

import math
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

# What zipfile and numpy raise for a damaged file, or one that is not theirs.
DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    RuntimeError,
    ValueError,
    SyntaxError,
    TokenError,
)
BLOCK_BYTES = 4_000_000  # read at a time, which is small enough for the processor's cache
_ZIP_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and the extra field


@dataclass(frozen=True)
class DiskArray:
    """An array that lies in an open file, from `offset` bytes on."""

    file: IO[bytes]
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    is_fortran: bool = False  # as arrays that came through pandas often are

    def mapped(self, mode: Any = "r") -> np.ndarray:
        """The whole array, memory-mapped. What is read counts as memory until the map is gone."""
        order: Any = "F" if self.is_fortran else "C"
        return np.asarray(np.memmap(self.file, self.dtype, mode, self.offset, self.shape, order))

    def row(self, index: int) -> np.ndarray:
        return np.array(self.mapped()[index])

    def blocks(
        self, start: int = 0, stop: int | None = None, step: int = 1
    ) -> Iterator[np.ndarray]:
        """Copies of the rows `[start:stop:step]`, a block at a time."""
        stop = self.shape[0] if stop is None else stop
        row_bytes = self.dtype.itemsize * math.prod(self.shape[1:])
        span = max(BLOCK_BYTES // (row_bytes * step), 1) * step
        for first in range(start, stop, span):
            yield np.array(self.mapped()[first : min(first + span, stop) : step], order="C")


class NpzArchive:
    """An open .npz file. Its arrays can be read until it is closed."""

    def __init__(self, path: Path) -> None:
        with ExitStack() as files:
            self._file = files.enter_context(path.open("rb"))
            self._zip = files.enter_context(zipfile.ZipFile(self._file))
            self._files = files.pop_all()
        self.checksums = {  # the CRC-32 that the file states for each array, by its name
            member.filename.removesuffix(".npy"): member.CRC
            for member in self._zip.infolist()
            if member.filename.endswith(".npy")
        }

    def close(self) -> None:
        self._files.close()

    def is_intact(self) -> bool:
        """Whether every array has its checksum. This reads the whole file."""
        return self._zip.testzip() is None

    def array(self, name: str, copy_in: Path | None = None) -> DiskArray:
        """One array. A compressed one is first unpacked into a temporary file.

        Args:
            copy_in: A folder. Any array then goes into a temporary file there, so that a map of it
                survives a change to the .npz file.
        """
        member = self._zip.getinfo(f"{name}.npy")
        file: IO[bytes] = self._file
        if copy_in or member.compress_type != zipfile.ZIP_STORED:
            file = self._files.enter_context(tempfile.TemporaryFile(dir=copy_in))  # noqa: SIM115
            with self._zip.open(member) as packed:
                shutil.copyfileobj(packed, file, BLOCK_BYTES)
            file.seek(0)
        else:
            self._zip.open(member).close()  # this checks the header that is read below
            file.seek(member.header_offset)
            file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), 1)
        end = file.tell() + member.file_size
        if np.lib.format.read_magic(file) == (1, 0):
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(file)
        if not dtype.hasobject and file.tell() + dtype.itemsize * math.prod(shape) != end:
            raise ValueError(f"{name} does not have the size that its header gives")
        return DiskArray(file, file.tell(), dtype, shape, is_fortran)
