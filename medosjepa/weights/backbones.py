"""Loading the backbone that `--model` or `--init` names: a run, a weights file or a public ViT."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from medosjepa.core.errors import UserError
from medosjepa.core.model_card import START_FILE, WEIGHTS_FILE, ModelCard
from medosjepa.core.observer import Observer
from medosjepa.core.settings.config import ModelConfig
from medosjepa.core.settings.model_names import (
    FOLDER_PREFIX,
    UNFINISHED_PREFIX,
    WEIGHTS_SUFFIXES,
    hub_repository,
    is_one_word,
)
from medosjepa.core.storage.files import StrPath
from medosjepa.mcjepa.backbone import NO_BACKBONE, Backbone
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.medos.model import MedOS
from medosjepa.training.saving import is_our_file
from medosjepa.weights import hub, store
from medosjepa.weights.importing import from_transformers, surgical
from medosjepa.weights.importing.from_checkpoint import from_checkpoint
from medosjepa.weights.store import STARTER_FILES, model_path, read_card


def load(path: StrPath) -> MCJEPA | MedOS:
    """The model that `path` names, as `--model` would, on the CPU and in evaluation mode."""
    return _open(path, Observer())[0]


def open_backbone(model: StrPath, observer: Observer) -> Backbone:
    """The backbone that `model` names, downloaded if need be.

    A timm model that our encoder cannot hold raises `BaselineOnly`.
    """
    loaded, card = _open(model, observer)
    network = loaded if isinstance(loaded, MCJEPA) else loaded.backbone
    is_starter = model_path(model).resolve() in [file.resolve() for file in STARTER_FILES.values()]
    return Backbone(network, card, is_starter, backbone_name(model))


def no_backbone() -> Backbone:
    """What stands in for the backbone of a model that has only signals: a tiny ViT of zeros."""
    shape = ModelConfig(image_size=32, patch_size=32, width=8, depth=1, heads=1).without_heads()
    network = MCJEPA(shape).eval().requires_grad_(False)
    for parameter in network.parameters():
        parameter.zero_()
    return Backbone(network, ModelCard(model=shape), name=NO_BACKBONE)


def _open(model: StrPath, observer: Observer) -> tuple[MCJEPA | MedOS, ModelCard]:
    name = str(model)
    path, hub_name = locate(model)
    if hub_name:
        if is_one_word(name):  # a timm model, which can be refused without the network
            from medosjepa.weights.importing import from_timm

            from_timm.reference_model({"architecture": name.partition(".")[0]}, name)
        path = download(hub_name, observer)
    is_weights = path.is_file() and path.suffix.lower() in WEIGHTS_SUFFIXES
    has_public_files = any(
        (path / file).is_file() for file in (hub.CONFIG_FILE, hub.PICKLED_WEIGHTS_FILE)
    )
    if has_public_files or (is_weights and not is_our_file(path)):
        network, known = _load_public(path, name, observer)
        origin = hub_name or known.name or "a public model's files"
        card = ModelCard(model=network.config, started_from=origin, public_sets=list(known.sets))
        return network, card
    ours = model.removeprefix(FOLDER_PREFIX) if isinstance(model, str) else model
    return store.load(ours), read_card(ours)


def backbone_name(model: StrPath) -> str:
    """A hub model's name, or else that of its folder or weights file, without the path to it."""
    path, hub_name = locate(model)
    path = Path(os.path.normpath(path.absolute()))
    if path.name in (WEIGHTS_FILE, START_FILE):  # every run has files of these names
        return path.parent.name if path.name == WEIGHTS_FILE else f"{path.parent.name}-start"
    return hub_name or (path.name if path.is_dir() else path.stem)


def locate(model: StrPath) -> tuple[Path, str | None]:
    """The path that `model` names, and the hub repository that it means instead, if any.

    A local path wins over a hub model of the same name, and only a `str` can name a hub model.
    """
    if not isinstance(model, str):
        return model_path(model), None
    path = model_path(model.removeprefix(FOLDER_PREFIX))
    is_local = path.exists() or model.startswith(UNFINISHED_PREFIX)
    return path, None if is_local else _hub_name(model)


def _hub_name(name: str) -> str | None:
    """The hub repository that `name` means, or None if `name` looks like a path."""
    if not is_one_word(name):
        return hub_repository(name)
    from medosjepa.weights.importing import from_timm

    if repository := from_timm.hub_name(name):
        return repository
    close = from_timm.close_name(name)
    raise UserError(
        f"The model {name} does not exist on this disk, and timm has none of that name. "
        + (f"Did you mean {close}? " if close else "")
        + "Give a run folder, a weights file, or a name such as facebook/dinov2-small."
    )


def download(name: str, observer: Observer) -> Path:
    """Fetch a hub model and return its folder. An unsupported one is refused before its weights."""
    if not hub.is_cached(name):
        observer.note(f"Downloading {name} from Hugging Face, once. Nothing of yours is sent.")
    if file := surgical.HUB_FILES.get(name.lower()):
        return hub.fetch(name, file)
    config_file = hub.fetch(name, hub.CONFIG_FILE)
    config = hub.read_json(config_file)
    if _is_timm(config):
        from medosjepa.weights.importing import from_timm

        from_timm.reference_model(config, name)
    else:
        from_transformers.family_of(config, name)
        hub.fetch(name, hub.PREPROCESSING_FILE)
    return hub.fetch(name, hub.SAFE_WEIGHTS_FILE).parent


def _is_timm(config: dict[str, Any]) -> bool:
    return "architecture" in config


def _load_public(
    path: Path, name: str, observer: Observer
) -> tuple[MCJEPA, surgical.PublicWeights]:
    """A public ViT from its folder or its weights file, and what is known of those weights."""
    folder = path if path.is_dir() else path.parent
    try:
        config_file = folder / hub.CONFIG_FILE
        config = hub.read_json(config_file) if config_file.is_file() else {}
        if "model_type" in config and not _is_timm(config):
            from_transformers.family_of(config, name)
        tensors, arguments = hub.read_checkpoint(path)
        known = surgical.recognise(path, arguments)
        if _is_timm(config):
            from medosjepa.weights.importing import from_timm

            known = replace(known, sets=config.get(hub.PUBLIC_SETS_KEY, known.sets))
            return from_timm.from_config(config, tensors, name), known
        if "model_type" in config:
            preprocessing = hub.read_json(folder / hub.PREPROCESSING_FILE)
            return from_transformers.from_config(config, preprocessing, tensors, name), known
        # A checkpoint often lies beside a config.json that describes something else.
        network = from_checkpoint(tensors, name, known)
        if known.name:
            observer.note(f"{name} is taken for {known.name}, with its authors' normalisation.")
        else:
            observer.warn(
                f"No {hub.CONFIG_FILE} describes {name}, so it is taken to have "
                f"{network.config.heads} attention head(s) and ImageNet's normalisation, unless "
                "pretrain is given --set model.heads, model.mean or model.std. If that is wrong, "
                "give the model's whole folder."
            )
        return network, known
    except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(
            f"The files of {name} do not describe a ViT that can be loaded ({error!r}). "
            "Download it again, or use another model."
        ) from error
