from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Option

import medosjepa

from . import options
from .running import run
from .tables import new_table

if TYPE_CHECKING:
    from medosjepa.workflows.prepare import PrepareResult


def prepare(
    videos: options.Videos,
    out: Annotated[
        Path | None, Option(help="The prepared folder. By default where pretrain looks for it.")
    ] = None,
    folder_fps: options.FolderFps = 1.0,
    workers: Annotated[int | None, Option(min=1, help="Videos to copy at once.")] = None,
    as_json: options.Json = False,
) -> None:
    """List what the videos are, and make the training copies. pretrain does this by itself."""
    run(
        lambda display: medosjepa.prepare(
            videos, out=out, folder_fps=folder_fps, workers=workers, observer=display
        ),
        _show,
        as_json,
    )


def _show(result: "PrepareResult", console: Console) -> None:
    table = new_table("source", "size", "cropped", "fps", "frames", "left out")
    for video in result.videos:
        table.add_row(
            video.source,
            f"{video.width}x{video.height}",
            f"{video.crop[2]}x{video.crop[3]}",
            f"{video.fps:.4g}",
            str(video.frames),
            str(video.blank_frames + video.repeated_frames),
        )
    console.print(table)
    for name, first in result.duplicates.items():
        console.print(f"{name} is a duplicate of {first}, and is used once.")
    blank = sum(video.blank_frames for video in result.videos)
    repeated = sum(video.repeated_frames for video in result.videos)
    length = (
        f"{result.hours:.1f} hours" if result.hours >= 1 else f"{60 * result.hours:.1f} minutes"
    )
    console.print(
        f"{len(result.videos)} video(s), {length}, in {result.out}. Left out: {blank} blank and "
        f"{repeated} repeated frame(s), {len(result.skipped)} file(s)."
    )
