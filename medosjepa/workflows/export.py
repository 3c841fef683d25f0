"""`export`: write an encoder, a segmenter or a streaming MedOS for other tools, and check it."""

import importlib.util
from dataclasses import replace
from pathlib import Path
from typing import cast

from medosjepa.compute.devices import without_tf32
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.settings.choices import choice
from medosjepa.core.storage.default_paths import default_folder
from medosjepa.core.storage.files import StrPath, is_occupied
from medosjepa.core.storage.outputs import check_outputs
from medosjepa.medos.model import MedOS
from medosjepa.weights.backbones import open_backbone
from medosjepa.weights.exporters import ExportResult, export_encoder, export_segmenter
from medosjepa.weights.store import load, load_segmenter, model_path
from medosjepa.weights.streaming_export import export_stream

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

    In ONNX a fine-tuned model is exported whole, unless `encoder_only` is given, and a pretrained
    model's segmenter goes beside its encoder.
    """
    recorder = WarningRecorder(observer)
    format = choice("export --format", format)
    if format == "onnx":
        _check_onnx(out)
    elif out and is_occupied(Path(out)):  # before a model is downloaded
        raise _occupied(out)
    backbone = open_backbone(model, recorder)
    card = backbone.card
    whole = None if encoder_only else {"segmenter": "segmenter", "medos": "stream"}.get(card.kind)
    if whole and format == "timm":
        raise UserError(
            f"{model} is fine-tuned, and timm cannot hold its heads. Use --format onnx, or add "
            "--encoder-only to export its encoder alone, which gives features and no predictions."
        )
    name = "timm" if format == "timm" else f"{whole or 'encoder'}.onnx"
    out = Path(out or default_folder("export", [Path(model)]) / name)
    beside = None
    if format == "onnx":
        if card.masks and not (whole or encoder_only):
            beside = out.with_name(f"{out.stem}-segmenter.onnx".removeprefix("encoder-"))
        check_outputs([out], [model_path(model)], recorder.note)
        if beside and beside.exists():  # the user did not name it, and it may be a fine-tuned one
            recorder.warn(f"{beside} exists, so the segmenter is not written. Move it away first.")
            beside = None
    elif is_occupied(out):
        raise _occupied(out)
    if whole == "segmenter":
        return export_segmenter(load_segmenter(model), card, out, recorder)
    if whole:
        return export_stream(cast(MedOS, load(model)), card, out, recorder)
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


def _occupied(out: StrPath) -> UserError:
    return UserError(f"{out} exists and is not empty. Remove it, or choose another with --out.")


def _check_onnx(out: StrPath | None) -> None:
    if out and Path(out).suffix.lower() != ".onnx":
        raise UserError(f"{out} is not the name of an ONNX file. End it in .onnx.")
    if missing := [name for name in _ONNX_PACKAGES if not importlib.util.find_spec(name)]:
        raise UserError(
            f"ONNX export needs the extra medosjepa[onnx]. Run: pip install {' '.join(missing)}"
        )
