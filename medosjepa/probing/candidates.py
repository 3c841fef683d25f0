"""The encoders that `probe` compares: the user's, those they started from, and an untrained one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from medosjepa.core.model_card import ModelCard
from medosjepa.core.settings.config import ModelConfig
from medosjepa.mcjepa.backbone import Backbone
from medosjepa.mcjepa.frozen import FrozenEncoder, FrozenViT
from medosjepa.mcjepa.model import MCJEPA

Role = Literal["given", "start", "untrained"]


@dataclass
class Candidate:
    """An encoder to be probed."""

    name: str
    role: Role
    encoder: FrozenEncoder
    card: ModelCard  # it says which videos the encoder has seen
    start: str | None = None  # the name of the candidate from which its run was initialised

    @property
    def vit(self) -> MCJEPA | None:
        """Its network, unless it is a timm baseline."""
        return self.encoder.network if isinstance(self.encoder, FrozenViT) else None


def with_controls(given: list[Candidate], starts: Mapping[str, Backbone]) -> list[Candidate]:
    """The user's models, then those that their runs started from, then an untrained encoder.

    Args:
        starts: The initial model of each of `given` that has one, by the given model's name.
    """
    candidates = list(given)
    for candidate in given:
        if (start := starts.get(candidate.name)) is None:
            continue
        # The initial model may be a candidate already, and then it is probed only once.
        twin = next((c for c in candidates if c.vit and _same_encoder(c.vit, start.network)), None)
        if twin is None:
            name = f"start of {candidate.name}"
            twin = Candidate(name, "start", FrozenViT(start.network), start.card)
            candidates.append(twin)
        candidate.start = twin.name
    name = "untrained encoder" if any(each.name == "untrained" for each in given) else "untrained"
    blank_card = ModelCard(model=ModelConfig())
    return [*candidates, Candidate(name, "untrained", _untrained_encoder(candidates), blank_card)]


def pairs_to_compare(candidates: list[Candidate]) -> list[tuple[str, str]]:
    """Each of the user's models against its initial model, the first model and the untrained one.

    No pair is listed twice, in either order.
    """
    given = [candidate for candidate in candidates if candidate.role == "given"]
    proposed = [(model.name, model.start) for model in given if model.start]
    for reference in (given[0], candidates[-1]):
        proposed += [(model.name, reference.name) for model in given]
    pairs: list[tuple[str, str]] = []
    for name, against in proposed:
        if name != against and (name, against) not in pairs and (against, name) not in pairs:
            pairs.append((name, against))
    return pairs


def on_device(
    candidates: list[Candidate], device: torch.device
) -> Iterator[tuple[str, FrozenEncoder]]:
    """Each candidate's name and encoder. Only one encoder is on the device at a time."""
    for candidate in candidates:
        candidate.encoder.network.to(device)
        yield candidate.name, candidate.encoder
        candidate.encoder.network.cpu()


def _untrained_encoder(candidates: list[Candidate]) -> FrozenEncoder:
    """The cheapest ViT with random weights, or the smallest timm baseline if there is no ViT.

    So adding a baseline never changes the control of the other models. The seed is fixed, and the
    caller's RNG state is kept.
    """
    template: FrozenEncoder
    if vits := [each.vit for each in candidates if each.vit]:
        template = FrozenViT(min(vits, key=lambda vit: _relative_flops(vit.config)))
    else:
        template = min((each.encoder for each in candidates), key=_parameter_count)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return template.untrained()


def _parameter_count(encoder: FrozenEncoder) -> int:
    return sum(parameter.numel() for parameter in encoder.network.parameters())


def _relative_flops(config: ModelConfig) -> float:
    """The cost of a ViT's linear layers, up to a constant: depth x width^2 x tokens."""
    return config.depth * (config.width * config.image_size / config.patch_size) ** 2


def _same_encoder(one: MCJEPA, other: MCJEPA) -> bool:
    """Whether two encoders have the same weights, preprocessing and number of attention heads."""
    settings = {"image_size", "mean", "std", "heads"}
    weights = one.encoder.state_dict()
    other_weights = other.encoder.state_dict()
    return (
        one.config.model_dump(include=settings) == other.config.model_dump(include=settings)
        and weights.keys() == other_weights.keys()
        and all(torch.equal(weights[name], other_weights[name]) for name in weights)
    )
