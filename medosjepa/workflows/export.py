"""`export`: write the ViT encoder for timm or ONNX, and check its features there."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

import timm
import torch
from torch import Tensor

from medosjepa.compute.devices import without_tf32
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.settings.choices import choice
from medosjepa.core.storage.default_paths import default_folder
from medosjepa.core.storage.files import (
    StrPath,
    atomic_path,
    check_outputs,
    is_occupied,
    write_folder,
)
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.weights import exporters
from medosjepa.weights.backbones import open_backbone
from medosjepa.weights.store import model_path

_TOLERANCE = 1e-4  # a larger absolute difference in the CLS token gives a warning
_ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
_ONNX_MAX_BYTES = 2_000_000_000  # what one protobuf file can hold


@dataclass(frozen=True)
class ExportResult:
    out: Path
    format: str
    image_size: int  # pixels
    width: int  # the embedding's dimension
    largest_difference: float  # absolute, between our CLS tokens and the exported model's
    usage: str  # a sentence on how to use the exported model
    warnings: list[str]


@without_tf32()
def export(
    model: StrPath,
    *,
    format: str = "timm",
    out: StrPath | None = None,
    encoder_only: bool = False,
    observer: Observer | None = None,
) -> ExportResult:
    """Write the encoder as a folder for timm, or as an ONNX file, and check it there.

    A fine-tuned model's heads cannot be exported, so for one `encoder_only` must be given.
    """
    recorder = WarningRecorder(observer)
    format = choice("--format", format)
    name = "timm" if format == "timm" else "encoder.onnx"
    out = Path(out or default_folder("export", [Path(model)]) / name)
    if format == "onnx":
        _check_onnx(out)
        check_outputs([out], [model_path(model)], recorder.note)
    elif is_occupied(out):
        raise UserError(f"{out} exists and is not empty. Remove it, or choose another with --out.")
    backbone = open_backbone(model, recorder)
    if backbone.card.kind == "medos" and not encoder_only:
        raise UserError(
            f"{model} is fine-tuned, and its heads cannot be exported. Add --encoder-only to "
            "export its encoder alone, which gives features and no predictions."
        )
    if format == "timm" and backbone.network.config.key_bias:
        raise UserError(f"{model} has a key bias, which timm's DINOv3 lacks. Use --format onnx.")
    if backbone.is_untrained:
        recorder.warn(f"{model} is untrained, so its features are random projections.")
    config = backbone.network.config
    encoder = exporters.encoder_alone(backbone.network)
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
    return ExportResult(
        out, format, config.image_size, config.width, difference, usage, recorder.warnings
    )


def _check_onnx(out: Path) -> None:
    if out.suffix.lower() != ".onnx":
        raise UserError(f"{out} is not the name of an ONNX file. End it in .onnx.")
    if missing := [name for name in _ONNX_PACKAGES if not importlib.util.find_spec(name)]:
        raise UserError(
            f"ONNX export needs the extra medosjepa[onnx]. Run: pip install {' '.join(missing)}"
        )


def _to_timm(
    network: MCJEPA, public_sets: list[str], out: Path, images: Tensor
) -> tuple[Tensor, str]:
    """Write the folder. Return timm's CLS tokens for `images`, and a sentence on its use."""
    write_folder(out, lambda partial: exporters.write_timm(partial, network, public_sets))
    loaded = timm.create_model(f"local-dir:{out}", pretrained=True).eval()
    preprocessing = timm.data.resolve_model_data_config(loaded)
    mean = torch.tensor(preprocessing["mean"]).view(3, 1, 1)
    std = torch.tensor(preprocessing["std"]).view(3, 1, 1)
    usage = f"Load it with timm.create_model({f'local-dir:{out}'!r}, pretrained=True)."
    return loaded((images - mean) / std), usage


def _to_onnx(network: MCJEPA, out: Path, images: Tensor) -> tuple[Tensor, str]:
    """Write the file. Return onnxruntime's CLS tokens for `images`, and a sentence on its use."""
    import onnxruntime

    float32_bytes = 4 * sum(parameter.numel() for parameter in network.parameters())
    if float32_bytes > _ONNX_MAX_BYTES:
        raise UserError("This encoder is over the 2 GB that an ONNX file holds. Use --format timm.")
    with atomic_path(out) as partial:
        exporters.write_onnx(partial, network)
    session = onnxruntime.InferenceSession(out, providers=["CPUExecutionProvider"])
    cls, _ = session.run(None, {exporters.ONNX_INPUT: images.numpy()})
    side = network.config.image_size
    usage = (
        f"Its input '{exporters.ONNX_INPUT}' is (batch, 3, {side}, {side}), RGB from 0 to 1; its "
        f"outputs are {' and '.join(map(repr, exporters.ONNX_OUTPUTS))}."
    )
    return torch.from_numpy(cls), usage
