"""The parts that `encode` can reuse: those of an earlier file, and those of a killed command.

Each new part is saved in a hidden folder beside the output, as raw rows and then a JSON file that
says it is whole. At the end all parts are joined into the output, and the folder is removed.
"""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
from filelock import Timeout

from medosjepa.core.errors import UserError
from medosjepa.core.storage.files import (
    PARTIAL_PREFIX,
    atomic_path,
    cannot_write,
    file_lock,
    make_folder,
    write_atomically,
)
from medosjepa.embeddings.npz_arrays import DiskArray
from medosjepa.embeddings.store import (
    NUMERIC_DTYPES,
    Part,
    Record,
    Rows,
    StoredEmbeddings,
    open_embeddings,
    write_embeddings,
)


def _parts_folder(out: Path) -> Path:
    return out.with_name(f".{out.name}.parts")


def saved_bytes(out: Path) -> int:
    """The disk space that a killed command's parts for this output take."""
    return sum(path.stat().st_size for path in _parts_folder(out).glob("*"))


def _row_dtype(row_shape: Iterable[int]) -> np.dtype:
    """One row of a saved part, with a field for each numeric array."""
    shapes = {"embedding": tuple(row_shape)}
    return np.dtype([(name, dtype, shapes.get(name, ())) for name, dtype in NUMERIC_DTYPES.items()])


class FinishedParts:
    """The finished parts for one output file, by their keys."""

    def __init__(self, out: Path, folder: Path, earlier: StoredEmbeddings | None) -> None:
        self._out = out
        self._folder = folder
        self.earlier = earlier  # the file that is to be replaced, if its rows can be used again
        self.earlier_sources: list[Part] = []  # the same rows, as a part for each source
        self._earlier_rows: dict[str, tuple[Part, int]] = {}  # each with its first row
        start = 0
        for part in earlier.record.parts if earlier and earlier.record else []:
            if all(part.counts):
                self._earlier_rows[part.key] = part, start
            for single in part.by_source():
                self._earlier_rows[single.key] = single, start
                self.earlier_sources.append(single)
                start += single.counts[0]

    def find(self, key: str) -> Part | None:
        """The part with this key, if each of its sources has rows. Any other is tried again."""
        if key in self._earlier_rows:
            return self._earlier_rows[key][0]
        with suppress(OSError, ValueError, TypeError):
            part = Part(**json.loads((self._folder / f"{key}.json").read_bytes()))
            size = sum(part.counts) * _row_dtype(part.row_shape).itemsize
            return part if (self._folder / key).stat().st_size == size else None
        return None

    def save_rows(self, key: str, batches: Iterable[Rows]) -> list[int]:
        """Save a part's rows. Returns the shape of one embedding."""
        row_shape: list[int] = []
        with atomic_path(self._folder / key) as partial, partial.open("wb") as file:
            for batch in batches:
                row_shape = list(batch.embedding.shape[1:])
                rows = np.empty(len(batch.frame), _row_dtype(row_shape))
                for name in NUMERIC_DTYPES:
                    rows[name] = getattr(batch, name)
                file.write(rows.tobytes())
        return row_shape

    def keep(self, part: Part) -> None:
        """Mark this part's saved rows as complete, so that a later command may use them."""
        write_atomically(self._folder / f"{part.key}.json", json.dumps(asdict(part)).encode())

    def join(self, record: Record) -> None:
        """Replace the output with the record's parts."""
        # It is written inside the folder, so that a kill leaves nothing that is not cleared later.
        joined = self._folder / "joined.npz"
        with atomic_path(joined) as partial:
            write_embeddings(partial, record, self.read)
        if self.earlier:
            self.earlier.archive.close()  # Windows cannot replace an open file
        joined.replace(self._out)

    def read(self, part: Part, array: str) -> Iterator[np.ndarray]:
        """One of a finished part's numeric arrays, by its name, in blocks of rows."""
        count = sum(part.counts)
        if self.earlier and part.key in self._earlier_rows:
            start = self._earlier_rows[part.key][1]
            yield from self.earlier.arrays[array].blocks(start, start + count)
            return
        with (self._folder / part.key).open("rb") as file:
            rows = DiskArray(file, 0, _row_dtype(part.row_shape), (count,))
            yield from (block[array] for block in rows.blocks())


@contextmanager
def finished_parts(out: Path, note: Callable[[str], None]) -> Iterator[FinishedParts]:
    """Lock the output, and yield its parts. They stay on the disk unless the block succeeds."""
    folder = _parts_folder(out)
    make_folder(folder)
    try:
        with file_lock(folder / ".lock").acquire(blocking=False), ExitStack() as stack:
            for leftover in folder.glob(f"{PARTIAL_PREFIX}*"):
                leftover.unlink()
            is_done = False
            try:
                yield FinishedParts(out, folder, _open_earlier(out, stack, note))
                is_done = True
            finally:
                if is_done or not any(folder.glob("*.json")):
                    shutil.rmtree(folder, ignore_errors=True)
    except Timeout:
        raise UserError(f"Another encode is writing {out}. Wait for it, or choose --out.") from None
    except OSError as error:
        raise cannot_write(out, error) from error


def _open_earlier(
    out: Path, stack: ExitStack, note: Callable[[str], None]
) -> StoredEmbeddings | None:
    """The file that is to be replaced, if its rows can be used again."""
    if not out.is_file():
        return None
    with suppress(UserError):
        earlier = stack.enter_context(open_embeddings(out))
        if earlier.is_as_written and earlier.archive.is_intact():
            return earlier
    stack.close()
    note(f"No row of {out} can be kept: it has no record of its model, or was changed since.")
    return None
