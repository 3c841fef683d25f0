"""The files below a dataset's folder, and finding the picture that an annotation names."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import takewhile
from operator import eq
from pathlib import Path, PurePosixPath

from medosjepa.core.constants import PREPARED_MARKER, RUN_MARKER
from medosjepa.core.errors import UserError
from medosjepa.datasets.episode import MAX_LABEL_BYTES, Warn
from medosjepa.video.discovery import natural_order
from medosjepa.video.images import IMAGE_SUFFIXES

# Folders that tools make, whose names say nothing of whose pictures they hold.
_GENERIC = re.compile(
    r"\.*|(jpeg|left_)?(images?|imgs?|frames|pictures)|data(set)?|default|all|annotations?|labels?"
    r"|jsons?|(train(ing|val)?|val(id|idation)?|test(ing)?)(20[0-9][0-9]|_seg)?",
    re.IGNORECASE,
)


def telling_folders(folders: Sequence[str]) -> list[str]:
    """The folders' names, without those such as images and train."""
    return [name for name in folders if not _GENERIC.fullmatch(name)]


def warn_left_out(paths: Sequence[object], which: str, warn: Warn) -> None:
    if paths:
        warn(f"Left out {len(paths)} file(s) {which}, such as {paths[0]}.")


def contains(path: Path, *patterns: bytes) -> bool:
    """Whether a text file has all these regexes, which tells its tool without parsing it."""
    with path.open("rb") as file:
        # Without the zeros, UTF-16 reads as ASCII.
        content = file.read(min(path.stat().st_size, MAX_LABEL_BYTES)).replace(b"\0", b"")
    return all(re.search(pattern, content) for pattern in patterns)


class Tree:
    """A folder's files at any depth, without hidden ones and those of runs."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @cached_property
    def _names(self) -> list[str]:
        """The files' paths within the root, with forward slashes."""
        names: list[str] = []
        for folder, children, files in os.walk(self.root, followlinks=True):
            inner = Path(folder).relative_to(self.root)
            is_ours = inner.parts and {PREPARED_MARKER, RUN_MARKER}.intersection(files)
            is_loop = Path(folder).is_symlink() and any(
                (self.root / above).samefile(folder) for above in inner.parents
            )
            if is_ours or is_loop:
                children.clear()
                continue
            children[:] = [name for name in children if not name.startswith((".", "__MACOSX"))]
            prefix = "".join(f"{part}/" for part in inner.parts)
            names += (prefix + name for name in files if not name.startswith("."))
        return names

    def find(self, pattern: str) -> list[Path]:
        """The files, in natural order, whose paths within the root match a regex in any case."""
        matching = filter(re.compile(pattern, re.IGNORECASE | re.DOTALL).fullmatch, self._names)
        names = sorted(matching, key=lambda name: natural_order(name.casefold()))
        return [path for name in names if os.path.isfile(path := self.root / name)]

    def with_suffix(self, suffixes: Iterable[str]) -> list[Path]:
        return self.find(f".*({'|'.join(map(re.escape, suffixes))})")

    def subfolder(self, name: str) -> Path | None:
        """The folder in the root with this lower-case name in any letter case, if there is one."""
        found = [path for path in self.root.glob("*") if path.name.lower() == name]
        folders = list(filter(Path.is_dir, found))
        if len(folders) > 1:
            raise UserError(
                f"{self.root} has both {folders[0].name} and {folders[1].name}. Keep one."
            )
        return folders[0] if folders else None

    def folders(self, path: Path) -> tuple[str, ...]:
        """The names of the folders between the root and a file."""
        return path.parts[len(self.root.parts) : -1]

    @cached_property
    def pictures(self) -> list[Path]:
        return self.with_suffix(IMAGE_SUFFIXES)

    @cached_property
    def _pictures_by_name(self) -> dict[str, list[Path]]:
        """By the name with its suffix and without, since CVAT gives none for a video's frames."""
        pictures = defaultdict(list)
        for path in self.pictures:
            pictures[path.name.casefold()].append(path)
            pictures[path.stem.casefold()].append(path)
        return dict(pictures)

    def picture(self, file: Path, name: str, subset: str = "") -> Path | None:
        """The picture that an annotation file calls `name`, unless it is missing.

        Tools write a path from any folder, or from another computer. So of the pictures with that
        name, this takes the one whose folders agree best with the path, the file and `subset`.
        """
        *named, last = PurePosixPath("/", name.replace("\\", "/").casefold()).parts
        beside = [folder.casefold() for folder in self.folders(file)]
        subsets = {*re.findall(r"[^\W_]+", file.stem.casefold()), subset.casefold()}
        expected = set(telling_folders([*named[1:], *beside, subset.casefold()]))
        ranked = defaultdict(list)
        for path in self._pictures_by_name.get(last, ()):
            folders = [folder.casefold() for folder in self.folders(path)]
            telling = set(telling_folders(folders))
            if expected and telling and expected.isdisjoint(telling):
                continue  # another patient's frame with the same number
            rank = (
                _common_length(folders[::-1], named[::-1]),
                _common_length(folders, beside),
                len(subsets.intersection(folders)),
                -len(telling - expected),
            )
            ranked[rank].append(path)
        best = ranked[max(ranked)] if ranked else []
        if len(best) > 1:
            raise UserError(
                f"{file} names {name}, which may be {best[0]} or {best[1]}. Rename or remove one."
            )
        return best[0] if best else None


def _common_length(first: Sequence[str], second: Sequence[str]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))
