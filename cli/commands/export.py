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
        bool, Option("--encoder-only", help="Of a fine-tuned run, leave the heads behind.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Write a model's encoder for other tools, and check that it gives the same features there."""
    run_workflow("export", locals(), _show)


def _show(result: "ExportResult", console: Console) -> None:
    console.print(
        f"Wrote {result.out}. Its features differ from ours by at most "
        f"{result.largest_difference:.0e}.\n{result.usage}"
    )
