"""The modules of a ViT (Dosovitskiy et al., ICLR 2021), which `SharedEncoder` runs.

Their weights have timm's names and order, so public models load and ours export. timm itself takes
longer to import than torch, and so is left to those two jobs.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medosjepa.compute.ops import attention, linear
from medosjepa.core.settings.config import ModelConfig
from medosjepa.mcjepa.rotary import rotated

_INITIAL_DEVIATION = 0.02  # of the weights and the positions


def _output(values: Tensor, layer: nn.Linear, gamma: Tensor | None) -> Tensor:
    """A branch's last layer, with each output channel times `gamma`."""
    if gamma is None:
        return linear(values, layer.weight, layer.bias)
    return linear(values, gamma[:, None] * layer.weight, gamma * layer.bias)


class Attention(nn.Module):
    """Self-attention. As in DINOv3, a rotary model has its biases apart, and mostly no key's."""

    q_bias: Tensor
    k_bias: Tensor
    v_bias: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.key_bias = config.key_bias
        if config.rotary_base:
            for name in ["q_bias", "v_bias"] + (["k_bias"] if self.key_bias else []):
                self.register_parameter(name, nn.Parameter(torch.zeros(width)))
        self.qkv = nn.Linear(width, 3 * width, bias=not config.rotary_base)
        self.proj = nn.Linear(width, width)

    def forward(
        self,
        tokens: Tensor,
        rotation: Tensor | None = None,
        cls_only: bool = False,
        gamma: Tensor | None = None,
    ) -> Tensor:
        """What each of `tokens`, (B, tokens, width), finds, or with `cls_only` the first alone."""
        projected = linear(tokens, self.qkv.weight, self._bias())
        queries, keys, values = (
            each.transpose(1, 2) for each in projected.unflatten(2, (3, self.heads, -1)).unbind(2)
        )
        if rotation is not None:
            queries, keys = rotated(queries, rotation), rotated(keys, rotation)
        if cls_only:
            queries = queries[:, :, :1]
        found = attention(queries, keys, values)
        return _output(found.transpose(1, 2).flatten(2), self.proj, gamma)

    def _bias(self) -> Tensor:
        if self.qkv.bias is not None:
            return self.qkv.bias
        key = self.k_bias if self.key_bias else torch.zeros_like(self.q_bias)
        return torch.cat([self.q_bias, key, self.v_bias])


class Mlp(nn.Module):
    """Two layers around a GELU, or a SwiGLU (Shazeer, arXiv:2002.05202) whose gates come first."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        hidden = int(config.width * config.mlp_ratio)
        self.swiglu = config.swiglu
        self.fc1 = nn.Linear(config.width, 2 * hidden if self.swiglu else hidden)
        self.fc2 = nn.Linear(hidden, config.width)

    def forward(self, tokens: Tensor, gamma: Tensor | None = None) -> Tensor:
        hidden = linear(tokens, self.fc1.weight, self.fc1.bias)
        if self.swiglu:
            gates, hidden = hidden.chunk(2, -1)
            hidden = F.silu(gates) * hidden
        else:
            hidden = F.gelu(hidden)
        return _output(hidden, self.fc2, gamma)


class Residual(nn.Module):
    """Adds a branch to the tokens, times any LayerScale (Touvron et al., ICCV 2021)."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(config.width)) if config.layer_scale else None

    def forward(
        self, tokens: Tensor, branch: Callable[[Tensor | None], Tensor], scale: Tensor | None
    ) -> Tensor:
        """`branch` takes a factor on its channels. `scale`, (B, 1, 1), is one on each image."""
        # In training, scaling the branch's weights saves three passes over its tokens.
        if self.gamma is None or torch.is_grad_enabled():
            found = branch(self.gamma)
        else:
            found = branch(None)
            scale = self.gamma if scale is None else scale * self.gamma
        return tokens + found if scale is None else torch.addcmul(tokens, found, scale)


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(config.width, config.norm_eps)
        self.attn = Attention(config)
        self.ls1 = Residual(config)
        self.norm2 = nn.LayerNorm(config.width, config.norm_eps)
        self.mlp = Mlp(config)
        self.ls2 = Residual(config)

    def forward(
        self, tokens: Tensor, rotation: Tensor | None, scales: Tensor | None, cls_only: bool
    ) -> Tensor:
        """The next tokens, (B, tokens, width), or with `cls_only` the first alone.

        Args:
            scales: (B, 2), factors on the attention's branch and the MLP's.
        """
        first, second = (None, None) if scales is None else scales.T[..., None, None]
        attend = partial(self.attn, self.norm1(tokens), rotation, cls_only)
        tokens = self.ls1(tokens[:, :1] if cls_only else tokens, attend, first)
        return self.ls2(tokens, partial(self.mlp, self.norm2(tokens)), second)


class PatchEmbedding(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, config.width, config.patch_size, config.patch_size)

    def forward(self, images: Tensor) -> Tensor:
        """The tokens (B, h, w, width) of normalised images (B, 3, H, W)."""
        return self.proj(images).permute(0, 2, 3, 1)


class ViT(nn.Module):
    """All the weights, drawn at random."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.grid = config.position_grid or config.image_size // config.patch_size
        self.num_prefix_tokens = 1 + config.registers

        def tokens(count: int, deviation: float) -> nn.Parameter:
            return nn.Parameter(nn.init.normal_(torch.empty(1, count, config.width), std=deviation))

        self.cls_token = tokens(1, 1e-6)
        self.reg_token = tokens(config.registers, 1e-6) if config.registers else None
        # With registers, only the patches have positions.
        positions = self.grid**2 + (0 if config.registers else 1)
        self.pos_embed = None if config.rotary_base else tokens(positions, _INITIAL_DEVIATION)
        self.patch_embed = PatchEmbedding(config)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.norm = nn.LayerNorm(config.width, config.norm_eps)
        for layer in self.blocks.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=_INITIAL_DEVIATION)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)


def mlp_ratio_for(hidden_width: int, width: int) -> float:
    """The `mlp_ratio` that gives an MLP this many hidden channels.

    `width * mlp_ratio` is rounded down, so the plain quotient can lose a channel.
    """
    ratio = hidden_width / width
    return ratio if int(width * ratio) == hidden_width else math.nextafter(ratio, math.inf)
