"""`medosjepa predict`: its options and its summary."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Argument, Option

from medosjepa.core.text import printable

from .. import options
from ..forwarding import run_workflow
from ..tables import new_table

if TYPE_CHECKING:
    from medosjepa.prediction.predict_video import PredictResult


def predict(
    video: Annotated[
        Path, Argument(help="A video, its frames, a table of signals, or a folder of such.")
    ],
    model: options.Model,
    out: Annotated[
        Path | None, Option(help="The CSV, or a folder for several videos. By default under runs/.")
    ] = None,
    overlay: Annotated[
        Path | None,
        Option(help="Also draw the predictions into this .mp4, or one so named a video."),
    ] = None,
    episode: Annotated[
        Path | None,
        Option(help="A video's CSV of signals, vitals, robot state or context, or their folder."),
    ] = None,
    signals: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN,COLUMN", help="The signals' headings, if they differ from training's."
        ),
    ] = None,
    label_fps: options.LabelFps = None,
    starts_at: Annotated[
        str | None,
        Option(
            metavar="TIME",
            help="How far into the operation the video begins, such as 0 or 12:30. By default "
            "nothing is assumed.",
        ),
    ] = None,
    offline: Annotated[
        bool, Option("--offline", help="Judge each step from the later frames too.")
    ] = False,
    folder_fps: options.FolderFps = None,
    layout: options.Layout = "auto",
    tone: options.Tone = "auto",
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Write a MedOS's steps, forecasts, actions, risk and waypoints. A folder resumes.

    For one video, --out x.csv names the other files x-segments.csv,
    x-timeline.png and x.eaf. For a folder, a/case1.mp4 takes a/case1.csv from
    the folder of --episode, and a video that fails is listed under skipped.

    The overlay outlines the heatmap, or else salience, above a panel with the
    predictions. Its font has no Chinese.

    The video is sampled at the rate that the model was trained at. The test
    predictions of finetune are those of --starts-at 0. A model of format 1
    always starts at 0, and refuses --offline.
    """
    run_workflow("predict", locals(), show)


def show(result: "PredictResult", console: Console) -> None:
    heads = ", ".join(result.heads)
    console.print(f"{result.rows} rows at {result.sample_rate:g} Hz, with {heads}: {result.out}")
    first = result.videos[0]
    if first.minutes:
        table = new_table("step", "mean minutes a video" if result.summary else "minutes")
        for step in first.minutes:
            minutes = sum(video.minutes[step] for video in result.videos) / len(result.videos)
            table.add_row(printable(step), f"{minutes:.2f}")
        console.print(table)
    if result.summary:
        cached = sum(video.cached for video in result.videos)
        console.print(
            f"{len(result.videos)} video(s), of which {cached} had been done before. "
            f"{len(result.skipped)} more skipped. Summary: {result.summary}"
        )
    elif first.segments:
        console.print(f"Segments: {first.segments}\nTimeline: {first.timeline}")
        console.print(f"To correct in ELAN: {first.elan}")
    if result.overlay:
        console.print(f"Overlay: {result.overlay}")
