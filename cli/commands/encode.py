"""`medosjepa encode`: its options and its summary."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Argument, Option

from .. import options
from ..forwarding import run_workflow

if TYPE_CHECKING:
    from medosjepa.embeddings.encode_job import EncodeResult


def encode(
    inputs: Annotated[list[Path], Argument(help="Videos, pictures, or folders of either.")],
    model: options.Encoder = "starter",
    out: Annotated[Path | None, Option(help="The .npz file. By default one under runs/.")] = None,
    fps: Annotated[float | None, Option(help="Frames a second. By default every frame.")] = None,
    features: Annotated[
        str,
        Option(
            help="cls, patch-mean, patches (every patch's token), "
            "salience (where things move by themselves), "
            "or fused (motion and content, from a fine-tuned model)."
        ),
    ] = "cls",
    folder_fps: options.FolderFps = None,
    layout: options.Layout = "auto",
    tone: options.Tone = "auto",
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Write an embedding for each frame, with its source, frame number and time.

    The same command resumes after a kill, and later encodes only new videos.
    """
    run_workflow("encode", locals(), _show)


def _show(result: "EncodeResult", console: Console) -> None:
    for name, original in result.duplicates.items():
        console.print(f"Left out {name}, a duplicate of {original}.")
    if result.features == "salience" and result.grid:
        rows, columns = result.grid
        console.print(f"{result.rows} salience map(s) of {rows} x {columns} patches: {result.out}")
        return
    patches = f", each for {result.grid[0]} x {result.grid[1]} patches" if result.grid else ""
    console.print(f"{result.rows} embedding(s) of width {result.width}{patches}: {result.out}")
