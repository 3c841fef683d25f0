"""`medosjepa pretrain`: its options, and the table of held-out scores."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Option

from medosjepa.core.scores import score_info
from medosjepa.core.text import counted

from .. import options
from ..forwarding import run_workflow
from ..tables import score_table

if TYPE_CHECKING:
    from medosjepa.pretraining.run import PretrainResult


def pretrain(
    videos: Annotated[list[Path] | None, options.VIDEOS] = None,
    out: options.RunOut = None,
    init: Annotated[
        str | None,
        Option(
            metavar="NAME_OR_PATH",
            help=f"Adapt this model. {options.ANY_MODEL} By default DINOv2, which is downloaded, "
            "unless --preset or --teacher is given. random starts from nothing.",
        ),
    ] = None,
    teacher: Annotated[
        str | None, Option(metavar="NAME_OR_PATH", help="Distil this model, named as for --init.")
    ] = None,
    probe: Annotated[
        Path | None, Option(metavar="DATASET", help="Probe on these labels at each scoring.")
    ] = None,
    preset: options.Preset = None,
    assignments: options.Set = None,
    steps: options.Steps = None,
    max_minutes: options.MaxMinutes = None,
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
    seed: options.Seed = None,
    exclude: options.Exclude = None,
    mask: options.Mask = None,
    layout: options.Layout = "auto",
    tone: options.Tone = "auto",
    no_pictures: Annotated[
        bool, Option("--no-pictures", help="Keep frames and file names out of the run folder.")
    ] = False,
    folder_fps: options.FolderFps = None,
    device: options.Device = None,
    devices: options.Devices = 1,
    as_json: options.Json = False,
) -> None:
    """Learn motion and content from unlabelled video. Run it again to resume.

    --probe only logs its scores: it does not choose the model, and takes no
    masks.

    A loss or gradient that is not finite skips its step, and five in a row stop
    the run. A collapsed embedding or a diverging flow gives a warning. If the
    disk or /dev/shm is full, or a loader dies or hangs, the run stops with the
    cause and can resume. With --workers 0, you must kill a run whose decoder
    hangs.

    A killed run resumes from its last checkpoint, or from the one before if
    that is damaged. A second command in the same folder is refused.

    To add a segmenter to an earlier model that has salience, whose encoder then
    stays as it is, give --init MODEL --steps 0 --set segmenter_steps=1200.
    """
    run_workflow("pretrain", locals(), show)


def show(result: "PretrainResult", console: Console) -> None:
    steps = counted(result.steps, "step")
    console.print(f"On held-out frames, after {steps} in {result.minutes:g} minutes:")
    shown = {key: each for key, each in result.metrics.items() if not score_info(key).is_diagnostic}
    console.print(score_table(shown, result.baselines))
    if "frame_order" in shown:
        console.print(
            "frame_order is the percent of held-out operations' frames that are put in order. With "
            "few of those it is noisy, and medosjepa probe tells more."
        )
    if "epe" in shown:
        console.print("epe is the flow's error in pixels.")
    if result.kept_step != result.steps:
        console.print(f"The model is that of step {result.kept_step}: later ones scored worse.")
    console.print(f"Model: {result.model}\nReport: {result.report}")
    if result.has_segmenter:
        console.print(f"For instrument masks: medosjepa segment INPUT --model {result.out}")
    if not result.finished:
        console.print("The time is up, and steps remain. The same command goes on with them.")
