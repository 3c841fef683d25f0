"""Rearranging a public ViT's weights, once they have timm's names, as our encoder holds them."""

import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor


def in_our_layout(tensors: dict[str, Tensor], rotary: bool) -> dict[str, Tensor]:
    """The weights as `SharedEncoder.vit` holds them. `rotary` says whether they are a DINOv3's."""
    tensors = joined(tensors, ("fc1_g", "fc1_x"), "fc1")  # a SwiGLU's gate comes first
    return _as_our_dinov3(tensors) if rotary else _with_our_positions(tensors)


def joined(tensors: dict[str, Tensor], parts: Sequence[str], whole: str) -> dict[str, Tensor]:
    """The weights, with each set of linear layers called `parts` stacked into one, `whole`.

    An incomplete set is left as it is, so that loading names the weight that does not fit.
    """
    tensors = dict(tensors)
    first = f".{parts[0]}."
    for name in [name for name in tensors if first in name]:
        names = [name.replace(first, f".{part}.") for part in parts]
        if all(each in tensors for each in names):
            tensors[name.replace(first, f".{whole}.")] = torch.cat([*map(tensors.pop, names)])
    return tensors


def _as_our_dinov3(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights with our names for the layer scales, and zeros for biases that no block has."""
    tensors = {re.sub(r"gamma_(\d)$", r"ls\1.gamma", name): t for name, t in tensors.items()}
    qkv_names = [name for name in tensors if name.endswith("qkv.weight")]
    for bias in ("q_bias", "v_bias"):
        if not any(name.endswith(bias) for name in tensors):
            for name in qkv_names:
                tensors[name.replace("qkv.weight", bias)] = torch.zeros(tensors[name].shape[1])
    return tensors


def _with_our_positions(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights, with their position embeddings in our encoder's layout.

    Without registers, our `pos_embed` has a row for the CLS token, so a missing one is added as
    zeros. With registers it covers only the patches, so any rows for the CLS and register tokens
    are added to those tokens instead.
    """
    positions = tensors["pos_embed"]
    prefix = positions.shape[1] - math.isqrt(positions.shape[1]) ** 2  # rows before the patches
    changed = {}
    if "reg_token" in tensors and prefix:
        changed["cls_token"] = tensors["cls_token"] + positions[:, :1]
        changed["pos_embed"] = positions[:, prefix:]
        if prefix > 1:
            changed["reg_token"] = tensors["reg_token"] + positions[:, 1:prefix]
    elif "reg_token" not in tensors and not prefix:
        changed["pos_embed"] = torch.cat([torch.zeros_like(positions[:, :1]), positions], 1)
    return tensors | changed
