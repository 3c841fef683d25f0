"""Reading YAML files and `--set` values, and validating settings as a config."""

import difflib
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from medosjepa.core.errors import UserError

# The upgrade step for each setting that a release has removed. `formats/` drops them from runs.
REMOVED_SETTINGS = {
    "adapt.anchor": "Remove it. With data.views=salient, loss.gram holds the ViT near its start.",
    "compress_teacher": "Remove it. A student starts from random weights, or from --init.",
    "heads.design": "Remove it. Only one design is trained, and older models still load.",
    "heads.queries": "Remove it. Patch attention is not trained, and older models still load.",
    "heads.slow_layers": "Remove it. System 2 is one LSTM layer, and older models still load.",
    "loss.patch_grid_unsupervised": "Remove it. Its terms changed no score, and are gone.",
    "reading.infer": (
        "Remove it: labels are always read as with true. Check them with `medosjepa labels`, and "
        "correct them with --columns or --time-unit."
    ),
}
_MAX_BYTES = 100_000  # of a preset file
_NULL_WORDS = {"", "~", "null", "none"}

Config = TypeVar("Config", bound=BaseModel)


class SettingsConflict(UserError):
    """Settings that are each valid, but do not fit together."""


class _TextLoader(yaml.BaseLoader):
    """A YAML loader that leaves values as text for pydantic, and refuses duplicate keys.

    YAML's own rules would read 010 as 8, and 1:30 as 90.
    """

    def construct_scalar(self, node: Any) -> Any:
        text = super().construct_scalar(node)
        return None if str(text).lower() in _NULL_WORDS else text

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = set()
        for key, _ in node.value:
            # A key made of nested aliases would fill the memory when it is turned into text.
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(None, None, "a key must be a name", key.start_mark)
            if str(key.value) in keys:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            keys.add(str(key.value))
        return super().construct_mapping(node, deep)


def _parse(text: str | bytes, where: str) -> Any:
    """Parse YAML. `where` names its source in error messages."""
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{where}{line}: {error.problem}. Correct the YAML.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{where} is not YAML text. Save it as UTF-8.") from error


def read_settings(path: Path) -> dict[str, Any]:
    """The settings in a YAML file, not yet validated."""
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} is over {_MAX_BYTES // 1000} kB, too large to be a preset.")
    settings = _parse(path.read_bytes(), str(path)) or {}
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold lines such as 'batch_size: 8'.")
    return settings


def parse_assignments(assignments: list[str]) -> dict[str, Any]:
    """The settings in `--set key=value` arguments. Each value is YAML."""
    settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise UserError(f"--set {assignment} must have the form key=value.")
        settings[key.strip()] = _parse(value, f"--set {key}")
    return settings


def build_config(kind: type[Config], *layers: Mapping[str, Any]) -> Config:
    """Merge layers of settings into a validated config of class `kind`.

    Later layers override earlier ones. Keys may be nested, or dotted as in `model.depth`.
    """
    known = list(flatten({name: field.default for name, field in kind.model_fields.items()}))
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in flatten(layer).items():
            if value is None and any(name.startswith(f"{key}.") for name in known):
                continue  # YAML reads an empty section as None
            if key in REMOVED_SETTINGS:
                raise UserError(f"The setting {key} no longer exists. {REMOVED_SETTINGS[key]}")
            if key not in known:
                raise UserError(f"Unknown setting '{key}'. {_suggestion(key, known)}")
            merged[key] = value
    try:
        return kind.model_validate(nest(merged))
    except ValidationError as error:
        raise _explain(error) from error


def _explain(error: ValidationError) -> UserError:
    """The first of pydantic's errors, worded for the user."""
    first = error.errors()[0]
    cause = first["msg"].removeprefix("Value error, ")
    value = first["input"]
    if isinstance(value, dict):  # a validator of a whole section failed
        return SettingsConflict(f"These settings do not fit together: {cause}.")
    key = ".".join(part for part in first["loc"] if isinstance(part, str))
    shown = value if isinstance(value, str | int | float | None) else "a list"
    return UserError(f"The setting {key} cannot be {shown}. {cause}.")


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings under dotted keys. Sections are one level deep."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        section = value.model_dump() if isinstance(value, BaseModel) else value
        if isinstance(section, Mapping):
            flat |= {f"{key}.{name}": inner for name, inner in section.items()}
        else:
            flat[str(key)] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        parent = nested.setdefault(section, {}) if section else nested
        parent[name] = value
    return nested


def _suggestion(key: str, known: list[str]) -> str:
    in_section = [name for name in known if key.lower() in name.split(".")]
    close = in_section or difflib.get_close_matches(key.lower(), known, n=1)
    return f"Did you mean {' or '.join(close)}?" if close else f"Use one of: {', '.join(known)}."
