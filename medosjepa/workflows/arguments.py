"""Argument handling that several commands share: paths, default folders and training settings."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from medosjepa.core.config import TrainingConfig
from medosjepa.core.config_loader import PRESETS, flatten
from medosjepa.core.errors import UserError
from medosjepa.core.files import StrPath
from medosjepa.core.folder_claims import claim_folder
from medosjepa.core.shared_cache import cache_root
from medosjepa.datasets.readers.table import CLOCK

Paths = StrPath | Sequence[StrPath]
Config = TypeVar("Config", bound=TrainingConfig)


def as_paths(paths: Paths) -> list[Path]:
    """One path or several, as a list that is not empty."""
    path_list = [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))
    if not path_list:
        raise UserError("No input was given. Name at least one file or folder.")
    return path_list


def split_names(names: str | Sequence[str]) -> list[str]:
    """The names in a comma-separated string such as `a,b`, or in several such strings."""
    texts = [names] if isinstance(names, str) else names
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]


def feature_cache_folder() -> Path:
    return cache_folder("features", Path("runs/features"))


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


def cache_folder(kind: str, otherwise: Path) -> Path:
    """The folder `$MEDOSJEPA_CACHE/kind`, or `otherwise` if that variable is not set."""
    root = cache_root()
    return root / kind if root else otherwise


def seconds_of(time: str, where: str) -> float:
    """A time that the user typed, in seconds. `where` names the argument, for the error."""
    time = time.strip()
    if clock := CLOCK.fullmatch(time):
        hours, minutes, rest = (float(part.replace(",", ".")) for part in clock.groups("0"))
        return 3600 * hours + 60 * minutes + rest
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?s?", time):
        return float(time.removesuffix("s"))
    raise UserError(
        f"'{time}' in {where} is no time. Write 12:30, 1:02:30, or seconds as in 750.5."
    )


def user_set_keys(
    preset: StrPath, preset_settings: Mapping[str, Any], overrides: Mapping[str, Any]
) -> set[str]:
    """The settings that the user gave, by flags or in a preset file of their own."""
    is_packaged = str(preset).lower() in PRESETS
    return {*flatten(overrides), *(() if is_packaged else flatten(preset_settings))}


def fit_batch_to_world_size(
    config: Config, world_size: int, fixed_keys: Collection[str], note: Callable[[str], None]
) -> Config:
    """`config` with a batch that gives every rank the same mix of samples.

    If its batch size does not, the next larger one that does is used. That is an error instead if
    `fixed_keys`, the settings that must not be changed, includes `batch_size`.
    """
    if config.num_shards % world_size == 0:
        return config
    sizes = range(config.batch_size, config.batch_size + 1000 * world_size)
    larger = config.first_divisible_batch_size(sizes, world_size)
    problem = f"A batch of {config.batch_size} cannot be cut into {world_size} equal shares"
    if larger is None:
        raise UserError(f"{problem}. Use rounder settings.")
    if "batch_size" in fixed_keys:
        raise UserError(
            f"{problem}. Use --batch-size {larger}. A run that has begun keeps its batch size, "
            f"and goes on with any number of processes that divides {config.num_shards}."
        )
    note(f"{problem}, so the batch size is {larger}.")
    return config.model_copy(update={"batch_size": larger})


def training_overrides(settings: Mapping[str, Any] | None, **flags: object) -> dict[str, Any]:
    """The `--set` values, overridden by the flags that are not None.

    Either of `steps` and `max_minutes` replaces both of the preset's.
    """
    overrides = dict(settings or {})
    overrides |= {key: value for key, value in flags.items() if value is not None}
    if "steps" in overrides or "max_minutes" in overrides:
        return {"steps": None, "max_minutes": None, **overrides}
    return overrides
