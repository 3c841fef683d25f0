"""Export to timm's format and to ONNX, which both run without medosjepa."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from medosjepa.core.model_card import ModelCard
from medosjepa.core.observer import WarningRecorder
from medosjepa.core.settings.config import ModelConfig
from medosjepa.core.storage.files import filling
from medosjepa.core.storage.outputs import write_editable
from medosjepa.mcjepa.backbone import Backbone
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.mcjepa.vit import mlp_ratio_for
from medosjepa.segmenter.model import Segmenter
from medosjepa.synthetic.scenes import Scene
from medosjepa.video.frames import resize_pixels
from medosjepa.weights.export_card import export_card
from medosjepa.weights.hub import CONFIG_FILE, PUBLIC_SETS_KEY, SAFE_WEIGHTS_FILE
from medosjepa.weights.onnx_files import onnx_runner, write_onnx

ONNX_INPUT = "pictures"
ONNX_OUTPUTS = ("cls", "patches")
_TIMM_USAGE = (
    'Load it with `timm.create_model("local-dir:FOLDER", pretrained=True)`. It gives the CLS token '
    "of a whole RGB frame, resized and normalised as its config.json says."
)
_TIMM_NORM_EPS = 1e-6  # the epsilon of LayerNorm in timm's ViT
_TIMM_DINOV3_NORM_EPS = 1e-5
_MAX_GAIN = 8.0  # the limit on the factor by which `_to_timm` scales the residual stream
_FEEDS_THE_RESIDUAL = re.compile(r"patch_embed|pos_embed|cls_token|reg_token|attn\.proj|mlp\.fc2")
_TOLERANCE = 1e-4  # a larger absolute difference in the CLS token gives a warning
_MASK_TOLERANCE = 1e-3  # the same, as a share of the pixels. Rounding may move an outline


@dataclass(frozen=True)
class ExportResult:
    out: Path
    format: str
    image_size: int  # pixels
    width: int  # the embedding's dimension
    # Between our CLS tokens or probabilities and the exported model's.
    # Of masks, the share of pixels that differ.
    largest_difference: float
    usage: str  # a sentence on how to use the exported model
    warnings: list[str]
    card: Path  # the model card
    kind: Literal["encoder", "segmenter", "stream"] = "encoder"
    segmenter: "ExportResult | None" = None  # a pretrained model's, beside its encoder


def export_encoder(
    backbone: Backbone, format: str, out: Path, recorder: WarningRecorder
) -> ExportResult:
    """Write the encoder in the format "timm" or "onnx", and check it on random images."""
    config = backbone.network.config
    encoder = encoder_alone(backbone.network)
    shape = (3, 3, config.image_size, config.image_size)
    images = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        reference = backbone.network.encode(images)
        if format == "timm":
            exported, usage = _to_timm(encoder, backbone.card.public_sets, out, images)
        else:
            exported, usage = _to_onnx(encoder, out, images)
    difference = (reference - exported).abs().max().item()
    if not difference <= _TOLERANCE:
        recorder.warn(f"The exported features differ from ours by up to {difference:.1e}.")
    card = card_path(out, format)
    text = usage if format == "onnx" else _TIMM_USAGE  # the other one names a path
    write_editable(
        card,
        export_card(backbone.card, "Surgical encoder", text, with_classes=False),
        recorder.warn,
    )
    return ExportResult(
        out, format, config.image_size, config.width, difference, usage, recorder.warnings, card
    )


def card_path(out: Path, format: str) -> Path:
    return out / "README.md" if format == "timm" else out.with_name(f"{out.name}.md")


def export_segmenter(
    segmenter: Segmenter, card: ModelCard, out: Path, recorder: WarningRecorder
) -> ExportResult:
    """Write an ONNX graph from frames to masks, and check it on frames of another size."""
    usage = (
        "Its input 'frames' is (batch, height, width, 3), RGB uint8 at any size; its output "
        "'masks' is (batch, height, width), uint8, with the classes' values."
    )
    traced = {"frames": torch.zeros(2, 300, 500, 3, dtype=torch.uint8)}
    write_onnx(out, segmenter, traced, {0: "batch", 1: "height", 2: "width"}, ["masks"], usage)
    scenes = np.stack([Scene(seed).image(0) for seed in range(3)])
    frames = torch.from_numpy(np.stack([resize_pixels(each, (640, 360)) for each in scenes]))
    with torch.no_grad():
        difference = float(
            np.mean(onnx_runner(out)({"frames": frames})[0] != segmenter(frames).numpy())
        )
    if difference > _MASK_TOLERANCE:
        recorder.warn(f"The exported masks differ from ours in {difference:.2%} of the pixels.")
    path = card_path(out, "onnx")
    write_editable(
        path, export_card(card, "Surgical segmenter", usage, with_classes=True), recorder.warn
    )
    config = segmenter.config
    return ExportResult(
        out,
        "onnx",
        config.image_size,
        config.width,
        difference,
        usage,
        recorder.warnings,
        path,
        "segmenter",
    )


def _to_timm(
    network: MCJEPA, public_sets: list[str], out: Path, images: Tensor
) -> tuple[Tensor, str]:
    """Write the folder. Return timm's CLS tokens for `images`, and a sentence on its use.

    Its config names the `public_sets` of the model's card, so that a leak is still found.
    """
    import timm  # it is slow to import

    config = network.config
    # timm's config cannot set LayerNorm's epsilon, and Google's 1e-12 would move tokens by 1e-3.
    # Scaling the residual stream up is equivalent to a smaller epsilon.
    their_eps = _TIMM_DINOV3_NORM_EPS if config.rotary_base else _TIMM_NORM_EPS
    gain = min((their_eps / config.norm_eps) ** 0.5, _MAX_GAIN)
    tensors = {
        name: tensor.contiguous() * (gain if _FEEDS_THE_RESIDUAL.search(name) else 1)
        for name, tensor in network.encoder.vit.state_dict().items()
    }
    if config.rotary_base:  # timm's DINOv3 has other names for the layer scales
        tensors = {re.sub(r"ls(\d)\.gamma", r"gamma_\1", name): t for name, t in tensors.items()}
    text = json.dumps(_timm_config(config) | {PUBLIC_SETS_KEY: public_sets}, indent=1)
    with filling(out) as partial:
        (partial / SAFE_WEIGHTS_FILE).write_bytes(safetensors.torch.save(tensors))
        (partial / CONFIG_FILE).write_text(text, encoding="utf-8")
    loaded = timm.create_model(f"local-dir:{out}", pretrained=True).eval()
    preprocessing = timm.data.resolve_model_data_config(loaded)
    mean = torch.tensor(preprocessing["mean"]).view(3, 1, 1)
    std = torch.tensor(preprocessing["std"]).view(3, 1, 1)
    usage = f"Load it with timm.create_model({f'local-dir:{out}'!r}, pretrained=True)."
    return loaded((images - mean) / std), usage


def _to_onnx(network: MCJEPA, out: Path, images: Tensor) -> tuple[Tensor, str]:
    """Write the file. Return onnxruntime's CLS tokens for `images`, and a sentence on its use."""
    side = network.config.image_size
    purpose = (
        f"A ViT encoder. {ONNX_INPUT}: RGB from 0 to 1, the whole frame resized to {side} x {side}."
    )
    write_onnx(out, Tokens(network), {ONNX_INPUT: images}, {0: "batch"}, ONNX_OUTPUTS, purpose)
    cls, _ = onnx_runner(out)({ONNX_INPUT: images})
    usage = (
        f"Its input '{ONNX_INPUT}' is (batch, 3, {side}, {side}), RGB from 0 to 1; its "
        f"outputs are {' and '.join(map(repr, ONNX_OUTPUTS))}."
    )
    return torch.from_numpy(cls), usage


