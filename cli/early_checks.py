"""Refusing a missing path or a misspelt setting at once, before torch takes seconds to load.

Each workflow checks its own arguments too, since Python's callers do not pass through here.
"""

import functools
import glob
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from medosjepa.core.errors import UserError
from medosjepa.core.settings.choices import choice, device_choice
from medosjepa.core.settings.config import TrainingConfig
from medosjepa.core.settings.finetuning import FinetuneConfig
from medosjepa.core.settings.loading import (
    SettingsConflict,
    build_config,
    parse_assignments,
)
from medosjepa.core.settings.model_names import refuse_missing_model
from medosjepa.core.settings.presets import Preset
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.core.settings.reading import ReadingConfig
from medosjepa.formats.settings import open_preset
from medosjepa.video.viewing import Viewing

from .running import exit_with_error

# The parameters that name files or folders to read, in any command.
_INPUTS = (
    *("videos", "video", "inputs", "first", "second", "dataset", "runs", "embeddings"),
    *("probe", "exclude", "truth", "points", "episode", "from_mask", "predictions"),
)
_MODELS = ("model", "init", "teacher")
_FLAGS = {
    "features": "--features",
    "quality": "--quality",
    "save_as": "--save-as",
}
_TRAINING_FLAGS = ("steps", "max_minutes", "batch_size", "workers", "seed")


def checked_early(command: Callable[..., None]) -> Callable[..., None]:
    """`command`, after the checks that its arguments' names call for."""

    @functools.wraps(command)
    def call(**arguments: Any) -> None:
        given = {name: value for name, value in arguments.items() if value is not None}
        try:
            _check_paths(given)
            _check_words(command.__name__, given)
            _check_settings(command.__name__, given)
        except UserError as error:
            exit_with_error(str(error), 2, arguments["as_json"])
        command(**arguments)

    return call


def _values(given: Mapping[str, Any], names: tuple[str, ...]) -> list[Any]:
    """The values of these parameters, some of which are lists."""
    found = [given[name] for name in names if name in given]
    return [each for value in found for each in (value if isinstance(value, list) else [value])]


def _is_missing(path: str | Path) -> bool:
    """Whether nothing is there. A broken link or a forbidden folder has a message of its own."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def _check_paths(given: Mapping[str, Any]) -> None:
    paths = _values(given, _INPUTS)
    if "@" not in given.get("query", "@"):  # a moment's video may be known only to the embeddings
        paths.append(given["query"])
    for path in paths:
        if _is_missing(path):
            raise UserError(f"{path} does not exist. Check the path.")
    labels = given.get("labels")
    if labels and _is_missing(labels) and not glob.has_magic(str(labels)):
        raise UserError(f"--labels {labels} does not exist. Check the path.")
    for model in _values(given, _MODELS):
        refuse_missing_model(model)


def _check_words(command: str, given: Mapping[str, Any]) -> None:
    for name, flag in (_FLAGS | {"format": f"{command} --format"}).items():
        if name in given:
            choice(flag, given[name])
    device_choice(given.get("device"))
    Viewing.of(given.get("layout"), given.get("tone"))
    if "time_unit" in given:
        build_config(ReadingConfig, {"time_unit": given["time_unit"].lower()})
    if given.get("mask"):
        from medosjepa.archive.edits import parse_edits  # it imports OpenCV

        parse_edits(given["mask"], "auto", "auto")


def _check_settings(command: str, given: Mapping[str, Any]) -> None:
    if command not in ("pretrain", "finetune"):
        return
    kind: type[TrainingConfig] = PretrainConfig if command == "pretrain" else FinetuneConfig
    preset = open_preset(given["preset"], kind) if "preset" in given else Preset()
    flags = {name: given[name] for name in _TRAINING_FLAGS if name in given}
    # Whether settings fit together depends on the starting model, which is not open yet.
    with suppress(SettingsConflict):
        preset.resolve(kind, parse_assignments(given.get("assignments", [])), flags)
