"""The public weights that `pretrain` starts from if it is told nothing else: DINOv2.

Oquab et al., TMLR 2024. Its weights are under the Apache 2.0 licence.
"""

from medosjepa.core.observer import Observer
from medosjepa.core.settings.config import ModelConfig
from medosjepa.weights import hub
from medosjepa.weights.backbones import download

_SMALL = "facebook/dinov2-small"
_BASE = "facebook/dinov2-base"
_WIDTHS = {_SMALL: 384, _BASE: 768}


def default_start_name(preset: str) -> str:
    """The model that goes with a device's default preset."""
    return _BASE if preset == "base" else _SMALL


def default_start_shape(preset: str) -> ModelConfig:
    """That model's architecture, for trying its training step without a download."""
    width = _WIDTHS[default_start_name(preset)]
    return ModelConfig(
        image_size=224,
        patch_size=14,
        width=width,
        depth=12,
        heads=width // 64,
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
        position_grid=37,
        antialias_positions=False,
        layer_scale=True,
    ).without_heads()


def fetch_default_start(preset: str, observer: Observer) -> str | None:
    """Bring that model into the cache, and name it as `--init` would.

    If the hub does not give it, this is the small model if that is cached, and else None.
    """
    name = default_start_name(preset)
    try:
        download(name, observer)
    except hub.NotFetched:
        observer.note(f"{name} is not on this disk, and cannot be fetched from Hugging Face.")
        if not hub.is_cached(_SMALL):
            return None
        name = _SMALL
    return name
