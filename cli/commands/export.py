"""`medosjepa export`: its options and its summary."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import medosjepa

from .. import options
from ..running import run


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
    run(
        lambda display: medosjepa.export(
            model, format=format, out=out, encoder_only=encoder_only, observer=display
        ),
        lambda result, console: console.print(
            f"Wrote {result.out}. Its features differ from ours by at most "
            f"{result.largest_difference:.0e}.\n{result.usage}"
        ),
        as_json,
    )
