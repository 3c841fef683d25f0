"""`medosjepa labels`: its options, and the tables of videos and of classes."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Argument, Option

from .. import options
from ..forwarding import run_workflow
from ..tables import new_table

if TYPE_CHECKING:
    from medosjepa.datasets.survey import LabelsResult, MaskLabelsResult

_MAX_PATIENT_ROWS = 50  # pictures whose names show no patient are each one


def labels(
    dataset: Annotated[Path, Argument(help="Labelled videos, one video, or masks.")],
    out: Annotated[
        Path | None, Option(help="A CSV file, to get a row a sample or picture.")
    ] = None,
    labels: options.Labels = None,
    columns: options.Columns = None,
    signals: options.Signals = None,
    time_unit: options.TimeUnit = None,
    label_fps: options.LabelFps = None,
    folder_fps: options.PictureFps = None,
    as_json: options.Json = False,
) -> None:
    """Show the labels as training would read them: their format, coverage and classes.

    It loads no model, and without --out reads only the videos' headers.

    An interval includes its last frame or whole second if the rows run on like
    0:00,0:29 and 0:30,1:09. A single frame's label also holds between frames up
    to a second apart, and a box between frames up to a quarter second apart. In
    a log of changes, which has five rows or more at a median gap of up to 2 s,
    the last row holds for only one more gap.
    """
    run_workflow("labels", locals(), _show)


def _show(result: "LabelsResult | MaskLabelsResult", console: Console) -> None:
    from medosjepa.datasets.survey import MaskLabelsResult  # here, so that --help stays quick

    console.print(f"Format: {result.format}")
    if isinstance(result, MaskLabelsResult):
        _show_masks(result, console)
    else:
        _show_videos(result, console)
    if result.out:
        console.print(f"Labels: {result.out}")


def _show_masks(result: "MaskLabelsResult", console: Console) -> None:
    console.print(f"{result.pictures} picture(s) of {len(result.patients)} patient(s)")
    patients = new_table("patient", "pictures")
    for name, count in list(result.patients.items())[:_MAX_PATIENT_ROWS]:
        patients.add_row(name, str(count))
    console.print(patients)
    if len(result.patients) > _MAX_PATIENT_ROWS:
        console.print("--out and --json list the other patients.")
    classes = new_table("class", "share of pixels", "pictures")
    for each in result.classes:
        classes.add_row(each.name, f"{each.share:.2%}", str(each.pictures))
    console.print(classes)
    console.print(f"Unknown, and never trained on or scored: {result.unknown_share:.2%} of pixels")


def _show_videos(result: "LabelsResult", console: Console) -> None:
    if result.columns:
        roles = (f"{role}={'+'.join(names)}" for role, names in result.columns.items())
        console.print(f"Columns: {', '.join(roles)}")
    console.print(
        f"{len(result.videos)} video(s), {result.hours:.3g} hours, {result.samples} samples at "
        f"{result.sample_rate:g} a second"
    )
    kinds = (
        f"{kind} {share:.0%}" for kind, share in result.coverage.items() if share or kind == "any"
    )
    console.print(f"Coverage, as the share of samples with a label: {', '.join(kinds)}")
    videos = new_table("video", "minutes", "samples", "coverage")
    for video in result.videos:
        minutes = f"{video.seconds / 60:.1f}"
        videos.add_row(video.name, minutes, str(video.samples), f"{video.coverage:.0%}")
    console.print(videos)
    if len(result.patients) < len(result.videos):
        console.print(f"{len(result.patients)} patient(s). Every split keeps these together:")
        for names in (names for names in result.patients if len(names) > 1):
            console.print(f"  {', '.join(names)}")
    for head, classes in result.classes.items():
        table = new_table(head, "share", "videos")
        for each in classes:
            table.add_row(each.name, f"{each.share:.1%}", str(each.videos))
        if classes:
            console.print(table)
