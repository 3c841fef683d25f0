"""`export`: write an encoder or a segmenter for other tools, and check it there."""

import importlib.util
from dataclasses import replace
from pathlib import Path

from medosjepa.compute.devices import without_tf32
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.settings.choices import choice
from medosjepa.core.storage.default_paths import default_folder
from medosjepa.core.storage.files import StrPath, is_occupied
from medosjepa.core.storage.outputs import check_outputs
from medosjepa.weights.backbones import open_backbone
from medosjepa.weights.exporters import ExportResult, export_encoder, export_segmenter
from medosjepa.weights.store import load_segmenter, model_path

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

    In ONNX a fine-tuned segmenter is exported whole, and a pretrained model's goes beside its
    encoder. MedOS's heads cannot be exported, so for that `encoder_only` must be given.
    """
    recorder = WarningRecorder(observer)
    format = choice("export --format", format)
    if format == "onnx":
        _check_onnx(out)
    backbone = open_backbone(model, recorder)
    card = backbone.card
    is_segmenter = card.kind == "segmenter" and not encoder_only
    name = "timm" if format == "timm" else "segmenter.onnx" if is_segmenter else "encoder.onnx"
    out = Path(out or default_folder("export", [Path(model)]) / name)
    beside = None
    if format == "onnx":
        if card.masks and not (is_segmenter or encoder_only):
            beside = out.with_name(f"{out.stem}-segmenter.onnx".removeprefix("encoder-"))
        check_outputs([out], [model_path(model)], recorder.note)
        if beside and beside.exists():  # the user did not name it, and it may be a fine-tuned one
            recorder.warn(f"{beside} exists, so the segmenter is not written. Move it away first.")
            beside = None
    elif is_occupied(out):
        raise UserError(f"{out} exists and is not empty. Remove it, or choose another with --out.")
    if is_segmenter and format == "onnx":
        return export_segmenter(load_segmenter(model), card, out, recorder)
    if is_segmenter:
        raise UserError(
            f"{model} is a segmenter, which timm cannot hold. Use --format onnx, or add "
            "--encoder-only to export its encoder alone."
        )
    if card.kind == "medos" and not encoder_only:
        raise UserError(
            f"{model} is fine-tuned, and its heads cannot be exported. Add --encoder-only to "
            "export its encoder alone, which gives features and no predictions."
        )
    if format == "timm" and backbone.network.config.key_bias:
        raise UserError(f"{model} has a key bias, which timm's DINOv3 lacks. Use --format onnx.")
    if backbone.is_untrained:
        recorder.warn(f"{model} is untrained, so its features are random projections.")
    result = export_encoder(backbone, format, out, recorder)
    if beside:
        return replace(
            result, segmenter=export_segmenter(load_segmenter(model), card, beside, recorder)
        )
    return result


def _check_onnx(out: StrPath | None) -> None:
    if out and Path(out).suffix.lower() != ".onnx":
        raise UserError(f"{out} is not the name of an ONNX file. End it in .onnx.")
    if missing := [name for name in _ONNX_PACKAGES if not importlib.util.find_spec(name)]:
        raise UserError(
            f"ONNX export needs the extra medosjepa[onnx]. Run: pip install {' '.join(missing)}"
        )
