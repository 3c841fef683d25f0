"""`medosjepa encode` and `search`: their options, and what they print."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Argument, Option

from medosjepa.core.text import clock_text, printable

from .. import options
from ..forwarding import run_workflow

if TYPE_CHECKING:
    from medosjepa.embeddings.encode_job import EncodeResult
    from medosjepa.embeddings.search_job import SearchResult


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

    The same command resumes after a kill, and later encodes only new or changed
    videos, unless the model, --fps or --features differs.

    A video that is only out of reach, as behind a broken link or an empty mount
    point, keeps its rows. Of identical videos the first is kept, and duplicates
    in the JSON names the rest.

    patch-mean is the mean of the final patch tokens. salience is near 0 on
    still tissue and higher on instruments, and is not a probability. fused
    defaults to the model's own sample rate. patches takes 0.4 MB a frame with
    DINOv2-S. Writing any file needs twice its size of disk.
    """
    run_workflow("encode", locals(), _show_embeddings)


def _show_embeddings(result: "EncodeResult", console: Console) -> None:
    for name, original in result.duplicates.items():
        console.print(f"Left out {name}, a duplicate of {original}.")
    if result.features == "salience" and result.grid:
        rows, columns = result.grid
        console.print(f"{result.rows} salience map(s) of {rows} x {columns} patches: {result.out}")
        return
    patches = f", each for {result.grid[0]} x {result.grid[1]} patches" if result.grid else ""
    console.print(f"{result.rows} embedding(s) of width {result.width}{patches}: {result.out}")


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
    """Find the moments in an archive that look most like a picture, or like another moment.

    Crop a picture to the video's frame. A moment within half a second of a
    stored row uses that row, and needs neither the model nor the video. Files
    of cls and patch-mean features take any query, those of fused features only
    stored rows, and the others none. A file without a record needs --model.

    Every row is compared, with no index. --top may be up to 10,000, and the
    contact sheet shows 99. A match whose video is gone or changed gets an empty
    tile.

    Similarity is the cosine after each dimension is standardised over the
    archive. So unrelated frames are near 0, and values change a little as
    videos are added.
    """
    run_workflow("search", locals(), _show_matches)


def _show_matches(result: "SearchResult", console: Console) -> None:
    from medosjepa.video.images import IMAGE_SUFFIXES  # here, so that --help needs no OpenCV

    for match in result.matches:  # each line's end can be given as the next query
        is_still = Path(match.source).suffix.lower() in IMAGE_SUFFIXES
        moment = "" if is_still else f"@{clock_text(match.time)}"
        console.print(f"{match.similarity:5.2f}  {printable(match.source)}{moment}")
    console.print(f"{len(result.matches)} moment(s) among {result.rows:,} frames: {result.out}")
