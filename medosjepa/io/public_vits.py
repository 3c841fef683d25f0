"""ViT and DINOv2 weights in the Hugging Face layout, loaded into our timm encoder."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from medosjepa.config import ModelConfig
from medosjepa.errors import UserError
from medosjepa.io.weights import fill
from medosjepa.models.mcjepa import MCJEPA

CONFIG_FILE = "config.json"
_WEIGHTS_FILE, _PREPROCESSING_FILE = "model.safetensors", "preprocessor_config.json"
_FAMILIES = ("vit", "dinov2", "dinov2_with_registers")
_UNUSED = ("classifier.", "pooler.", "embeddings.mask_token")
_RENAMED = [
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.register_tokens", "reg_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^encoder\.layer\.", "blocks."),
    (r"^layernorm\.", "norm."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"attention\.attention\.", "attn."),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
]


def download(name: str) -> Path:
    """The folder of a hub model. Only safetensors are fetched: other formats can run code."""
    from huggingface_hub import hf_hub_download

    def fetch(file: str) -> Path:
        try:
            return Path(hf_hub_download(name, file))
        except Exception as error:  # each version of the hub's client has its own error classes
            status = getattr(getattr(error, "response", None), "status_code", None)
            cause = "it does not exist, or needs a login" if status else "the hub cannot be reached"
            raise UserError(
                f"{name} is not on this disk, and its {file} cannot be fetched from Hugging Face: "
                f"{cause}. Check the name, or download the model elsewhere and give its folder."
            ) from error

    folder = fetch(CONFIG_FILE).parent
    _family(_read_json(folder / CONFIG_FILE), name)  # before the large file
    fetch(_PREPROCESSING_FILE)
    fetch(_WEIGHTS_FILE)
    return folder


def load_public_vit(folder: Path, name: str) -> MCJEPA:
    """An MC-JEPA with this encoder and its normalisation, and no heads."""
    published = _read_json(folder / CONFIG_FILE)
    family = _family(published, name)
    try:
        config = _our_config(published, _read_json(folder / _PREPROCESSING_FILE), family)
        tensors = _timm_weights(load_file(folder / _WEIGHTS_FILE))
    except (KeyError, TypeError, ValidationError) as error:
        raise UserError(
            f"The files of {name} do not describe a ViT that can be loaded: {error}"
        ) from error
    except (SafetensorError, OSError) as error:
        raise UserError(f"{name} has no whole {_WEIGHTS_FILE}. Download it again.") from error
    model = MCJEPA(config)
    fill(model.encoder.vit, tensors, name)
    return model.eval()


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            f"{path} is missing or is not JSON. Copy the model's whole folder."
        ) from error


def _family(published: dict[str, Any], name: str) -> str:
    family = published.get("model_type")
    if family not in _FAMILIES:
        raise UserError(
            f"{name} is a model of type '{family}', not a ViT or DINOv2 in the transformers "
            "layout. Use one such as facebook/dinov2-small."
        )
    if published.get("use_swiglu_ffn") or published.get("hidden_act", "gelu") != "gelu":
        raise UserError(f"{name} has an MLP other than GELU. Use a smaller model of its family.")
    return family


def _our_config(
    published: dict[str, Any], preprocessing: dict[str, Any], family: str
) -> ModelConfig:
    width, patch, is_vit = published["hidden_size"], published["patch_size"], family == "vit"
    crop = preprocessing.get("crop_size")
    side = crop["height"] if isinstance(crop, dict) else crop or published["image_size"]
    normalises = preprocessing.get("do_normalize", True)
    return ModelConfig(
        image_size=side // patch * patch,
        patch_size=patch,
        width=width,
        depth=published["num_hidden_layers"],
        heads=published["num_attention_heads"],
        mean=preprocessing["image_mean"] if normalises else (0, 0, 0),
        std=preprocessing["image_std"] if normalises else (1, 1, 1),
        position_grid=published["image_size"] // patch,
        antialias_positions=family == "dinov2_with_registers",
        layer_scale=not is_vit,
        registers=published["num_register_tokens"] if family == "dinov2_with_registers" else 0,
        mlp_ratio=published["intermediate_size"] / width
        if is_vit
        else published.get("mlp_ratio", 4),
        norm_eps=published.get("layer_norm_eps", 1e-12 if is_vit else 1e-6),
        flow_width=0,
        projector_width=0,
    )


def _timm_weights(published: dict[str, Tensor]) -> dict[str, Tensor]:
    tensors = {}
    for name, tensor in published.items():
        name = re.sub(rf"^({'|'.join(_FAMILIES)})\.", "", name)
        if not name.startswith(_UNUSED):
            for pattern, replacement in _RENAMED:
                name = re.sub(pattern, replacement, name)
            tensors[name] = tensor.float()
    for name in [name for name in tensors if ".query." in name]:
        parts = [tensors.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        tensors[name.replace("query", "qkv")] = torch.cat(parts)
    if "reg_token" in tensors:  # timm then keeps no position for the CLS token
        tensors["cls_token"] = tensors["cls_token"] + tensors["pos_embed"][:, :1]
        tensors["pos_embed"] = tensors["pos_embed"][:, 1:]
    return tensors
