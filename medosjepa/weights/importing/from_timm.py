"""Import of ViTs in timm's layout, from a folder with a config.json."""

import math
import re
from typing import Any

import timm
import torch
from timm.layers import RotaryEmbeddingDinoV3
from timm.models.eva import Eva, EvaAttention, EvaBlock
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from medosjepa.core.errors import UserError
from medosjepa.core.settings.config import ModelConfig
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.mcjepa.vit import mlp_ratio_for
from medosjepa.weights.importing.layout import in_our_layout
from medosjepa.weights.store import fill

_UNUSED = ("head.", "mask_token")  # prefixes of the weights that our encoder has no place for
_USUAL_HEAD_WIDTH = 64  # channels of an attention head, assumed when no config gives the heads
# DINOv2 stores positions for 518 px, and was trained mostly at 224, which is ten times cheaper.
_WORKING_SIZES = {518: 224}
_TOLERANCE = 1e-3  # relative and absolute, between our CLS token and timm's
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


def hub_name(name: str) -> str | None:
    """The hub repository of a timm model's weights, or None if timm has no such model."""
    if not timm.is_model(name):
        return None
    try:
        published = timm.get_pretrained_cfg(name)
    except RuntimeError:  # an unknown tag
        published = None
    if published is None or not published.hf_hub_id:
        others = timm.list_pretrained(f"{name.partition('.')[0]}.*")[:3] or ["another name"]
        raise UserError(f"timm has no published weights for {name}. Use {' or '.join(others)}.")
    return published.hf_hub_id


def reference_model(published: dict[str, Any], name: str) -> VisionTransformer | Eva:
    """timm's own model for a config.json, on the meta device. It must be a ViT with a CLS token."""
    architecture = str(published["architecture"])
    if not timm.is_model(architecture):
        raise UserError(
            f"{name} is a {architecture}, which timm {timm.__version__} does not have. Upgrade "
            "timm, or use another model."
        )
    try:
        with torch.device("meta"):
            model = _build(published)
    except (TypeError, ValueError, RuntimeError, AssertionError):
        model = None
    if model is None or type(model) not in (VisionTransformer, Eva) or model.cls_token is None:
        raise BaselineOnly(f"{name} is a {architecture}, not a plain ViT with a CLS token")
    difference = _difference_from_dinov3(model) if isinstance(model, Eva) else None
    unknown = (f"weight {key}" for key in model.state_dict() if not KNOWN_WEIGHT.match(key))
    if difference := difference or next(unknown, None):
        raise BaselineOnly(
            f"{name} is a {architecture}, whose {difference} our encoder does not reproduce"
        )
    return model


def _build(published: dict[str, Any], **changes: Any) -> Any:
    """timm's model for a config.json, without a classifier and with random weights."""
    arguments = {**published.get("model_args", {}), "pretrained": False, "num_classes": 0}
    architecture = str(published["architecture"]).partition(".")[0]
    return timm.models.model_entrypoint(architecture)(**arguments | changes)


def _difference_from_dinov3(model: Any) -> str | None:
    """The part in which an `Eva` is no DINOv3, if any. timm builds many families as that class."""
    rope = model.rope
    if model.pos_embed is not None or type(rope) is not RotaryEmbeddingDinoV3:
        return "positions"
    block = model.blocks[0]
    if type(block) is not EvaBlock or not isinstance(model.norm, nn.LayerNorm):
        return "normalisation"
    if type(block.attn) is not EvaAttention or block.attn.qkv is None:
        return "attention"
    # Some versions of timm pass `rope_rotate_half` to the blocks alone.
    pairs_halves = rope.rotate_half and block.attn.rotate_half
    if not pairs_halves or rope.grid_offset or rope.grid_indexing != "ij":
        return "rotary positions"
    return None


def from_config(published: dict[str, Any], tensors: dict[str, Tensor], name: str) -> MCJEPA:
    """An MC-JEPA without heads from a timm config.json and weights, checked against timm."""
    reference = reference_model(published, name)
    preprocessing = {**reference.pretrained_cfg, **published.get("pretrained_cfg", published)}  # type: ignore[dict-item]
    tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(_UNUSED)}
    fill(reference, tensors, name, assign=True)
    block: Any = reference.blocks[0]
    rotary = {}
    if isinstance(reference, Eva):
        _make_buffers(reference, published)
        stated_size = published.get("pretrained_cfg", published).get("input_size")
        rotary = {
            "rotary_base": reference.rope.temperature,
            "image_size": (stated_size or reference.patch_embed.img_size)[-1],
        }
    variant = f"{name} is a variant of the ViT that our encoder does not reproduce"
    if len(set(reference.patch_embed.grid_size)) > 1 and not rotary:
        raise BaselineOnly(variant)  # our position embeddings are square
    try:
        model = from_tensors(
            tensors,
            name,
            heads=block.attn.num_heads,
            norm_eps=block.norm1.eps,
            mean=preprocessing["mean"],
            std=preprocessing["std"],
            **rotary,
        )
    except (UserError, ValueError) as error:  # the weights fit timm's model, so they are sound
        raise BaselineOnly(variant) from error
    # Weights of the right shapes can still belong to another network, such as one with another
    # activation. So both models encode a test pattern, and must agree.
    side = reference.patch_embed.grid_size[0] * model.config.patch_size
    image = torch.linspace(0, 1e3, 3 * side**2).sin().abs().view(1, 3, side, side)
    with torch.inference_mode():
        normalised = (image - model.encoder.mean) / model.encoder.std
        expected = reference.eval().forward_features(normalised)[:, 0]
        if not torch.allclose(model.encode(image), expected, _TOLERANCE, _TOLERANCE):
            raise BaselineOnly(variant)
    return model


def _make_buffers(reference: Any, published: dict[str, Any]) -> None:
    """Give a DINOv3 from the meta device the constants that its weights file does not hold."""
    one_block = _build(published, depth=1)
    reference.rope = one_block.rope
    for block in reference.blocks:
        block.attn.k_bias = one_block.blocks[0].attn.k_bias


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
    model = MCJEPA(config)
    fill(model.encoder.vit, tensors, name)
    return model.eval()
