"""Argument handling that several commands share: paths, names, times and training flags."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from medosjepa.core.errors import UserError
from medosjepa.core.storage.files import StrPath
from medosjepa.datasets.tables.table import CLOCK

Paths = StrPath | Sequence[StrPath]


def as_paths(paths: Paths) -> list[Path]:
    """One path or several, as a list that is not empty."""
    path_list = [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))
    if not path_list:
        raise UserError("No input was given. Name at least one file or folder.")
    return path_list


def split_names(names: str | int | Sequence[str | int]) -> list[str]:
    """The names in a comma-separated string such as `a,b`, or in several such strings."""
    texts = map(str, [names] if isinstance(names, str | int) else names)
    return [name.strip() for text in texts for name in text.split(",") if name.strip()]


def check_fps(fps: float | None) -> None:
    if fps is not None and not 0 < fps <= 1000:
        raise UserError(f"--fps is {fps}. Give a rate above 0 and up to 1000, or leave it out.")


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


def training_overrides(settings: Mapping[str, Any] | None, **flags: object) -> dict[str, Any]:
    """The `--set` values, overridden by the flags that are not None.

    Either of `steps` and `max_minutes` replaces both of the preset's.
    """
    overrides = dict(settings or {})
    overrides |= {key: value for key, value in flags.items() if value is not None}
    if "steps" in overrides or "max_minutes" in overrides:
        return {"steps": None, "max_minutes": None, **overrides}
    return overrides
