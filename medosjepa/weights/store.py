"""Saving and loading our models: a safetensors file with a JSON model card in its header."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import safetensors.torch
from pydantic import BaseModel, field_validator
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

import medosjepa
from medosjepa.core.config import HeadsConfig, MedOSConfig, ModelConfig, Vocabulary
from medosjepa.core.errors import UserError
from medosjepa.core.files import StrPath, check_format_version, write_atomically
from medosjepa.core.model_names import UNFINISHED_PREFIX, missing_model
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.medos.model import MedOS
from medosjepa.weights.unfinished import record_shows_a_kill, refuse_unless_asked

FORMAT_VERSION = 2
WEIGHTS_FILE = "model.safetensors"
START_FILE = "start.safetensors"  # a run's copy of its first weights, unless they are random
STARTER = "starter"  # names the model in the package
FIRST_STARTER = "starter-1"  # the one of format 1, from which stored runs and embeddings came
STARTER_FILES = {
    name: Path(medosjepa.__file__).with_name(f"{name}.safetensors")
    for name in (STARTER, FIRST_STARTER)
}
STARTER_FILE = STARTER_FILES[STARTER]
MCJEPA_HEADS = ("flow", "content", "salience")  # as a card's `trained_heads` names them
_HEADER_KEY = "medosjepa"
_REMEDY = f"Give a run folder, or the {WEIGHTS_FILE} in it."


class ModelCard(BaseModel):
    """The settings and provenance of a weights file.

    It holds no file names, since one could name a patient.
    """

    format_version: int = FORMAT_VERSION
    kind: Literal["mcjepa", "medos"] = "mcjepa"
    model: ModelConfig  # with the preprocessing: image_size, mean and std
    heads: HeadsConfig = HeadsConfig()  # of a MedOS
    vocabulary: Vocabulary | None = None  # of a MedOS: its classes, inputs and sample rate
    steps: int = 0  # of training
    unfinished: bool = False  # whether it was saved before its run ended in order
    started_from: str | None = None  # a hub model's name, or a few words on other initial weights
    taught_by: str | None = None  # the same, for the model that `--teacher` named
    trained_heads: list[str] = []
    video_hashes: list[str] = []  # fingerprints of the videos that the model has seen
    public_videos: list[str] = []  # the names of those that belong to a public dataset
    public_sets: list[str] = []  # the datasets that its public weights or teacher were trained on

    @field_validator("heads", mode="before")
    @classmethod
    def _first_design_unless_named(cls, heads: object) -> object:
        return {"design": 1, **heads} if isinstance(heads, dict) else heads

    def with_videos(self, videos: Iterable[tuple[str, str | None]]) -> "ModelCard":
        """A copy that also lists `videos`: each a hash, and its public dataset's name for it."""
        hashes = set(self.video_hashes)
        public = set(self.public_videos)
        for video_hash, public_id in videos:
            hashes.add(video_hash)
            if public_id:
                public.add(public_id)
        return self.model_copy(
            update={"video_hashes": sorted(hashes), "public_videos": sorted(public)}
        )

    def with_videos_of(self, other: "ModelCard") -> "ModelCard":
        """A copy that also lists the videos that `other` has seen."""
        hashes = sorted({*self.video_hashes, *other.video_hashes})
        public = sorted({*self.public_videos, *other.public_videos})
        sets = sorted({*self.public_sets, *other.public_sets})
        return self.model_copy(
            update={"video_hashes": hashes, "public_videos": public, "public_sets": sets}
        )


def save_weights(path: Path, model: nn.Module, card: ModelCard) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    # safetensors' own save_file would make the file unreadable to other users.
    write_atomically(path, safetensors.torch.save(tensors, {_HEADER_KEY: card.model_dump_json()}))


def mark_finished(path: Path) -> None:
    """Record in a weights file that its run has ended in order."""
    card = read_card(path)
    if card.unfinished:
        header = {_HEADER_KEY: card.model_copy(update={"unfinished": False}).model_dump_json()}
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


def is_our_file(path: Path) -> bool:
    """Whether `path` is a safetensors file with a model card."""
    try:
        with safe_open(path, "pt") as file:
            return _HEADER_KEY in (file.metadata() or {})
    except (SafetensorError, OSError):
        return False


def read_card(model: StrPath) -> ModelCard:
    """The model card of a run folder or a weights file, read without loading the weights."""
    path = weights_path(model)
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_HEADER_KEY])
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
