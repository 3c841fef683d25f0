"""`export`'s work: writing the encoder, and comparing its features there with ours."""

from dataclasses import dataclass
from pathlib import Path

import timm
import torch
from torch import Tensor

from medosjepa.core.errors import UserError
from medosjepa.core.observer import WarningRecorder
from medosjepa.core.storage.files import atomic_path, filling
from medosjepa.mcjepa.backbone import Backbone
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.weights import exporters

_TOLERANCE = 1e-4  # a larger absolute difference in the CLS token gives a warning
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


def export_encoder(
    backbone: Backbone, format: str, out: Path, recorder: WarningRecorder
) -> ExportResult:
    """Write the encoder in the format "timm" or "onnx", and check it on random images."""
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


def _to_timm(
    network: MCJEPA, public_sets: list[str], out: Path, images: Tensor
) -> tuple[Tensor, str]:
    """Write the folder. Return timm's CLS tokens for `images`, and a sentence on its use."""
    with filling(out) as partial:
        exporters.write_timm(partial, network, public_sets)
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
