"""Checking that a disk can hold a long job's output, before the job begins."""

import shutil
from pathlib import Path

from medosjepa.core.errors import UserError

_LARGER_CACHE = "Make room, or set MEDOSJEPA_CACHE to a folder on a larger disk."


def readable_size(count: float) -> str:
    """A number of bytes as people read it, such as "30.2 GB". The units are powers of 1,000."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count / 1e3:.0f} kB"


def check_free_space(
    folder: Path, needed_bytes: int, what: str, remedy: str = _LARGER_CACHE
) -> None:
    """Refuse a job whose output does not fit. A user's quota is not seen, only the disk's space.

    Args:
        folder: where the output goes. It need not exist yet.
        what: the output, as the subject of a sentence, such as "The feature cache".
    """
    resolved = folder.resolve()
    existing = next(each for each in (resolved, *resolved.parents) if each.exists())
    free = shutil.disk_usage(existing).free
    if needed_bytes > free:
        raise UserError(
            f"{what} would take about {readable_size(needed_bytes)}, and {folder} has "
            f"{readable_size(free)} free. {remedy}"
        )
