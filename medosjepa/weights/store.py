"""Opening our models: a safetensors file with a JSON model card in its header."""

from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from medosjepa.core.errors import UserError
from medosjepa.core.model_card import FORMAT_VERSION, WEIGHTS_FILE, ModelCard
from medosjepa.core.settings.medos import MedOSConfig
from medosjepa.core.settings.model_names import UNFINISHED_PREFIX, hub_repository, missing_model
from medosjepa.core.storage.files import StrPath, check_format_version
from medosjepa.formats.cards import FIRST_STARTER, keep_flow_budgets, medos_for, migrated_card
from medosjepa.mcjepa.encoder import SharedEncoder
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.medos.model import MedOS
from medosjepa.segmenter.model import DECODER, Segmenter
from medosjepa.training.saving import read_header

STARTER = "starter"  # names the model in the package
STARTER_FILES = {
    name: Path(__file__).parents[1] / f"{name}.safetensors" for name in (STARTER, FIRST_STARTER)
}
STARTER_FILE = STARTER_FILES[STARTER]
_REMEDY = f"Give a run folder, or the {WEIGHTS_FILE} in it."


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
        header = read_header(path)
        check_format_version(path, header["format_version"], FORMAT_VERSION)
        return ModelCard.model_validate(migrated_card(header, path))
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


class without_init(TorchFunctionMode):
    """Inside, new modules draw no random weights, which takes longer than loading stored ones."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (nn.init.kaiming_uniform_, nn.init.normal_, nn.init.uniform_):
            return kwargs["tensor"]
        return function(*args, **kwargs or {})


def load(path: StrPath) -> MCJEPA | MedOS:
    """The model in a run folder or a weights file, on the CPU and in evaluation mode.

    An unfinished one is refused, unless `path` begins with UNFINISHED_PREFIX.
    """
    card = _finished_card(path)
    file = weights_path(path)
    header = read_header(file)
    model: MCJEPA | MedOS
    with without_init():
        if card.vocabulary is None:
            model = MCJEPA(card.model)
        else:
            config = MedOSConfig(backbone=card.model, heads=card.heads, vocabulary=card.vocabulary)
            model = medos_for(header, config)
    tensors = safetensors.torch.load_file(file)
    fill(model, {name: each for name, each in tensors.items() if _module(name) != DECODER}, path)
    if file != STARTER_FILE:  # the starter is this release's, in whichever format it was packed
        keep_flow_budgets(model, header)
    return model.eval()


def load_segmenter(path: StrPath) -> Segmenter:
    """The segmenter in a run folder or a weights file, on the CPU and in evaluation mode."""
    card = (
        _finished_card(path) if model_path(path).exists() or not hub_repository(str(path)) else None
    )
    if card is None or card.masks is None:
        remedy = f"--init {path}"
        if card and card.kind == "mcjepa" and "salience" in card.trained_heads:
            remedy += " --steps 0 --set segmenter_steps=1200"
        raise UserError(
            f"{path} has no segmenter. To get one with no labels, run `medosjepa pretrain videos/ "
            f"{remedy}` on video of 4 fps or more. With masks, run `medosjepa finetune DATASET "
            f"--model {path}`."
        )
    with without_init():
        segmenter = Segmenter(card.model, SharedEncoder(card.model), card.masks)
    tensors = safetensors.torch.load_file(weights_path(path))
    own = dict(segmenter.named_children())
    fill(segmenter, {name: each for name, each in tensors.items() if _module(name) in own}, path)
    return segmenter.eval().requires_grad_(False)


def _finished_card(path: StrPath) -> ModelCard:
    card = read_card(path)
    if card.unfinished and not str(path).startswith(UNFINISHED_PREFIX):
        raise UserError(
            f"{path} is unfinished: it was saved at step {card.steps} of a run that was stopped, "
            "or is still going. Repeat that run's command, which resumes it. To use these weights "
            f"as they are, name them {UNFINISHED_PREFIX}{path}"
        )
    return card


def _module(weight_name: str) -> str:
    return weight_name.partition(".")[0]
