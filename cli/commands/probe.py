"""`medosjepa probe`: its options, and the table that compares the models."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Argument, Option

from .. import options
from ..forwarding import run_workflow
from ..tables import new_table, score_text

if TYPE_CHECKING:
    from medosjepa.probing.probe_report import ProbedModel, ProbeResult


def probe(
    dataset: Annotated[
        Path, Argument(help="A dataset as for finetune, or one with segmentation masks.")
    ],
    model: Annotated[
        list[str], Option("--model", "-m", help=f"{options.ANY_ENCODER} May be repeated.")
    ],
    split: Annotated[
        str | None,
        Option(help="As for finetune. By default loo up to ten patients, and crossval for more."),
    ] = None,
    test: options.Test = None,
    max_frames: Annotated[int, Option(help="Sample at most about this many frames a video.")] = 500,
    out: Annotated[Path | None, Option(help="A folder for scores.json and report.html.")] = None,
    labels: options.Labels = None,
    columns: options.Columns = None,
    time_unit: options.TimeUnit = None,
    label_fps: options.LabelFps = None,
    folder_fps: options.PictureFps = None,
    layout: options.Layout = None,
    tone: options.Tone = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Compare frozen features on labelled videos or masks: did pretraining help?

    On labelled video it scores the CLS tokens, and on masks the patch tokens. A
    timm baseline gives its pooled feature, or its last feature map, whose
    coarseness is a handicap on masks. Nothing is saved without --out.
    """
    run_workflow("probe", locals(), _show)


def _show(result: "ProbeResult", console: Console) -> None:
    unit = result.unit
    summary = "IoU of all test pixels" if unit == "patient" else "Mean"
    console.print(
        f"{result.dataset}: {len(result.test_videos)} test {unit}(s) in {result.folds} fold(s). "
        f"{summary} +/- standard deviation over {unit}s."
    )
    # Paths are too long to head a column.
    labels = [f"#{number}" for number in range(1, len(result.models) + 1)]
    for label, model in zip(labels, result.models, strict=True):
        console.print(f"  {label}: {model.label}")
    table = new_table("score", *labels, *result.baselines)
    for key in result.score_keys:
        cells = [_mean_and_spread(model, key) for model in result.models]
        cells += [score_text(baseline.get(key), key) for baseline in result.baselines.values()]
        table.add_row(key, *cells)
    console.print(table)
    console.print("Linear probes, with the noise as a 95% interval over the same patients:")
    for comparison in result.comparisons:
        console.print(f"  {comparison.sentence}")
    if result.out:
        console.print(f"Scores and report: {result.out}")


def _mean_and_spread(model: "ProbedModel", key: str) -> str:
    values = [scores[key] for scores in (model.metrics, model.spread) if key in scores]
    return "\n+/-".join(score_text(value, key) for value in values)
