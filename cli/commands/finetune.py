"""`medosjepa finetune`: its options, and the table of test scores."""

from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Option

from medosjepa.core.scores import MAIN_SCORES
from medosjepa.core.text import counted, printable

from .. import options
from ..forwarding import run_workflow
from ..tables import mask_class_table, new_table, score_table, score_text

if TYPE_CHECKING:
    from medosjepa.finetuning.results import FinetuneResult

_SHOWN_SCORES = 5


def finetune(
    dataset: options.Dataset,
    model: Annotated[
        str | None, Option("--model", "-m", help=f"{options.ANY_MODEL} Signals alone need none.")
    ] = None,
    signals: options.Signals = None,
    out: options.RunOut = None,
    freeze: Annotated[
        bool | None, Option(help="Train the heads on cached features (the default), or end to end.")
    ] = None,
    split: Annotated[
        str | None,
        Option(help="An official split, holdout, crossval, loo, louo, or all, which tests none."),
    ] = None,
    test: options.Test = None,
    val: Annotated[
        list[str] | None, Option(metavar="ID,ID", help="Videos that choose the checkpoint.")
    ] = None,
    train_videos: Annotated[
        int | None, Option(metavar="N", help="Train on N videos, drawn by the seed.")
    ] = None,
    label_fraction: Annotated[
        float | None, Option(help="Train on this share of the labels, such as 0.1.")
    ] = None,
    without: Annotated[
        list[str] | None, Option(help="Hide an input: robot, vitals, context or picture.")
    ] = None,
    baselines: Annotated[
        list[str] | None,
        Option(metavar="gru,tcn", help="Also train these on the same features, as rows of table."),
    ] = None,
    preset: options.Preset = None,
    assignments: options.Set = None,
    steps: options.Steps = None,
    max_minutes: options.MaxMinutes = None,
    batch_size: options.BatchSize = None,
    workers: options.Workers = None,
    seed: options.Seed = None,
    seeds: Annotated[
        int, Option(metavar="N", help="Repeat the run with N seeds, counting up from --seed.")
    ] = 1,
    labels: options.Labels = None,
    columns: options.Columns = None,
    time_unit: options.TimeUnit = None,
    label_fps: options.LabelFps = None,
    folder_fps: options.PictureFps = None,
    layout: options.Layout = None,
    tone: options.Tone = None,
    device: options.Device = None,
    devices: options.Devices = 1,
    as_json: options.Json = False,
) -> None:
    """Train MedOS on labelled videos, or a segmenter on masks. Run it again to resume.

    --freeze caches features in runs/features/. With DINOv2-S they take 25 kB a
    sample, and 200 kB more with boxes or robot poses. --no-freeze trains the
    ViT on each sample and the one before it. Earlier frames keep the features
    from when they were last drawn.

    --train-videos draws whole patients, so it may take a few more videos. The
    draw follows the seed and not the backbone, and a larger N includes a
    smaller one's videos. --label-fraction instead thins the labels within every
    video, or on masks keeps that share of all training pictures. Both flags
    apply to the baselines too.

    --seeds may be up to 100, and a larger number later adds to the run.
    --without hides its input in training and afterwards.

    On a GPU, features follow the precision setting. predict and encode always
    use float32, so they can differ a little from a run's own test predictions.
    """
    run_workflow("finetune", locals(), show)


def show(result: "FinetuneResult", console: Console) -> None:
    console.print(f"Backbone: {printable(result.backbone)}")
    fold = result.folds[0]
    if result.model:
        trained_on = counted(len(fold.train), "patient" if result.dataset == "masks" else "video")
        console.print(f"Trained for {counted(fold.steps, 'step')} on {trained_on}.")
    if fold.test:
        _show_scores(result, console)
    else:
        console.print("No patient was held out, so there is no test score.")
    models = result.out / ("seeds" if len(result.seeds) > 1 else "folds")
    console.print(f"Model: {result.model}" if result.model else f"Models: {models}")
    console.print(f"Report: {result.report}")
    if not all(fold.finished for fold in result.folds):
        console.print("The time is up, and steps remain. The same command goes on with them.")


def _show_scores(result: "FinetuneResult", console: Console) -> None:
    from medosjepa.evaluation.scoring import unbeaten

    seeds = len(result.seeds)
    if result.model:
        tested = printable(", ".join(result.folds[0].test))
        console.print(f"On {tested}, which the model has not seen:")
    elif seeds > 1:
        folds = len(result.folds) // seeds
        console.print(f"Over {seeds} seeds of {folds} fold(s), with their standard deviation:")
    else:
        console.print(f"Over {len(result.folds)} folds, with the standard deviation between them:")
    metrics = {key: result.metrics[key] for key in MAIN_SCORES if key in result.metrics}
    metrics = dict(list(metrics.items())[:_SHOWN_SCORES])
    baselines = {name: each for name, each in result.baselines.items() if each.keys() & metrics}
    console.print(score_table(metrics, baselines, result.spread))
    if "miou" in metrics:
        console.print(mask_class_table(result.metrics))
    if "step" in result.confusion:
        keys = ("precision", "recall", "f1", "jaccard", "ap")
        table = new_table("step", *keys)
        for name in result.confusion["step"].classes:
            cells = (result.classes[f"phase_{key}"].get(name) for key in keys)
            table.add_row(printable(name), *map(score_text, cells))
        table.add_row("mean", *(score_text(result.metrics.get(f"phase_{key}")) for key in keys))
        console.print(table)
    if "ap_i" in metrics:
        console.print("ap is average precision, of instruments (i), verbs (v) and targets (t).")
    if unbeaten_baselines := unbeaten(metrics, baselines):
        listed = "; ".join(
            f"{key} ({', '.join(names)})" for key, names in unbeaten_baselines.items()
        )
        console.print(f"No better than a baseline: {listed}.", style="yellow")
    console.print(f"All scores: {result.out / 'scores.json'}, and scores.csv for each video.")
    if result.dataset != "masks":
        console.print("Predictions lie beside each model.")
