"""`medosjepa track`: its options and its summary."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Argument, Option

from .. import options
from ..forwarding import run_workflow
from ..tables import score_table

if TYPE_CHECKING:
    from medosjepa.tracking.track_job import TrackResult


def track(
    video: Annotated[Path, Argument(help="A video, or a folder of its numbered frames.")],
    points: Annotated[
        Path | None,
        Option(
            help="A CSV of frame,point,x,y, or DeepLabCut's. By default from --truth, or a grid."
        ),
    ] = None,
    model: options.Backbone = "starter",
    quality: options.Quality = "standard",
    out: Annotated[
        Path | None, Option(help="The CSV to write. By default one under runs/.")
    ] = None,
    overlay: Annotated[
        Path | None, Option(help="Also draw the points' trails into this .mp4.")
    ] = None,
    truth: Annotated[
        Path | None, Option(help="Score against the marks in this CSV, as TAP-Vid does.")
    ] = None,
    folder_fps: options.FolderFps = None,
    layout: options.Layout = "auto",
    tone: options.Tone = "auto",
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Follow points on instruments or tissue through a video."""
    run_workflow("track", locals(), show)


def show(result: "TrackResult", console: Console) -> None:
    if result.metrics:
        console.print(score_table(result.metrics, result.baselines))
    console.print(f"{result.points} point(s) through {result.frames} frames: {result.out}")
    if result.overlay:
        console.print(f"Overlay: {result.overlay}")
