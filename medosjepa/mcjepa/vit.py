"""Building the timm ViT that a `ModelConfig` describes."""

import math
from functools import partial
from typing import Any

from timm.layers import SwiGLUPacked
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from medosjepa.core.settings.config import ModelConfig
from medosjepa.mcjepa.rotary import RotaryAttention


def build_vit(config: ModelConfig) -> VisionTransformer:
    """The ViT's modules, with random weights. `SharedEncoder` runs them."""
    gated: dict[str, Any] = {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
    vit = VisionTransformer(
        img_size=(config.position_grid or 0) * config.patch_size or config.image_size,
        patch_size=config.patch_size,
        embed_dim=config.width,
        depth=config.depth,
        num_heads=config.heads,
        # timm counts the gate's channels too.
        mlp_ratio=timm_mlp_ratio(config) * (2 if config.swiglu else 1),
        init_values=1.0 if config.layer_scale else None,
        reg_tokens=config.registers,
        pos_embed="none" if config.rotary_base else "learn",
        # With registers, timm adds positions to the patches alone.
        no_embed_class=config.registers > 0,
        norm_layer=partial(nn.LayerNorm, eps=config.norm_eps),
        num_classes=0,
        dynamic_img_size=True,
        **(gated if config.swiglu else {}),
    )
    if config.rotary_base:
        for block in vit.blocks:
            block.attn = RotaryAttention(block.attn, vit.num_prefix_tokens, config.key_bias)
    return vit


def mlp_ratio_for(hidden_width: int, width: int) -> float:
    """The `mlp_ratio` that gives an MLP this many hidden channels.

    timm rounds `width * mlp_ratio` down, so the plain quotient can lose a channel.
    """
    ratio = hidden_width / width
    return ratio if int(width * ratio) == hidden_width else math.nextafter(ratio, math.inf)


def timm_mlp_ratio(config: ModelConfig) -> float:
    """The model's `mlp_ratio` in whole channels, so that twice it gives twice as many."""
    return mlp_ratio_for(int(config.width * config.mlp_ratio), config.width)
