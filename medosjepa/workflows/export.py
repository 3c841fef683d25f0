"""`export`: write the ViT encoder for timm or ONNX, and check its features there."""

import importlib.util
from pathlib import Path

from medosjepa.compute.devices import without_tf32
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.settings.choices import choice
from medosjepa.core.storage.default_paths import default_folder
from medosjepa.core.storage.files import StrPath, is_occupied
from medosjepa.core.storage.outputs import check_outputs
from medosjepa.weights.backbones import open_backbone
from medosjepa.weights.exporters import ExportResult, export_encoder
from medosjepa.weights.store import model_path

_ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")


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
    return export_encoder(backbone, format, out, recorder)


def _check_onnx(out: Path) -> None:
    if out.suffix.lower() != ".onnx":
        raise UserError(f"{out} is not the name of an ONNX file. End it in .onnx.")
    if missing := [name for name in _ONNX_PACKAGES if not importlib.util.find_spec(name)]:
        raise UserError(
            f"ONNX export needs the extra medosjepa[onnx]. Run: pip install {' '.join(missing)}"
        )
