"""Import of ViT, DINOv2 and DINOv3 weights from the layout of transformers."""

import math
import re
from typing import Any

from torch import Tensor

from medosjepa.core.errors import UserError
from medosjepa.core.settings.config import ModelConfig
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.mcjepa.vit import mlp_ratio_for
from medosjepa.weights.importing.layout import in_our_layout, joined
from medosjepa.weights.store import fill, without_init

# Each family's LayerNorm epsilon, where its config gives none.
_NORM_EPS = {"vit": 1e-12, "dinov2": 1e-6, "dinov2_with_registers": 1e-6, "dinov3_vit": 1e-5}
_FAMILIES = tuple(_NORM_EPS)
_UNUSED = ("classifier.", "pooler.", "embeddings.mask_token")
# DINOv3's settings that our encoder has at one value only, which is that of all published models.
_FIXED_IN_DINOV3 = {"proj_bias": True, "mlp_bias": True}
# From transformers' names to timm's. The patterns are applied in this order.
_RENAMED = [
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.register_tokens", "reg_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings(\.projection)?", "patch_embed.proj"),
    (r"^(encoder\.)?layer\.", "blocks."),
    (r"^layernorm\.", "norm."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"attention\.attention\.", "attn."),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"attention\.o_proj", "attn.proj"),
    (r"attention\.q_proj", "attn.query"),
    (r"attention\.k_proj", "attn.key"),
    (r"attention\.v_proj", "attn.value"),
    (r"weights_in", "fc1"),
    (r"weights_out|down_proj", "fc2"),
    (r"gate_proj", "fc1_g"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
]


def from_config(
    published: dict[str, Any], preprocessing: dict[str, Any], tensors: dict[str, Tensor], name: str
) -> MCJEPA:
    """An MC-JEPA without heads from a transformers model's files.

    Args:
        published: The contents of config.json.
        preprocessing: The contents of preprocessor_config.json.
        tensors: The weights, under transformers' names.
        name: What error messages call the model.
    """
    config = _our_config(published, preprocessing, family_of(published, name))
    with without_init():
        model = MCJEPA(config)
    fill(model.encoder.vit, _our_weights(tensors, config), name)
    return model.eval()


def family_of(published: dict[str, Any], name: str) -> str:
    """The `model_type` of a config.json. A model that our encoder cannot hold is refused."""
    family = published.get("model_type")
    if family not in _FAMILIES:
        raise UserError(
            f"{name} is a model of type '{family}', not a ViT, DINOv2 or DINOv3 in the "
            "transformers layout. Use one such as facebook/dinov2-small."
        )
    is_dinov3 = family == "dinov3_vit"
    activation = published.get("hidden_act", "gelu")
    if _is_gated(published, family):  # DINOv2's gate is SiLU, whatever its config says
        is_known = not is_dinov3 or activation in ("silu", "swish")
    else:
        is_known = activation == "gelu"
    if not is_known:
        raise UserError(
            f"The MLP of {name}, with hidden_act '{activation}', is neither GELU nor SwiGLU. "
            "Use another model."
        )
    for key, value in _FIXED_IN_DINOV3.items() if is_dinov3 else ():
        if published.get(key, value) != value:
            raise UserError(
                f"{name} is a DINOv3 with {key} set to {published[key]}, which our encoder does "
                "not reproduce. Use another model."
            )
    return family


def _is_gated(published: dict[str, Any], family: str) -> bool:
    key = "use_gated_mlp" if family == "dinov3_vit" else "use_swiglu_ffn"
    return family != "vit" and bool(published.get(key))


def _our_config(
    published: dict[str, Any], preprocessing: dict[str, Any], family: str
) -> ModelConfig:
    patch = published["patch_size"]
    size = preprocessing.get("crop_size")
    if family == "dinov3_vit":  # it resizes without a crop
        size = size or preprocessing.get("size")
    side = size["height"] if isinstance(size, dict) else size or published["image_size"]
    normalises = preprocessing.get("do_normalize", True)
    return ModelConfig(
        image_size=side // patch * patch,
        patch_size=patch,
        width=published["hidden_size"],
        depth=published["num_hidden_layers"],
        heads=published["num_attention_heads"],
        mean=preprocessing["image_mean"] if normalises else (0, 0, 0),
        std=preprocessing["image_std"] if normalises else (1, 1, 1),
        layer_scale=family != "vit",
        mlp_ratio=_mlp_ratio(published, family),
        norm_eps=published.get("layer_norm_eps", _NORM_EPS[family]),
        swiglu=_is_gated(published, family),
        **_position_settings(published, family),
    ).without_heads()


def _mlp_ratio(published: dict[str, Any], family: str) -> float:
    width = published["hidden_size"]
    if family in ("vit", "dinov3_vit"):
        return mlp_ratio_for(published["intermediate_size"], width)
    ratio = published.get("mlp_ratio", 4)
    if not _is_gated(published, family):
        return ratio
    # DINOv2's gated MLP has two thirds of those channels, rounded up to a multiple of 8.
    return mlp_ratio_for(math.ceil(int(width * ratio) * 2 // 3 / 8) * 8, width)


def _position_settings(published: dict[str, Any], family: str) -> dict[str, Any]:
    """The fields of `ModelConfig` that concern positions and registers."""
    if family == "dinov3_vit":
        return {
            "rotary_base": float(published.get("rope_theta", 100)),
            "key_bias": published.get("key_bias", False),
            "registers": published.get("num_register_tokens", 0),
        }
    has_registers = family == "dinov2_with_registers"
    return {
        "position_grid": published["image_size"] // published["patch_size"],
        "antialias_positions": has_registers,
        "registers": published["num_register_tokens"] if has_registers else 0,
    }


def _our_weights(published: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """The weights under our encoder's names, with each block's query, key and value joined."""
    rotary = config.rotary_base is not None
    renamed = [*_RENAMED, ("up_proj", "fc1_x" if config.swiglu else "fc1")]
    if rotary:  # its keys seldom have a bias, so the biases stay apart
        renamed.append((r"attn\.(q|k|v)(uery|ey|alue)\.bias", r"attn.\1_bias"))
    tensors = {}
    for name, tensor in published.items():
        name = re.sub(rf"^(({'|'.join(_FAMILIES)}|model)\.)+", "", name)
        # A DINOv3 without registers still stores a tensor of none.
        if not name.startswith(_UNUSED) and tensor.numel():
            for pattern, replacement in renamed:
                name = re.sub(pattern, replacement, name)
            tensors[name] = tensor
    return in_our_layout(joined(tensors, ("query", "key", "value"), "qkv"), rotary)
