"""Telling a model's path from a public model's name. It needs neither torch nor the network."""

import os
import re
from pathlib import Path

from medosjepa.core.errors import UserError

# timm puts these prefixes before a model's name.
HUB_PREFIX = "hf-hub:"
FOLDER_PREFIX = "local-dir:"
UNFINISHED_PREFIX = "unfinished:"  # this one asks for the model of a run that was cut short
WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".ckpt", ".tar")  # as in .pth.tar


def hub_repository(name: str) -> str | None:
    """The hub repository that a name such as `owner/model` means, or None if it may be a path.

    A mistyped path must not be sent to the hub, since it could name a patient.
    """
    bare = name.removeprefix(HUB_PREFIX)
    if _is_weights_file(name) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", bare, re.ASCII):
        return None
    owner = bare.partition("/")[0]
    is_local = owner == "runs" or Path(owner).exists()
    return None if is_local and not name.startswith(HUB_PREFIX) else bare


def is_one_word(name: str) -> bool:
    """Whether `name` could be a word such as `starter`, or one of timm's architectures."""
    return re.fullmatch(r"\w[\w.-]*", name) is not None and not _is_weights_file(name)


def _is_weights_file(name: str) -> bool:
    return name.lower().endswith(WEIGHTS_SUFFIXES)


def missing_model(path: str | Path) -> UserError:
    return UserError(
        f"The model {path} does not exist. Give a run folder, or the model.safetensors in it."
    )


def refuse_missing_model(name: str) -> None:
    """Refuse a name that can only be a path, if nothing is there."""
    path = name.removeprefix(FOLDER_PREFIX).removeprefix(UNFINISHED_PREFIX)
    if not (os.path.lexists(path or ".") or hub_repository(name) or is_one_word(path)):
        raise missing_model(path)
