"""Where results and caches go if the user names no place."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from medosjepa.core.storage.folder_claims import claim_folder
from medosjepa.core.storage.shared_cache import cache_root


def feature_cache_folder() -> Path:
    return (cache_root() or Path("runs")) / "features"


def default_folder(
    command: str,
    inputs: Sequence[Path],
    *,
    name: str | None = None,
    is_own: Callable[[Path], bool] = lambda _: False,
) -> Path:
    """The inputs' own folder under runs/. It is reserved for them, so ask only without `--out`.

    Args:
        name: The folder's name, if not `folder_name`'s. Other inputs of that name get a number.
        is_own: Recognises these inputs' results in a folder that was not reserved for them.
    """
    wanted = Path("runs", name or folder_name(command, inputs))
    return claim_folder(wanted, inputs, is_own, is_run=command in ("pretrain", "finetune"))


def folder_name(command: str, inputs: Sequence[Path]) -> str:
    """A short name, such as `encode-videos`, which other inputs may have too."""
    resolved = [Path(os.path.normpath(path.absolute())) for path in inputs]
    names = [path.name if path.is_dir() else path.stem for path in resolved[:2]]
    if len(inputs) > 2:
        names[1] = f"and-{len(inputs) - 1}-more"
    return "-".join([command, *map(safe_name, names)])


def safe_name(name: str) -> str:
    """`name` as a short part of a folder's name, which needs no quoting in a shell."""
    return re.sub(r"[^\w.-]+", "_", name)[:40]
