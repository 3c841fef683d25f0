"""Mimetic initialisation (Trockman and Kolter, ICML 2023): attention that starts out local.

A ViT from plain random weights spends most of a short run finding out which patches are neighbours.
"""

import math
from typing import Any

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from medosjepa.compute.ops import pixel_grid

_FREQUENCIES = (0.15, 1.6)  # the range of the positions' waves, in radians a patch


@torch.no_grad()
def mimetic_init(vit: VisionTransformer) -> None:
    """Redraw the positions and the attention's weights, from torch's global generator."""
    width = vit.embed_dim
    if vit.pos_embed is not None:
        rows, columns = vit.patch_embed.grid_size
        places = pixel_grid(rows, columns, vit.pos_embed.device).flatten(2)[0].T
        directions = torch.rand(width) * math.pi
        waves = torch.stack([directions.cos(), directions.sin()]) * torch.linspace(
            *_FREQUENCIES, width
        )
        # Near patches get like embeddings.
        vit.pos_embed[0, -rows * columns :] = (
            places @ waves + 2 * math.pi * torch.rand(width)
        ).sin()
    for block in vit.blocks:
        attention: Any = block.attn
        queries, key_noise, output_noise = torch.randn(3, width, width) / math.sqrt(width)
        values = nn.init.orthogonal_(torch.empty(width, width))
        # Keys resemble queries, so a token attends to those like it. The output undoes the values
        # with the sign reversed, so a block takes a token's surroundings away from it.
        keys = 0.8 * queries + 0.6 * key_noise
        sharpness, output = 1.25, 0.57 * (output_noise - values.T)
        if block is vit.blocks[-1]:
            # Not in the paper: the CLS token has to gather the patches, so this block starts out
            # adding their mean.
            sharpness, output = 0.25, 0.7 * values.T
        attention.qkv.weight.copy_(torch.cat([sharpness * queries, sharpness * keys, 0.7 * values]))
        attention.proj.weight.copy_(output)
