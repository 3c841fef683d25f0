"""`medosjepa prepare`: its options, and the tables of videos and of totals."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from rich.table import Column, Table
from typer import Option

from .. import options
from ..forwarding import run_workflow
from ..tables import new_table

if TYPE_CHECKING:
    from medosjepa.preparing.footage import PrepareResult

_LISTED_VIDEOS = 100  # the review page has them all


def prepare(
    videos: options.Videos,
    out: Annotated[
        Path | None, Option(help="The prepared folder. By default where pretrain looks for it.")
    ] = None,
    exclude: options.Exclude = None,
    mask: options.Mask = None,
    unhide: Annotated[
        bool, Option("--unhide", help="Forget these videos' earlier masks and exclusions.")
    ] = False,
    layout: options.Layout = "auto",
    tone: options.Tone = "auto",
    no_pictures: Annotated[
        bool, Option("--no-pictures", help="Keep frames and file names out of the review page.")
    ] = False,
    folder_fps: options.FolderFps = None,
    workers: Annotated[int | None, Option(min=1, help="Cores to use. By default all.")] = None,
    as_json: options.Json = False,
) -> None:
    """List what the videos are, and make the training copies. pretrain does this by itself.

    It first estimates the copies' time and size, and refuses if the disk cannot
    hold them. It cannot see a quota. The review page goes to OUT-review/, or to
    runs/review-NAME/. An exclude file there is never replaced: exclude-2.csv is
    written beside it.

    The --exclude table is a CSV or .xlsx, and may have headings such as
    Duration, Start (ms) and start_frame. A name that matches no video or
    several is an error, as is a stretch that holds no frame. Up to 100 masks
    may be given.
    """
    run_workflow("prepare", locals(), _show)


def _show(result: "PrepareResult", console: Console) -> None:
    table = new_table("source", "size", "cropped", "fps", "frames", "left out", "copy")
    for video in result.videos[:_LISTED_VIDEOS]:
        table.add_row(
            video.source,
            f"{video.width}x{video.height}",
            f"{video.crop[2]}x{video.crop[3]}",
            f"{video.fps:.4g}",
            str(video.frames),
            str(video.blank_frames + video.repeated_frames + video.excluded_frames),
            video.copy.folder.name[:6],
        )
    console.print(table)
    if len(result.videos) > _LISTED_VIDEOS:
        console.print(f"And {len(result.videos) - _LISTED_VIDEOS} more, which --json lists.")
    console.print(_totals_table(result))


def _totals_table(result: "PrepareResult") -> Table:
    length = (
        f"{result.hours:.1f} hours" if result.hours >= 1 else f"{60 * result.hours:.1f} minutes"
    )
    table = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    table.add_row("Used", f"{length} of footage, from {len(result.videos)} video(s)")
    table.add_row("Blank", f"{result.blank_share:.1%} of the frames, left out")
    table.add_row("Frozen", f"{result.repeated_share:.1%} of the frames, left out")
    skipped = [f"{name}: {reason}" for name, reason in result.skipped.items()]
    duplicates = [f"{name}: the same as {first}" for name, first in result.duplicates.items()]
    damaged = [video.source for video in result.videos if video.copy.summary.faults]
    for heading, lines in (("Damaged", damaged), ("Skipped", skipped), ("Duplicates", duplicates)):
        table.add_row(heading, "\n".join([f"{len(lines)} file(s)", *lines]))
    frames = sum(video.excluded_frames for video in result.videos)
    if frames or result.excluded:
        table.add_row("Excluded", f"{len(result.excluded)} whole video(s), and {frames} frame(s)")
    if others := result.passed_over:
        kinds = (f"{count} {suffix or 'without a suffix'}" for suffix, count in others.items())
        table.add_row("Passed over", f"{sum(others.values())} file(s)\n{', '.join(kinds)}")
    table.add_row("Copies", str(result.out))
    if result.review:
        table.add_row("Review", str(result.review))
    return table
