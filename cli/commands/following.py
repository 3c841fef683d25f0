"""`medosjepa track` and `instruments`: their options and their summaries."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Argument, Option

from medosjepa.core.text import counted, printable

from .. import options
from ..forwarding import run_workflow
from ..tables import new_table, score_table

if TYPE_CHECKING:
    from medosjepa.measuring.job import InstrumentsResult
    from medosjepa.tracking.track_job import TrackResult

_MAX_ROWS = 20


def track(
    video: Annotated[Path, Argument(help="A video, its numbered frames, or a folder of either.")],
    points: Annotated[
        Path | None,
        Option(
            help="A CSV of frame,point,x,y, or DeepLabCut's. By default from --truth, or a grid."
        ),
    ] = None,
    model: options.Backbone = "starter",
    quality: options.Quality = "standard",
    out: Annotated[
        Path | None, Option(help="The CSV to write, or a folder for many. By default under runs/.")
    ] = None,
    overlay: Annotated[
        Path | None, Option(help="Also draw the points' trails into this .mp4.")
    ] = None,
    truth: Annotated[
        Path | None, Option(help="Score against the marks in this CSV, as TAP-Vid does.")
    ] = None,
    fps: Annotated[float | None, Option(help="Frames a second to look at. By default all.")] = None,
    folder_fps: options.FolderFps = None,
    layout: options.Layout = "auto",
    tone: options.Tone = "auto",
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Follow points on instruments or tissue through a video.

    It follows up to 10,000 points forwards from their first rows, or else a
    grid of about 150. It works at the area of 640x360. --fps keeps the frames
    in which points start. A model with a segmenter also doubts a point that has
    slipped off its instrument.

    In the overlay, a visible point is a dot with a trail, and a hidden one is a
    ring. For a folder of videos, --points and --truth are folders of NAME.csv.
    """
    run_workflow("track", locals(), show)


def show(result: "TrackResult", console: Console) -> None:
    if result.metrics:
        console.print(score_table(result.metrics, result.baselines))
    console.print(f"{result.points} point(s) through {result.frames} frames: {result.out}")
    if result.videos:
        console.print(f"{counted(len(result.videos), 'video')}, and {len(result.skipped)} skipped.")
    if result.overlay:
        console.print(f"Overlay: {result.overlay}")


def instruments(
    videos: Annotated[list[Path], Argument(help="Videos, pictures, or folders of either.")],
    model: options.Model,
    out: Annotated[Path | None, Option(help="A folder. By default one under runs/.")] = None,
    fps: Annotated[
        float | None, Option(help="Frames a second to look at; 10 is enough. By default all.")
    ] = None,
    overlay: Annotated[bool, Option(help="Draw the tips and their trails over each video.")] = True,
    labels: Annotated[
        Path | None,
        Option(help="Also measure each phase: label files, or what predict wrote."),
    ] = None,
    truth: Annotated[
        Path | None, Option(help="Score against boxes: a dataset, labels, or MOT's gt.txt.")
    ] = None,
    classes: Annotated[
        list[str] | None,
        Option(
            metavar="CLASS,CLASS", help="Which of a fine-tuned model's classes are instruments."
        ),
    ] = None,
    columns: options.Columns = None,
    time_unit: options.TimeUnit = None,
    label_fps: options.LabelFps = None,
    folder_fps: options.FolderFps = None,
    layout: options.Layout = "auto",
    tone: options.Tone = "auto",
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Follow each instrument's tip, and measure how far, how fast and how smoothly it moves.

    It finds up to six instruments a frame, and resumes a video by 3,000 frames.
    Frames over 0.25 s apart, and unrelated pictures, get tips, but no
    identities and no measures.
    """
    run_workflow("instruments", locals(), _show_instruments)


def _show_instruments(result: "InstrumentsResult", console: Console) -> None:
    if result.metrics:
        console.print(score_table(result.metrics, result.baselines))
    if rows := [row for row in result.hands if row["phase"] == "all"]:
        table = new_table("video", "hand", "in view, s", "path", "speed", "idle", "movements")
        for row in rows[:_MAX_ROWS]:
            table.add_row(
                printable(row["video"]),
                row["hand"],
                f"{row['time_in_view_s']:.1f}",
                f"{row['path_length_heights']:.2f}",
                f"{row['mean_speed_heights_per_s']:.3f}",
                f"{row['idle_share']:.0%}",
                str(row["movements"]),
            )
        console.print(table)
        console.print("Paths are in heights of the picture, and speeds in those a second.")
    assert result.out
    frames = counted(sum(each.frames for each in result.videos), "frame")
    console.print(f"Looked at {frames}. Tips, such as: {result.videos[0].tracks}")
    console.print(f"Measures: {result.out / 'metrics.csv'}, and by hand in hands.csv.")
    if result.skipped:
        console.print(f"{len(result.skipped)} skipped. The warnings say why.")
    console.print(f"Report: {result.report}")
