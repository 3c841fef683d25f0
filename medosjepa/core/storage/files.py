"""Atomic writes of files and folders, and checks on a command's input and output paths."""

import errno
import hashlib
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from medosjepa.core.errors import DiskFault, UserError
from medosjepa.core.storage.shared_cache import share, sharing_group

StrPath = str | os.PathLike[str]
PARTIAL_PREFIX = ".partial-"  # starts the name of a file or folder that is still being written


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix. It is renamed to `path` only on success."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give the name of a file to write.")
    partial = path.with_name(f"{PARTIAL_PREFIX}{os.getpid()}-{path.name}")
    make_folder(path.parent)
    try:
        yield partial
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        share(partial)
        partial.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def remove_leftovers(paths: Iterable[Path]) -> None:
    """Delete what `atomic_path` had written of these files when its process was killed."""
    for path in paths:
        pattern = re.compile(f"{re.escape(PARTIAL_PREFIX)}([0-9]{{1,9}})-{re.escape(path.name)}")
        with suppress(OSError):
            for partial in path.parent.glob(f"{PARTIAL_PREFIX}*"):
                if (match := pattern.fullmatch(partial.name)) and not is_running(int(match[1])):
                    partial.unlink()


def is_running(pid: int) -> bool:
    """Whether another process has this ID. Windows is not asked: it deletes no open file."""
    if os.name != "posix" or pid == os.getpid():
        return False
    try:
        os.kill(pid, 0)  # this sends no signal
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def ensure_folder(
    folder: Path,
    fill: Callable[[Path], None],
    note: Callable[[str], None],
    stopped: threading.Event | None = None,
) -> bool:
    """Create a cache folder atomically, unless it exists. Several commands may try at once.

    Args:
        folder: Where the finished folder goes.
        fill: Writes the contents into the temporary folder that it is given.
        note: Receives a message if another writer holds the lock.
        stopped: Once set, it ends the wait for the lock with KeyboardInterrupt.

    Returns:
        Whether this call wrote the folder.
    """
    if folder.is_dir():
        return False
    make_folder(folder.parent)
    try:
        with _wait_for_lock(folder, note, stopped):
            if folder.is_dir():  # another command made it meanwhile
                return False
            with _partial_folder(folder.with_name(f"{PARTIAL_PREFIX}{folder.name}")) as partial:
                fill(partial)
                for path in partial.rglob("*"):
                    share(path)
                partial.rename(folder)
    except OSError as error:
        raise cannot_write(folder, error) from error
    return True


def file_lock(path: Path) -> BaseFileLock:
    """A lock that is not yet acquired. In a shared cache, the whole group can take it."""
    return FileLock(path) if sharing_group(path) is None else FileLock(path, mode=0o660)


def _wait_for_lock(
    folder: Path, note: Callable[[str], None], stopped: threading.Event | None
) -> AbstractContextManager[object]:
    """Acquire the lock for writing `folder`.

    There is no time limit, because a long video takes hours. A killed process releases its lock.
    """
    lock = file_lock(folder.with_name(f".{folder.name}.lock"))
    announced = False
    while not (stopped and stopped.is_set()):
        with suppress(Timeout):
            return lock.acquire(timeout=1)
        if not announced:
            note(f"Waiting for {folder}: another command, or an identical video, is filling it.")
            announced = True
    raise KeyboardInterrupt


@contextmanager
def _partial_folder(path: Path) -> Iterator[Path]:
    """A temporary folder. The caller must hold its lock."""
    try:
        shutil.rmtree(path, ignore_errors=True)  # a killed command may have left one
        path.mkdir(parents=True)
        share(path)  # at once, so that anyone can clear it away after a kill
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Lock `path` and the files that go with it. A second command is refused at once."""
    lock = path.with_name(f".{path.name}.lock")
    is_folder_new = not path.parent.exists()
    make_folder(path.parent)
    try:
        held = file_lock(lock).acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"Another command is writing in {path.parent}. Wait for it, or choose another place."
        ) from None
    except OSError as error:
        raise cannot_write(path, error) from error
    with held:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows deletes no open file
                lock.unlink()
                if is_folder_new:
                    path.parent.rmdir()  # only if nothing was written


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, whose files go into a new or empty `folder` on success.

    It lies inside `folder`, which may be a link or a mount point, and so cannot be replaced.
    """
    partial = folder / f"{PARTIAL_PREFIX}files"
    try:
        with sole_writer(folder / "files"), _partial_folder(partial):
            if is_occupied(folder):
                raise UserError(f"{folder} exists, and is not an empty folder. Choose a new one.")
            yield partial
            for path in list(partial.iterdir()):
                path.rename(folder / path.name)
    except OSError as error:
        raise cannot_write(folder, error) from error


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from error
    for folder in (path, *path.parents):
        share(folder)


def is_occupied(path: Path) -> bool:
    """Whether `path` is a file, or a folder with more in it than hidden files."""
    return path.is_file() or any(not child.name.startswith(".") for child in path.glob("*"))


def cannot_write(path: Path, error: OSError) -> UserError:
    """The error to raise for a failed write, with its cause and a remedy."""
    if isinstance(error, FileExistsError | NotADirectoryError):
        return UserError(f"Cannot write in {path}: a file is in the way. Choose another place.")
    is_about_this_path = error.errno in (errno.ENAMETOOLONG, errno.EISDIR, errno.EACCES)
    return (UserError if is_about_this_path else DiskFault)(
        f"Cannot write {path}: {error.strerror or error}. "
        "Check the free space and permissions, or choose another place with --out."
    )


def check_writable(folder: Path) -> None:
    """Refuse a folder in which no file can be made. It need not exist yet."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not nearest.exists():
        raise UserError(f"{nearest} is a broken link. Connect its disk, or choose another place.")
    try:
        # A trial write is needed: a disk may be read-only, and root passes every permission check.
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise cannot_write(nearest, error) from error


def require_file(path: Path, kind: str) -> None:
    """Refuse a path that is not a file. `kind` says what was expected, as in "a video"."""
    if path.is_dir():
        raise UserError(f"{path} is a folder, not {kind}. Name a file.")
    if not path.is_file():
        raise UserError(f"{path} does not exist. Check the path.")


def require_suffix(path: Path | None, suffix: str) -> None:
    """Refuse an output whose name has another suffix. None is one that was not asked for."""
    if path and path.suffix.lower() != suffix:
        raise UserError(f"The name {path} must end in {suffix}. Choose another.")


def check_format_version(path: Path, version: int, supported: int) -> None:
    """Refuse a file or folder that was written in a newer format."""
    if version > supported:
        raise UserError(
            f"{path} has format version {version}, and this medosjepa reads up to {supported}. "
            "Upgrade medosjepa."
        )
