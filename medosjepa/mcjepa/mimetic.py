"""Mimetic initialisation (Trockman and Kolter, ICML 2023): attention that starts out as if trained.

The paper's sinusoidal positions are left out. The flow head comes to lean on them, and then fails
on any other patch grid than that of training.
"""

import math
from typing import Any

import torch
from torch import nn

from medosjepa.mcjepa.vit import ViT


@torch.no_grad()
def mimetic_init(vit: ViT) -> None:
    """Redraw the attention's weights, from torch's global generator."""
    width = len(vit.norm.weight)
    for block in vit.blocks:
        attention: Any = block.attn
        queries, key_noise, output_noise = torch.randn(3, width, width) / math.sqrt(width)
        values = nn.init.orthogonal_(torch.empty(width, width))
        # Keys resemble queries, so a token attends to those like it. The output undoes the values
        # with the sign reversed, so a block takes from a token what it shares with those.
        keys = 0.8 * queries + 0.6 * key_noise
        sharpness, output = 1.25, 0.57 * (output_noise - values.T)
        if block is vit.blocks[-1]:
            # Not in the paper: the CLS token has to gather the patches, so this block starts out
            # adding their mean.
            sharpness, output = 0.25, 0.7 * values.T
        attention.qkv.weight.copy_(torch.cat([sharpness * queries, sharpness * keys, 0.7 * values]))
        attention.proj.weight.copy_(output)
