"""A loaded MC-JEPA with its card, and the hash that identifies it."""

import hashlib
from dataclasses import dataclass

from torch import nn

from medosjepa.core.model_card import ModelCard
from medosjepa.core.settings.config import ModelConfig
from medosjepa.core.text import counted
from medosjepa.mcjepa.model import MCJEPA

NO_BACKBONE = "none (signals alone)"
# Stored runs hold hashes that cover these fields of ModelConfig, so this set never changes.
_ALWAYS_HASHED = frozenset(
    {"image_size", "patch_size", "width", "depth", "heads", "mean", "std"}
    | {"position_grid", "antialias_positions", "layer_scale", "registers", "mlp_ratio", "norm_eps"}
    | {"flow_width", "refiner_width", "projector_width"}
)
_HASHED_IF_ON = frozenset({"salience", "global_matching"})


@dataclass(frozen=True)
class Backbone:
    """A loaded backbone, and what is known of its training."""

    network: MCJEPA
    card: ModelCard  # for a public model it lists no videos, and datasets only if they are known
    is_starter: bool = False  # a model in the package, however it was named
    name: str = ""  # what reports and tables call it

    @property
    def description(self) -> str:
        """The name, the ViT's size and where its weights come from, in a few words."""
        if self.name == NO_BACKBONE:
            return self.name
        config = self.network.config
        history = [f"from {self.card.started_from}"] if self.card.started_from else []
        if self.card.steps:
            history.append(f"trained for {counted(self.card.steps, 'step')}")
        if self.card.unfinished:
            history.append("unfinished")
        size = f"width {config.width}, depth {config.depth}, {config.image_size} px"
        return f"{self.name} ({size}; {', '.join(history) or 'untrained'})"

    @property
    def is_untrained(self) -> bool:
        return not (self.card.steps or self.card.started_from)


def weights_hash(network: MCJEPA) -> str:
    """A hash of a model's settings and weights. It identifies the model in runs and cache keys."""
    return hash_with_weights(_hashed_settings(network.config), network)


def hash_with_weights(settings: str, network: nn.Module) -> str:
    digest = hashlib.sha256(settings.encode())
    for tensor in network.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:24]


def _hashed_settings(config: ModelConfig) -> str:
    """The JSON that is hashed. Other fields count only off their defaults, so more can be added."""
    changed = config.model_dump(exclude_defaults=True).keys() - _HASHED_IF_ON
    switched_on = {name for name in _HASHED_IF_ON if getattr(config, name)}
    return config.model_dump_json(include={*_ALWAYS_HASHED, *changed, *switched_on})
