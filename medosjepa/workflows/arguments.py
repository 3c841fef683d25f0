"""What several commands do with their arguments."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from medosjepa.config import TrainingConfig
from medosjepa.errors import UserError
from medosjepa.files import StrPath

Paths = StrPath | Sequence[StrPath]


def as_paths(paths: Paths) -> list[Path]:
    found = [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))
    if not found:
        raise UserError("No input was given. Name at least one file or folder.")
    return found


def listed_names(given: str | Sequence[str]) -> list[str]:
    """From `a,b`, or from several such texts."""
    texts = [given] if isinstance(given, str) else given
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]


def feature_cache_folder() -> Path:
    return cache_folder("features", Path("runs/features"))


def default_folder(command: str, inputs: Sequence[Path]) -> Path:
    """A folder under runs/, named for the command and its inputs."""
    resolved = [Path(os.path.normpath(path.absolute())) for path in inputs]
    names = [path.name if path.is_dir() else path.stem for path in resolved[:2]]
    if len(inputs) > 2:
        names[1] = f"and-{len(inputs) - 1}-more"
    return Path("runs", "-".join([command, *(re.sub(r"[^\w.-]+", "_", n)[:40] for n in names)]))


def cache_folder(kind: str, otherwise: Path) -> Path:
    shared = os.environ.get("MEDOSJEPA_CACHE")
    return Path(shared, kind) if shared else otherwise


def check_shares(config: TrainingConfig, processes: int) -> None:
    """Every process must get the same mix of samples."""
    if config.lanes % processes:
        sizes = range(config.batch_size, config.batch_size + 1000 * processes)
        trials = (config.model_copy(update={"batch_size": size}) for size in sizes)
        fitting = next((trial for trial in trials if trial.lanes % processes == 0), None)
        raise UserError(
            f"A batch of {config.batch_size} cannot be cut into {processes} equal shares. "
            + (f"Use --batch-size {fitting.batch_size}." if fitting else "Use rounder settings.")
        )


def training_overrides(settings: Mapping[str, Any] | None, **flags: object) -> dict[str, Any]:
    """`--set` values, then the flags. A length that is given replaces the preset's whole length."""
    given = {**(settings or {}), **{key: v for key, v in flags.items() if v is not None}}
    if "steps" in given or "max_minutes" in given:
        return {"steps": None, "max_minutes": None, **given}
    return given
