"""`medosjepa export`: its options and its summary."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Argument, Option

from .. import options
from ..forwarding import run_workflow

if TYPE_CHECKING:
    from medosjepa.weights.exporters import ExportResult


def export(
    model: Annotated[str, Argument(help=options.ANY_MODEL)],
    format: Annotated[str, Option(help="timm writes a folder, and onnx a file.")] = "timm",
    out: Annotated[Path | None, Option(help="Where to write. By default under runs/.")] = None,
    encoder_only: Annotated[
        bool, Option("--encoder-only", help="Leave any heads and segmenter behind.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Write an encoder, a segmenter or a streaming MedOS for other tools, and check it there.

    It warns if the export differs from our model by over 1e-4, or by over 0.002
    in a probability of a MedOS. An ONNX file holds up to 2 GB. A model with a
    key bias, such as SurgeNetDINO v3, can only go to ONNX.

    A pretrained model's segmenter is written beside its encoder, as
    segmenter.onnx or NAME-segmenter.onnx, unless that file exists. A MedOS of
    format 1 or 2 needs --encoder-only.
    """
    run_workflow("export", locals(), _show)


def _show(result: "ExportResult", console: Console) -> None:
    outputs = "probabilities" if result.kind == "stream" else "features"
    difference = f"Its {outputs} differ from ours by at most {result.largest_difference:.0e}."
    if result.kind == "segmenter":
        difference = f"Its masks differ from ours in {result.largest_difference:.3%} of the pixels."
    console.print(f"Wrote {result.out}. {difference}\n{result.usage}\nModel card: {result.card}")
    if result.segmenter:
        _show(result.segmenter, console)
