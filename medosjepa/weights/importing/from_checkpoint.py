"""Import of a ViT from a checkpoint that no config.json describes, as most authors publish it."""

import re
from typing import Any

import torch
from torch import Tensor

from medosjepa.core.errors import UserError
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.weights.importing.layout import KNOWN_WEIGHT, from_tensors
from medosjepa.weights.importing.surgical import PublicWeights

_PATCHES = "patch_embed.proj.weight"
_PERIODS = "rope_embed.periods"
_DINOV3_BASE = 100.0  # of the rotary periods, in all published models
# What only pretraining used: MAE's decoder, and DINO's heads and its norm for local crops.
_UNUSED = ("decoder_", "mask_token", "head.", "dino_head.", "ibot_head.", "local_cls_norm.")
# From the names in DINOv2's and DINOv3's own code to timm's.
_RENAMED = [
    (r"^(register|storage)_tokens$", "reg_token"),
    (r"^blocks\.\d+\.(?=\d)", "blocks."),  # sharded training groups the blocks in chunks
    (r"mlp\.w12\.", "mlp.fc1."),
    (r"mlp\.w1\.", "mlp.fc1_g."),
    (r"mlp\.w2\.", "mlp.fc1_x."),
    (r"mlp\.w3\.", "mlp.fc2."),
]
# Other networks, each by a pattern in its weights' names.
_OTHER_NETWORKS = {
    r"temporal_attn\.|time_embed": "a video transformer with temporal attention (TimeSformer)",
    r"token_mixer\.": "a MetaFormer, such as CAFormer",
    r"features\.\d+\.\d+\.block\.|stages\.\d+\.(blocks\.)?\d+\.(dwconv|conv_dw)": "a ConvNeXt",
    r"layer1\.0\.conv1\.": "a ResNet",
    r"layers\.\d+\.blocks\.\d+\.attn\.relative_position": "a Swin transformer",
}
_REMEDY = (
    "Use a plain ViT, DINOv2 or DINOv3, such as EndoViT or SurgeNetDINO. probe and encode also "
    "take any timm model's whole folder."
)


def from_checkpoint(tensors: dict[str, Tensor], name: str, known: PublicWeights) -> MCJEPA:
    """An MC-JEPA without heads. `known` gives what weights do not show, such as the normalisation.

    Args:
        tensors: A checkpoint's weights, which may have a prefix and lie beside others.
        name: What error messages call the model.
    """
    for pattern, network in _OTHER_NETWORKS.items():
        if any(re.search(pattern, key) for key in tensors):
            raise UserError(f"{name} is {network}, not a plain ViT. {_REMEDY}")
    tensors = _vit_in(tensors, name)
    if (patches := tensors[_PATCHES]).ndim == 5:
        raise UserError(
            f"{name} is a video ViT whose patches span {patches.shape[2]} frames, as V-JEPA's do, "
            f"and our encoder sees one frame at a time. {_REMEDY}"
        )
    if "cls_token" not in tensors:
        raise UserError(f"{name} has no CLS token, which our encoder needs. {_REMEDY}")
    for key in tensors:
        if key != _PERIODS and not KNOWN_WEIGHT.match(key):
            raise UserError(f"{name} has a weight {key}, which no plain ViT has. {_REMEDY}")
    settings: dict[str, Any] = {"mean": known.mean, "std": known.std}
    if "pos_embed" not in tensors:
        patch = patches.shape[-1]
        settings["image_size"] = known.rotary_image_size // patch * patch
        settings |= _rotary_settings(tensors, name)
        # Meta's own models mask the key bias and have an epsilon of 1e-5, as timm's do. DINOv3's
        # code, left at its defaults, does neither.
        is_masked = "blocks.0.attn.qkv.bias_mask" in tensors
        has_key_bias = "blocks.0.attn.qkv.bias" in tensors and not is_masked
        settings["norm_eps"] = 1e-6 if has_key_bias else 1e-5
        tensors = _with_separate_biases(tensors)
    return from_tensors(tensors, name, **settings)


def _vit_in(tensors: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    """The ViT's weights under timm's names, without a prefix such as `module.backbone.`."""
    prefixes = [key.removesuffix(_PATCHES) for key in tensors if key.endswith(_PATCHES)]
    if not prefixes:
        raise UserError(
            f"{name} has no weight called {_PATCHES}, so it is not a medosjepa model or a ViT in "
            "timm's layout. Give a run folder, or a public model's whole folder."
        )
    prefix, *others = [each for each in prefixes if "teacher" in each] or prefixes
    if prefix.endswith("encoder.vit."):  # it lacks the card: its normalisation, and what it saw
        raise UserError(
            f"{name} is not a medosjepa model, but its weights alone or a checkpoint, which serves "
            "only to resume. Give its run folder."
        )
    if others:
        raise UserError(
            f"{name} holds several ViTs, under {prefix} and {others[0]} Save one alone."
        )
    vit = {}
    for key, tensor in tensors.items():
        if key.startswith(prefix) and not (key := key.removeprefix(prefix)).startswith(_UNUSED):
            for pattern, replacement in _RENAMED:
                key = re.sub(pattern, replacement, key)
            vit[key] = tensor
    return vit


def _rotary_settings(tensors: dict[str, Tensor], name: str) -> dict[str, Any]:
    """The `ModelConfig` fields of a DINOv3's positions. Other models without any are refused."""
    if (periods := tensors.get(_PERIODS)) is None:
        # timm stores no periods. Its other rotary ViTs with a CLS token have no registers.
        if "reg_token" in tensors or "dinov3" in name.lower():
            return {"rotary_base": _DINOV3_BASE}
        raise UserError(
            f"{name} has no weight called pos_embed, and is no DINOv3, so its weights do not "
            "describe its positions. Give its whole folder from timm or transformers."
        )
    expected = _DINOV3_BASE ** (torch.arange(len(periods)) / len(periods))
    if not torch.allclose(periods, expected, rtol=1e-2):  # they are stored in bfloat16
        raise UserError(f"The rotary periods of {name} are not those of DINOv3. {_REMEDY}")
    width = len(tensors[_PATCHES])
    return {"rotary_base": _DINOV3_BASE, "heads": width // (4 * len(periods))}


def _with_separate_biases(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A DINOv3's weights with a bias each for queries and values, and for keys if they have one."""
    biases = {}
    for key in [key for key in tensors if key.endswith("qkv.bias")]:
        parts = (tensors[key] * tensors.get(f"{key}_mask", 1)).chunk(3)
        for part, bias in zip(("q_bias", "k_bias", "v_bias"), parts, strict=True):
            biases[key.replace("qkv.bias", part)] = bias
    if not any(bias.any() for key, bias in biases.items() if key.endswith("k_bias")):
        biases = {key: bias for key, bias in biases.items() if not key.endswith("k_bias")}
    replaced = ("qkv.bias", "qkv.bias_mask", _PERIODS)
    return {key: tensor for key, tensor in tensors.items() if not key.endswith(replaced)} | biases
