"""Import of timm's ViTs, from a folder with a config.json.

timm takes longer to import than torch, so this module is imported only where it is needed.
"""

import difflib
from typing import Any

import timm
import torch
from timm.layers import RotaryEmbeddingDinoV3
from timm.models.eva import Eva, EvaAttention, EvaBlock
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from medosjepa.core.errors import UserError
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.weights.importing.layout import KNOWN_WEIGHT, BaselineOnly, from_tensors
from medosjepa.weights.store import fill

_UNUSED = ("head.", "mask_token")  # prefixes of the weights that our encoder has no place for
_TOLERANCE = 1e-3  # relative and absolute, between our CLS token and timm's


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


def close_name(name: str) -> str | None:
    """The name of the timm model that `name` may be a misspelling of."""
    return next(iter(difflib.get_close_matches(name, timm.list_models(), 1)), None)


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
