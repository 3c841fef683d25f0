"""`medosjepa search`: its options and its list of matches."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Argument, Option

from medosjepa.core.text import clock_text, printable

from .. import options
from ..forwarding import run_workflow

if TYPE_CHECKING:
    from medosjepa.embeddings.search_job import SearchResult


def search(
    query: Annotated[str, Argument(help="A picture, or a moment of a video: VIDEO@12:30.")],
    embeddings: Annotated[Path, Option("--in", help="The .npz file that encode wrote.")],
    model: Annotated[
        str | None,
        Option("--model", "-m", help="The model that made the file. By default the recorded one."),
    ] = None,
    top: Annotated[int, Option(help="How many moments to find.")] = 11,
    gap: Annotated[float, Option(help="Frames up to so many seconds apart are one moment.")] = 10.0,
    other_videos: Annotated[
        bool, Option("--other-videos", help="Leave out the query's own video.")
    ] = False,
    out: Annotated[
        Path | None, Option(help="The contact sheet, an image. By default one under runs/.")
    ] = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Find the moments in an archive that look most like a picture, or like another moment."""
    run_workflow("search", locals(), _show)


def _show(result: "SearchResult", console: Console) -> None:
    from medosjepa.video.images import IMAGE_SUFFIXES  # here, so that --help needs no OpenCV

    for match in result.matches:  # each line's end can be given as the next query
        is_still = Path(match.source).suffix.lower() in IMAGE_SUFFIXES
        moment = "" if is_still else f"@{clock_text(match.time)}"
        console.print(f"{match.similarity:5.2f}  {printable(match.source)}{moment}")
    console.print(f"{len(result.matches)} moment(s) among {result.rows:,} frames: {result.out}")
