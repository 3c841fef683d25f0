"""`medosjepa demo`: its options, and the summary of each stage."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Option

from .. import options
from ..forwarding import run_workflow
from . import finetune, flow, predict, pretrain

if TYPE_CHECKING:
    from medosjepa.workflows.demo import DemoResult


def demo(
    out: Annotated[Path, Option(help="The folder for all that it makes.")] = Path("runs/demo"),
    steps: Annotated[
        int | None, Option(help="Training steps, for a shorter or longer demo.")
    ] = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Generate surgical-like video, and take it through every stage. Needs no data.

    It generates 24 episodes with every kind of label, trains mini on 20, and
    scores the other four.
    """
    run_workflow("demo", locals(), _show)


def _show(result: "DemoResult", console: Console) -> None:
    console.rule("pretrain")
    pretrain.show(result.pretrain, console)
    console.rule("flow, on a scene that the model has not seen")
    flow.show(result.flow, console)
    console.rule("encode")
    console.print(f"{result.encode.rows} embeddings: {result.encode.out}")
    console.rule("finetune")
    finetune.show(result.finetune, console)
    console.rule("predict")
    predict.show(result.predict, console)
