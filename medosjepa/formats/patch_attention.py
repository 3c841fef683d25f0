"""Patch attention, for inference only. The MedOS models of format 2 have it by default."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from medosjepa.core.settings.medos import MedOSConfig
from medosjepa.formats.design_2 import Design2, design_2_parts, with_wider_readouts
from medosjepa.mcjepa.frame_features import FrameFeatures, split_patches
from medosjepa.medos.layers import Standardise
from medosjepa.medos.memory import Memory, Recall
from medosjepa.medos.network import Observation

_HEADS = ["action", "risk"]  # whose linear read-outs see the attended patches


class WithPatchAttention(Design2):
    """A MedOS whose System 1 and linear read-outs also see a few attended patch tokens."""

    def __init__(self, config: MedOSConfig, layers: int, queries: int) -> None:
        width = config.backbone.width
        parts = with_wider_readouts(design_2_parts(config, fused=2), _HEADS, width)
        super().__init__(config, layers, parts)
        self.attention = PatchAttention(width, queries, config.heads.fast_width)

    def new_memory(self) -> Memory:
        return _PatchMemory(super().new_memory(), super().new_memory())

    def _fast_state(self, fused: Tensor, observation: Observation) -> Tensor:
        attended, _ = self._attend(observation)
        return super()._fast_state(torch.cat([fused, attended], 1), observation)

    def _direct_inputs(self, visual: Tensor, observation: Observation) -> dict[str, Tensor]:
        inputs = super()._direct_inputs(visual, observation)
        _, mean_token = self._attend(observation)
        return inputs | {head: torch.cat([inputs[head], mean_token], 1) for head in _HEADS}

    def _attend(self, observation: Observation) -> tuple[Tensor, Tensor]:
        recall = observation.recall
        assert isinstance(recall, _PatchRecall)
        usual = None
        if self.config.heads.relative_appearance:
            usual = self.attention.scale(recall.mean_patch) * self._trust_in_mean(recall)
        return self.attention(observation.present.patches, usual)


class PatchAttention(nn.Module):
    """Attention pooling of a frame's patch tokens. Salience biases each query."""

    def __init__(self, width: int, queries: int, fast_width: int) -> None:
        super().__init__()
        self.scale = Standardise(width)
        self.queries = nn.Parameter(torch.zeros(queries, width))
        self.sharpness = nn.Parameter(torch.ones(queries))
        self.project = nn.Sequential(
            nn.Flatten(),
            nn.Identity(),  # training had dropout here, and the weights are named by position
            nn.Linear(queries * (width + 2), fast_width),
            nn.LayerNorm(fast_width),
            nn.SiLU(),
        )

    def forward(self, patches: Tensor, usual: Tensor | None) -> tuple[Tensor, Tensor]:
        """What the queries found, (B, d1), and their mean token, (B, width), standardised.

        Args:
            patches: as in `FrameFeatures`.
            usual: (B, width), a standardised token that is taken off what the queries found.
        """
        tokens, places, log_salience = split_patches(patches)
        tokens = self.scale(tokens)
        logits = self.queries @ tokens.mT * tokens.shape[2] ** -0.5
        attention = (logits + self.sharpness[:, None] * log_salience[:, None]).softmax(2)
        found = attention @ tokens
        relative = found if usual is None else found - usual[:, None]
        return self.project(torch.cat([relative, 4 * attention @ places], 2)), found.mean(1)


@dataclass(frozen=True)
class _PatchRecall(Recall):
    mean_patch: Tensor  # (B, width), the mean of the kept patch tokens over the video so far


@dataclass(frozen=True)
class _PatchMemory:
    """A `Memory` with a second one, whose last slot is the mean of the patch tokens."""

    frames: Memory
    patches: Memory

    def add(self, features: FrameFeatures, times: Tensor) -> Recall:
        mean_patch = self.patches.add(_mean_token(features), times).visual[:, -1]
        return _PatchRecall(**vars(self.frames.add(features, times)), mean_patch=mean_patch)

    def of_stills(self, features: FrameFeatures) -> Recall:
        mean_patch = _mean_token(features).visual
        return _PatchRecall(**vars(self.frames.of_stills(features)), mean_patch=mean_patch)


def _mean_token(features: FrameFeatures) -> FrameFeatures:
    return replace(features, visual=split_patches(features.patches)[0].mean(1))
