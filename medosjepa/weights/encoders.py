"""Opening the model of `probe` or `encode`: one of our backbones, or else a timm baseline."""

from medosjepa.core.observer import Observer
from medosjepa.core.storage.files import StrPath
from medosjepa.mcjepa.backbone import Backbone
from medosjepa.mcjepa.frozen import FrozenEncoder, FrozenViT
from medosjepa.weights import hub
from medosjepa.weights.backbones import locate, open_backbone
from medosjepa.weights.importing.layout import BaselineOnly


def open_encoder(model: StrPath, observer: Observer) -> tuple[FrozenEncoder, Backbone | None]:
    """The encoder that `model` names, and the backbone that holds it. A timm baseline has none."""
    try:
        backbone = open_backbone(model, observer)
    except BaselineOnly:
        pass  # it is loaded outside this block, so that the refused model's weights are freed first
    else:
        return FrozenViT(backbone.network), backbone
    from medosjepa.weights.timm_baseline import load_baseline  # timm is slow to import

    path, hub_name = locate(model)
    if hub_name:
        hub.fetch(hub_name, hub.CONFIG_FILE)
        path = hub.fetch(hub_name, hub.SAFE_WEIGHTS_FILE).parent
    return load_baseline(path, str(model)), None