def encoder_alone(network: MCJEPA) -> MCJEPA:
    """A copy of the network without its heads, for export.

    Any learned positions are already resampled to the model's image size, since each library
    resamples them in its own way.
    """
    config = network.config
    grid = config.image_size // config.patch_size
    alone = MCJEPA(config.without_heads().model_copy(update={"position_grid": grid}))
    tensors = network.encoder.state_dict()
    if not config.rotary_base:
        tensors["vit.pos_embed"] = network.encoder.positions(grid, grid).detach()
    alone.encoder.load_state_dict(tensors)
    return alone.eval()


def _timm_config(config: ModelConfig) -> dict[str, Any]:
    architecture, arguments = _timm_architecture(config)
    return {
        "architecture": architecture,  # model_args replace all of its sizes
        "num_classes": 0,
        "num_features": config.width,
        "global_pool": "token",
        "model_args": {
            "img_size": config.image_size,
            "patch_size": config.patch_size,
            "embed_dim": config.width,
            "depth": config.depth,
            "num_heads": config.heads,
            "init_values": 1.0 if config.layer_scale else None,
            "dynamic_img_size": True,
            **arguments,
        },
        "pretrained_cfg": {
            "input_size": [3, config.image_size, config.image_size],
            "interpolation": "bilinear",
            "crop_pct": 1.0,
            "crop_mode": "squash",
            "mean": config.mean,
            "std": config.std,
            "num_classes": 0,
            "first_conv": "patch_embed.proj",
            "classifier": "head",
        },
    }


def _timm_architecture(config: ModelConfig) -> tuple[str, dict[str, Any]]:
    """A timm model with this kind of positions and MLP, and the arguments that are its own."""
    # In whole channels, so that twice the ratio gives twice as many.
    ratio = mlp_ratio_for(int(config.width * config.mlp_ratio), config.width)
    if config.rotary_base:
        return "vit_base_patch16_dinov3_qkvb", {
            "mlp_ratio": ratio,
            "swiglu_mlp": config.swiglu,
            "num_reg_tokens": config.registers,
            "rope_temperature": config.rotary_base,
            "global_pool": "token",  # its default is the mean of the patches
        }
    registers = {"reg_tokens": config.registers, "no_embed_class": config.registers > 0}
    if config.swiglu:  # JSON cannot name an MLP's class, so it takes a model that has this one
        return "vit_giant_patch14_dinov2", {"mlp_ratio": 2 * ratio, **registers}
    return "vit_base_patch16_224", {"mlp_ratio": ratio, **registers}


class Tokens(nn.Module):
    """The encoder with plain tensors as outputs: the graph that is exported to ONNX."""

    def __init__(self, network: MCJEPA) -> None:
        super().__init__()
        self.encoder = network.encoder

    def forward(self, pictures: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens of the last block.

        Args:
            pictures: (B, 3, S, S), RGB in [0, 1], at the model's image size.

        Returns:
            The CLS token (B, width) and the patch tokens (B, patches, width).
        """
        encoding = self.encoder(pictures)
        return encoding.cls, self.encoder.patch_tokens(encoding).flatten(1, 2)
