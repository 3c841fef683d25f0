"""Saving and loading our models: a safetensors file with a JSON model card in its header."""

import json
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

import medosjepa
from medosjepa.core.errors import UserError
from medosjepa.core.model_card import (
    FORMAT_VERSION,
    HEADER_KEY,
    WEIGHTS_FILE,
    ModelCard,
)
from medosjepa.core.settings.medos import MedOSConfig
from medosjepa.core.settings.model_names import UNFINISHED_PREFIX, missing_model
from medosjepa.core.storage.files import StrPath, check_format_version, write_atomically
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.medos.model import MedOS
from medosjepa.weights.unfinished import record_shows_a_kill, refuse_unless_asked

STARTER = "starter"  # names the model in the package
FIRST_STARTER = "starter-1"  # the one of format 1, from which stored runs and embeddings came
STARTER_FILES = {
    name: Path(medosjepa.__file__).with_name(f"{name}.safetensors")
    for name in (STARTER, FIRST_STARTER)
}
STARTER_FILE = STARTER_FILES[STARTER]
_REMEDY = f"Give a run folder, or the {WEIGHTS_FILE} in it."


def mark_finished(path: Path) -> None:
    """Record in a weights file that its run has ended in order."""
    card = read_card(path)
    if card.unfinished:
        header = {HEADER_KEY: card.model_copy(update={"unfinished": False}).model_dump_json()}
        write_atomically(path, safetensors.torch.save(safetensors.torch.load_file(path), header))


def model_path(model: StrPath) -> Path:
    """The path that `model` names. The string `starter` always means the model in the package.

    A folder of that name is given as `./starter`.
    """
    name = str(model).removeprefix(UNFINISHED_PREFIX)
    return STARTER_FILES.get(name.lower(), Path(name)) if isinstance(model, str) else Path(name)


def weights_path(model: StrPath) -> Path:
    """The existing weights file that `model` names: itself, or the one in its run folder."""
    path = model_path(model)
    if not path.exists():
        raise missing_model(path)
    if path.is_dir() and not (path / WEIGHTS_FILE).is_file():
        for part in ("fold", "seed"):
            if files := sorted(path.glob(f"{part}s/**/{WEIGHTS_FILE}")):
                first = files[0].parent
                raise UserError(f"{path} has one model for each {part}. Name one, such as {first}.")
        raise UserError(f"The folder {path} has no {WEIGHTS_FILE}. {_REMEDY}")
    return path / WEIGHTS_FILE if path.is_dir() else path


def read_card(model: StrPath) -> ModelCard:
    """The model card of a run folder or a weights file, read without loading the weights."""
    path = weights_path(model)
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[HEADER_KEY])
        check_format_version(path, header["format_version"], FORMAT_VERSION)
        if "unfinished" not in header and path.name == WEIGHTS_FILE:
            header["unfinished"] = record_shows_a_kill(path.parent)
        return ModelCard.model_validate(header)
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a medosjepa model, or is damaged. {_REMEDY}") from error


def fill(
    network: nn.Module, tensors: dict[str, Tensor], origin: StrPath, assign: bool = False
) -> None:
    """A strict `load_state_dict` that checks every name and shape before it loads any weight.

    Args:
        origin: What the error message calls the source of `tensors`.
        assign: Use the tensors without copying them, as a network on the meta device needs.
    """
    expected = network.state_dict()
    for name in sorted(expected.keys() | tensors.keys()):
        stored_shape = tuple(tensors[name].shape) if name in tensors else "absent"
        expected_shape = tuple(expected[name].shape) if name in expected else "absent"
        if stored_shape != expected_shape:
            raise UserError(
                f"The weight {name} of {origin} does not fit the model that it describes: "
                f"it is {stored_shape}, and should be {expected_shape}. Use another model."
            )
    network.load_state_dict(tensors, assign=assign)


def load(path: StrPath) -> MCJEPA | MedOS:
    """The model in a run folder or a weights file, on the CPU and in evaluation mode.

    An unfinished one is refused, unless `path` begins with UNFINISHED_PREFIX.
    """
    card = read_card(path)
    if card.unfinished:
        refuse_unless_asked(path, card.steps)
    model: MCJEPA | MedOS
    if card.vocabulary is None:
        model = MCJEPA(card.model)
    else:
        model = MedOS(
            MedOSConfig(backbone=card.model, heads=card.heads, vocabulary=card.vocabulary)
        )
    fill(model, safetensors.torch.load_file(weights_path(path)), path)
    return model.eval()
