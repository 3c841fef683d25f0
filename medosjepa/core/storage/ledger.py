"""What a command has written in a folder, so that it resumes, and replaces nothing but that."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from medosjepa.core.errors import UserError
from medosjepa.core.storage.files import atomic_path, file_hash

_LEDGER_FILE = ".medosjepa-ledger"


class Origin(NamedTuple):
    """What a result is made from. An input stays the same one if it is moved, or if it changes."""

    place: str = ""  # the input's path
    content: str = ""  # its fingerprint
    settings: str = ""  # the model, and all else that the result depends on


_NO_ORIGIN = Origin()


class Kept(UserError):
    """A file that may not be replaced."""

    def __init__(self, path: Path, why: str) -> None:
        self.reason = f"{path} {why}, so it is kept as it is"
        super().__init__(f"{self.reason}. Move it away, or choose another --out.")


class Ledger:
    """A hidden file with a line of hashes for each result: its path, its content and its origin."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._origins: dict[tuple[str, ...], list[Origin]] = defaultdict(list)
        with suppress(FileNotFoundError):
            for line in (folder / _LEDGER_FILE).read_text("latin-1").splitlines():
                if len(hashes := line.split()) == 5:  # a kill may have cut one short
                    self._origins[*hashes[:2]].append(Origin(*hashes[2:]))
        self.is_new = not self._origins

    def has(self, path: Path, origin: Origin = _NO_ORIGIN) -> bool:
        """Whether `path` has this origin. It raises `Kept` unless such a result may replace it."""
        if not path.exists():
            return False
        known = self._origins.get(self._key(path, path)) if path.is_file() else None
        if not known:
            raise Kept(path, "was edited, or medosjepa did not write it")
        place, content, settings = map(_hashed, origin)
        if not any(each.place == place or each.content == content for each in known):
            raise Kept(path, "is the result of another input of that name")
        return any((each.content, each.settings) == (content, settings) for each in known)

    @contextmanager
    def writing(self, path: Path, origin: Origin = _NO_ORIGIN) -> Iterator[Path]:
        """As `atomic_path`, for a file that may be replaced."""
        self.has(path, origin)
        with atomic_path(path) as partial:
            yield partial
            key, hashed = self._key(path, partial), Origin(*map(_hashed, origin))
            # The line goes first, so that a killed command leaves no file that looks edited.
            with (self._folder / _LEDGER_FILE).open("a", encoding="ascii") as file:
                file.write("\n" + " ".join([*key, *hashed]))
            self._origins[key].append(hashed)

    def write(self, path: Path, content: bytes, origin: Origin = _NO_ORIGIN) -> None:
        with self.writing(path, origin) as partial:
            partial.write_bytes(content)

    def write_once(self, path: Path, content: bytes, why_not: str) -> None:
        """Write a file that others depend on. `why_not` says what other content there means."""
        if not path.exists():
            self.write(path, content)
        elif not path.is_file() or path.read_bytes() != content:
            raise Kept(path, why_not)

    def _key(self, path: Path, file: Path) -> tuple[str, str]:
        return _hashed(path.relative_to(self._folder).as_posix()), file_hash(file)[:24]


def _hashed(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:24]
