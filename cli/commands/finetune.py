"""`medosjepa finetune`: its options, and the table of test scores."""

from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Option

import medosjepa
from medosjepa.core.config_loader import parse_assignments

from .. import options
from ..launching import relaunch
from ..running import run
from ..tables import score_table

if TYPE_CHECKING:
    from medosjepa.finetuning.cross_validation import FinetuneResult


def finetune(
    dataset: options.Dataset,
    model: options.Backbone,
    out: options.RunOut = None,
    freeze: Annotated[
        bool | None, Option(help="Train the heads on cached features (the default), or end to end.")
    ] = None,
    split: Annotated[
        str | None, Option(help="An official split's name, or holdout, crossval, loo or louo.")
    ] = None,
    test: options.Test = None,
    val: Annotated[
        list[str] | None, Option(metavar="ID,ID", help="Videos that choose the checkpoint.")
    ] = None,
    label_fraction: Annotated[
        float | None, Option(help="Train on this share of the labels, such as 0.1.")
    ] = None,
    without: Annotated[
        list[str] | None, Option(help="Hide an input: robot, vitals, context or picture.")
    ] = None,
    preset: options.Preset = None,
    assignments: options.Set = None,
    steps: options.Steps = None,
    max_minutes: options.MaxMinutes = None,
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
    seed: options.Seed = None,
    labels: options.Labels = None,
    columns: options.Columns = None,
    time_unit: options.TimeUnit = None,
    label_fps: options.LabelFps = None,
    folder_fps: options.PictureFps = None,
    device: options.Device = None,
    devices: options.Devices = 1,
    as_json: options.Json = False,
) -> None:
    """Train MedOS on labelled videos, and score it on held-out ones. Run it again to resume."""
    run(
        lambda display: medosjepa.finetune(
            dataset,
            model=model,
            out=out,
            freeze=freeze,
            split=split,
            test=test or (),
            val=val or (),
            label_fraction=label_fraction,
            without=without or (),
            preset=preset,
            settings=parse_assignments(assignments or []),
            steps=steps,
            max_minutes=max_minutes,
            batch_size=batch_size,
            workers=workers,
            seed=seed,
            labels=labels,
            columns=columns,
            time_unit=time_unit,
            label_fps=label_fps,
            folder_fps=folder_fps,
            device=device,
            observer=display,
        ),
        show,
        as_json,
        lambda: relaunch(devices, device),
    )


def show(result: "FinetuneResult", console: Console) -> None:
    from medosjepa.evaluation.scoring import unbeaten

    if result.model:
        fold = result.folds[0]
        console.print(f"Trained for {fold.steps} steps on {len(fold.train)} video(s).")
        console.print(f"On {', '.join(fold.test)}, which the model has not seen:")
    else:
        console.print(f"Over {len(result.folds)} folds, with the standard deviation between them:")
    console.print(score_table(result.metrics, result.baselines, result.spread))
    if "ap_i" in result.metrics:
        console.print("ap is average precision, of instruments (i), verbs (v) and targets (t).")
    if unbeaten_baselines := unbeaten(result.metrics, result.baselines):
        listed = "; ".join(
            f"{key} ({', '.join(names)})" for key, names in unbeaten_baselines.items()
        )
        console.print(f"No better than a trivial answer: {listed}.", style="yellow")
    console.print(f"Model: {result.model}" if result.model else f"Models: {result.out / 'folds'}")
    console.print(f"Scores: {result.out / 'scores.json'}. Predictions lie beside each model.")
    console.print(f"Report: {result.report}")
    if not all(fold.finished for fold in result.folds):
        console.print("The time is up, and steps remain. The same command goes on with them.")
