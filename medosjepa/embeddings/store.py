"""Embeddings as an .npz file, written and read without holding them in memory."""

import hashlib
import json
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from medosjepa.core.errors import UserError
from medosjepa.core.indices import run_bounds
from medosjepa.core.storage.files import cannot_write, check_format_version, require_file
from medosjepa.embeddings.npz_arrays import DAMAGE, DiskArray, NpzArchive

FORMAT_VERSION = 1  # of the record
EMBEDDINGS_FILE = "embeddings.npz"
NUMERIC_DTYPES = {"embedding": "<f4", "frame": "<i8", "time": "<f8"}
_RECORD = "record"  # the name of the array that holds it, as JSON
_NAMES_AT_ONCE = 4096  # rows of `source` that are written together
_REMEDY = "Give a file that encode wrote."


class Rows(NamedTuple):
    """The embeddings of n frames, and where each frame came from."""

    embedding: np.ndarray  # (n, width); (n, h, w, width) for patch tokens; (n, h, w) for salience
    source: np.ndarray  # (n,), the name of the frame's source, as text
    frame: np.ndarray  # (n,), the frame's number in its source
    time: np.ndarray  # (n,), seconds


@dataclass(frozen=True)
class Part:
    """The rows of one video, or of a run of still images. A rerun keeps or redoes it whole."""

    key: str  # a hash of its sources' content, and of all else that its rows depend on
    sources: list[str]  # their names
    counts: list[int]  # the rows of each
    row_shape: list[int]  # of one embedding
    warnings: list[str]  # those that reading the sources gave
    fingerprints: list[str] = field(default_factory=list)  # of each source, if recorded

    def by_source(self) -> Iterator["Part"]:
        """A part for each source that has rows, so that one still of many can be taken alone."""
        for index, (name, count) in enumerate(zip(self.sources, self.counts, strict=True)):
            if count:
                key = self.key if len(self.sources) == 1 else part_key(self.key, [name])
                fingerprints = self.fingerprints[index : index + 1]
                yield Part(key, [name], [count], self.row_shape, self.warnings, fingerprints)


def part_key(settings: str, contents: Sequence[str]) -> str:
    """A part's key, from all that its rows depend on: `Record.settings`, and each source."""
    return hashlib.sha256(f"{settings} {tuple(contents)}".encode()).hexdigest()[:24]


@dataclass(frozen=True)
class Record:
    """How a file's embeddings were made. A file need not have one."""

    model: str  # an absolute path, or the name of a hub model or a starter
    model_hash: str
    features: str
    folder_fps: float | None  # as it was given
    working_folder: str  # from which the sources were named
    parts: list[Part] = field(default_factory=list)  # in the order of the rows
    # Each numeric array's CRC-32. People filter a file and save it again, with this record in it.
    checksums: dict[str, int] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION
    settings: str | None = None  # all that a row depends on, but for its source
    layout: str = "auto"
    tone: str = "auto"


