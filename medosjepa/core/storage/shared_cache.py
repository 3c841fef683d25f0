"""Sharing `$MEDOSJEPA_CACHE`: if its folder is group-writable, so is everything made in it.

With the usual umask, only its creator could write in a new folder. Outside the cache, the umask
still decides.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path

_FILE_BITS = stat.S_IRGRP | stat.S_IWGRP
_FOLDER_BITS = stat.S_IRWXG | stat.S_ISGID  # setgid makes new files inherit the folder's group


def cache_root() -> Path | None:
    root = os.environ.get("MEDOSJEPA_CACHE")
    return Path(root) if root else None


def sharing_group(path: Path) -> int | None:
    """The ID of the group that shares `path`, or None unless it lies in a shared cache."""
    root = cache_root()
    if root is None or root.resolve() not in path.resolve().parents or not root.is_dir():
        return None
    status = root.stat()
    return status.st_gid if status.st_mode & stat.S_IWGRP and hasattr(os, "chown") else None


def share(path: Path) -> None:
    """Let the group read and write a file or folder, if it lies in a shared cache."""
    if (group := sharing_group(path)) is not None:
        with suppress(OSError):  # it is another user's, or this user is not in the group
            os.chown(path, -1, group)
            path.chmod(path.stat().st_mode | (_FOLDER_BITS if path.is_dir() else _FILE_BITS))
