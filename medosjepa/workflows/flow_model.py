"""The model of `flow`: one with a flow head, or any ViT with the starter's refiner."""

from typing import cast

import torch

from medosjepa.core.observer import Observer
from medosjepa.core.settings.choices import choice
from medosjepa.core.settings.config import Quality
from medosjepa.core.storage.files import StrPath
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.weights.backbones import open_backbone
from medosjepa.weights.starter import load_starter


def open_flow_model(model: StrPath, device: torch.device, observer: Observer) -> MCJEPA:
    """The model that `model` names, on `device` and ready to estimate flow."""
    backbone = open_backbone(model, observer)
    network = backbone.network
    if backbone.is_starter:
        observer.note("Using the starter model, which learned flow from generated scenes.")
    if not network.config.flow_width:
        observer.note(f"{model} has no flow head, so the starter's refiner finishes its matches.")
        network.borrow_refiner(load_starter())
        if backbone.is_untrained:
            observer.warn(f"The ViT of {model} is untrained, so expect rough flow.")
    elif "flow" not in backbone.card.trained_heads:
        observer.warn(f"The flow head of {model} is untrained, so expect rough flow.")
    return network.to(device)


def checked_quality(quality: str) -> Quality:
    """The value of `--quality`, in lower case."""
    return cast(Quality, choice("--quality", quality))