def write_embeddings(
    path: Path, record: Record, read: Callable[[Part, str], Iterable[np.ndarray]]
) -> None:
    """Write the record's parts as one array for each field of `Rows`, and then the record.

    Args:
        read: Gives one of a part's numeric arrays, by its name, in blocks of rows.
    """
    counts = [pair for part in record.parts for pair in zip(part.sources, part.counts, strict=True)]
    total = sum(count for _, count in counts)
    dtypes = NUMERIC_DTYPES | {"source": f"<U{max(len(name) for name, _ in counts)}"}

    def blocks(array: str) -> Iterator[np.ndarray]:
        if array != "source":
            return (block for part in record.parts for block in read(part, array))
        return (
            np.full(min(count - start, _NAMES_AT_ONCE), name)
            for name, count in counts
            for start in range(0, count, _NAMES_AT_ONCE)
        )

    # np.savez needs each array whole, and every row would count as this process's memory.
    with zipfile.ZipFile(path, "w") as archive:
        for array in Rows._fields:
            shape = (total, *record.parts[0].row_shape) if array == "embedding" else (total,)
            header = {"descr": dtypes[array], "fortran_order": False, "shape": shape}
            with archive.open(f"{array}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for block in blocks(array):
                    member.write(block.astype(dtypes[array], copy=False).tobytes())
        checksums = {array: archive.getinfo(f"{array}.npy").CRC for array in NUMERIC_DTYPES}
        text = json.dumps(asdict(replace(record, checksums=checksums)))
        with archive.open(f"{_RECORD}.npy", "w", force_zip64=True) as member:
            np.save(member, text)


def mapped_rows(path: Path) -> Rows:
    """All rows of a file, memory-mapped from copies, so that its user may overwrite the file."""
    try:
        with closing(NpzArchive(path)) as archive:
            return Rows(*(archive.array(name, path.parent).mapped("r+") for name in Rows._fields))
    except OSError as error:
        raise cannot_write(path.parent, error) from error


@dataclass(frozen=True)
class StoredEmbeddings:
    """An open file of embeddings, from any release, or as a user saved it again."""

    path: Path
    archive: NpzArchive
    arrays: dict[str, DiskArray]  # by the names of the fields of `Rows`
    record: Record | None

    @property
    def is_as_written(self) -> bool:
        """Whether its rows are those that its record describes."""
        return bool(self.record and self.record.checksums.items() <= self.archive.checksums.items())

    def sources(self) -> tuple[list[str], np.ndarray]:
        """The different sources' names, and (rows,) indices into them."""
        index_of: dict[str, int] = {}
        indices = []
        for block in self.arrays["source"].blocks():
            starts, ends = run_bounds(block)
            names = map(os.fsdecode, block[starts].tolist())
            known = [index_of.setdefault(name, len(index_of)) for name in names]
            indices.append(np.repeat(np.array(known, np.int32), ends - starts))
        return list(index_of), np.concatenate(indices)


@contextmanager
def open_embeddings(path: Path) -> Iterator[StoredEmbeddings]:
    require_file(path, "a file of embeddings")
    with ExitStack() as stack:
        try:
            archive = stack.enter_context(closing(NpzArchive(path)))
            if missing := [name for name in Rows._fields if name not in archive.checksums]:
                raise UserError(f"{path} has no array called {missing[0]}. {_REMEDY}")
            record = _read_record(path, archive) if _RECORD in archive.checksums else None
            arrays = {name: archive.array(name) for name in Rows._fields}
        except DAMAGE as error:
            raise UserError(f"{path} is damaged, or is no .npz file. {_REMEDY}") from error
        except OSError as error:
            raise UserError(
                f"Cannot read {path}: {error.strerror}. Check its permissions. If it is "
                "compressed, TMPDIR must name a folder with room to unpack it."
            ) from error
        _check_arrays(path, arrays)
        yield StoredEmbeddings(path, archive, arrays, record)


def _read_record(path: Path, archive: NpzArchive) -> Record | None:
    """The file's record, or None if its array of that name is a user's own."""
    array = archive.array(_RECORD)
    try:
        stored = json.loads(array.mapped().item()) if array.dtype.kind == "U" else {}
        check_format_version(path, stored["format_version"], FORMAT_VERSION)
        return TypeAdapter(Record).validate_python(stored)
    except (KeyError, TypeError, ValueError):
        return None


def _check_arrays(path: Path, arrays: dict[str, DiskArray]) -> None:
    kinds = {"embedding": "f", "source": "US", "frame": "iuf", "time": "iuf"}
    rows = arrays["embedding"].shape[:1]
    for name, array in arrays.items():
        if array.dtype.kind not in kinds[name]:
            wanted = "str" if name == "source" else "float"
            raise UserError(
                f"The array {name} of {path} holds {array.dtype}. Save it with .astype({wanted})."
            )
        if name != "embedding" and array.shape != rows:
            raise UserError(
                f"The array {name} of {path} is shaped {array.shape}, and embedding "
                f"{arrays['embedding'].shape}. Keep the same rows in all four arrays."
            )
    if not rows or not all(arrays["embedding"].shape) or not arrays["source"].dtype.itemsize:
        raise UserError(f"{path} holds no embeddings. {_REMEDY}")
