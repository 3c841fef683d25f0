"""Whatever `--model` may name: a run, a weights file, or a public ViT."""

import re
from dataclasses import dataclass
from pathlib import Path

from medosjepa.files import StrPath
from medosjepa.io import public_vits
from medosjepa.io.weights import ModelCard, load, read_card
from medosjepa.models.mcjepa import MCJEPA


@dataclass(frozen=True)
class Backbone:
    network: MCJEPA
    card: ModelCard | None  # None for a public model, of whose training videos nothing is known


def open_backbone(model: StrPath) -> Backbone:
    path, name = Path(model), str(model)
    if (path / public_vits.CONFIG_FILE).is_file():
        return Backbone(public_vits.load_public_vit(path, name), None)
    if _is_hub_name(model):
        return Backbone(public_vits.load_public_vit(public_vits.download(name), name), None)
    network = load(path)
    return Backbone(network if isinstance(network, MCJEPA) else network.backbone, read_card(path))


def _is_hub_name(model: StrPath) -> bool:
    """A mistyped path must not be sent to the hub, since it could name a patient."""
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model, re.ASCII):
        return False
    owner = model.partition("/")[0]
    return owner != "runs" and not Path(owner).exists() and not model.endswith(".safetensors")
