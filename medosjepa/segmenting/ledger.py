"""What `segment` has written in a folder, so that it resumes, and never replaces a correction."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from medosjepa.core.errors import UserError
from medosjepa.core.storage.files import atomic_path, file_hash

_LEDGER_FILE = ".medosjepa-segmented"


class Edited(UserError):
    def __init__(self, path: Path) -> None:
        self.reason = f"{path} was edited, or segment did not write it, so it is kept as it is"
        super().__init__(f"{self.reason}. Move it away, or choose another --out.")


class Ledger:
    """A hidden file with a line for each result: a hash of its inputs, and one of its content."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _LEDGER_FILE
        self._lines: set[bytes] = set()
        with suppress(FileNotFoundError):
            self._lines = set(self._path.read_bytes().splitlines())
        self._contents = {line.rpartition(b" ")[2] for line in self._lines}

    def has(self, path: Path, inputs: str) -> bool:
        """Whether `path` is the result of these inputs. A file that is not ours raises `Edited`."""
        if not path.exists():
            return False
        if not path.is_file() or (content := file_hash(path)).encode() not in self._contents:
            raise Edited(path)
        return _line(inputs, content) in self._lines

    @contextmanager
    def writing(self, path: Path, inputs: str = "") -> Iterator[Path]:
        """As `atomic_path`, for a file that is absent or ours."""
        self.has(path, inputs)
        with atomic_path(path) as partial:
            yield partial
            content = file_hash(partial)
            # The line goes first, so that a killed command leaves no file that looks edited.
            with self._path.open("ab") as file:
                file.write(b"\n" + _line(inputs, content))
            self._lines.add(_line(inputs, content))
            self._contents.add(content.encode())

    def write(self, path: Path, content: bytes, inputs: str = "") -> None:
        with self.writing(path, inputs) as partial:
            partial.write_bytes(content)


def _line(inputs: str, content: str) -> bytes:
    return f"{hashlib.sha256(ascii(inputs).encode()).hexdigest()[:24]} {content}".encode()
