"""Our encoder from a public ViT's weights, once they have timm's names."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from medosjepa.core.errors import UserError
from medosjepa.core.settings.config import ModelConfig
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.mcjepa.vit import mlp_ratio_for
from medosjepa.weights.store import fill, without_init

_USUAL_HEAD_WIDTH = 64  # channels of an attention head, assumed when no config gives the heads
# DINOv2 stores positions for 518 px, and was trained mostly at 224, which is ten times cheaper.
_WORKING_SIZES = {518: 224}
# timm's names for all the weights that our encoder can hold.
KNOWN_WEIGHT = re.compile(
    r"cls_token|reg_token|pos_embed|patch_embed\.proj\.|norm\.|blocks\.\d+\."
    r"(norm[12]\.|ls[12]\.|gamma_[12]|attn\.(qkv\.|proj\.|[qv]_bias)|mlp\.fc)"
)


class BaselineOnly(UserError):
    """A timm model that our encoder cannot hold. `probe` and `encode` let timm run it."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}, so it serves only as a baseline for probe and encode. Here, use a plain "
            "ViT, DeiT III, DINOv2 or DINOv3, such as facebook/dinov2-small."
        )


def from_tensors(tensors: dict[str, Tensor], name: str, **settings: Any) -> MCJEPA:
    """An MC-JEPA sized by the weights' shapes. `settings` gives the fields that they don't show."""
    rotary = "rotary_base" in settings
    needed = ["patch_embed.proj.weight", "cls_token", "blocks.0.mlp.fc2.weight"]
    for weight in needed if rotary else [*needed, "pos_embed"]:
        if weight not in tensors:
            raise UserError(
                f"{name} has no weight called {weight}, so it is not a medosjepa model or a ViT "
                "in timm's layout. Give a run folder, or a public model's whole folder."
            )
    tensors = in_our_layout(tensors, rotary)
    width, _, patch, _ = tensors["patch_embed.proj.weight"].shape
    hidden_width = tensors["blocks.0.mlp.fc2.weight"].shape[1]
    if not rotary:
        grid = math.isqrt(tensors["pos_embed"].shape[1])
        side = _WORKING_SIZES.get(grid * patch, grid * patch)
        settings |= {"position_grid": grid, "image_size": side}
    config = ModelConfig(
        patch_size=patch,
        width=width,
        depth=len({key.split(".")[1] for key in tensors if key.startswith("blocks.")}),
        layer_scale="blocks.0.ls1.gamma" in tensors,
        registers=tensors["reg_token"].shape[1] if "reg_token" in tensors else 0,
        mlp_ratio=mlp_ratio_for(hidden_width, width),
        swiglu=len(tensors.get("blocks.0.mlp.fc1.weight", ())) == 2 * hidden_width,
        key_bias="blocks.0.attn.k_bias" in tensors,
        **{"heads": max(width // _USUAL_HEAD_WIDTH, 1), **settings},
    ).without_heads()
    with without_init():
        model = MCJEPA(config)
    fill(model.encoder.vit, tensors, name)
    return model.eval()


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
