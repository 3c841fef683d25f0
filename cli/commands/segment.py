"""`medosjepa segment`: its options and its summary."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Argument, Option

from medosjepa.core.text import counted

from .. import options
from ..forwarding import run_workflow
from ..tables import mask_class_table, score_table, without_class_scores

if TYPE_CHECKING:
    from medosjepa.segmenting.job import SegmentResult


def segment(
    inputs: Annotated[list[Path], Argument(help="Pictures, videos, or folders of either.")],
    model: Annotated[
        str | None,
        Option("--model", "-m", help="A run with a segmenter. With --from, any model, or none."),
    ] = None,
    from_mask: Annotated[
        Path | None,
        Option("--from", metavar="MASK", help="Carry this mask of one frame through the video."),
    ] = None,
    frame: Annotated[
        int | None,
        Option(help="That mask's frame. By default the number in its name, or the first."),
    ] = None,
    out: Annotated[Path | None, Option(help="A folder. By default one under runs/.")] = None,
    fps: Annotated[
        float | None, Option(help="Masks a second of video. By default every frame has one.")
    ] = None,
    format: Annotated[
        str, Option(help="png, or coco or cvat: a file to correct in those tools, with its frames.")
    ] = "png",
    overlay: Annotated[
        bool, Option("--overlay", help="Also draw the masks over the inputs, in overlays/.")
    ] = False,
    pick: Annotated[
        int | None, Option(metavar="N", help="Write only the N frames most worth labelling.")
    ] = None,
    truth: Annotated[
        Path | None, Option(help="Score against a dataset, a tool's file or a folder of masks.")
    ] = None,
    instruments: Annotated[
        list[str] | None,
        Option(metavar="CLASS,CLASS", help="Which classes of --truth are instruments."),
    ] = None,
    folder_fps: Annotated[
        float | None, Option(help="Take numbered pictures for a video's frames, at this rate.")
    ] = None,
    layout: options.Layout = "auto",
    tone: options.Tone = "auto",
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Write masks: of instruments, of a fine-tuned model's classes, or of what you have drawn.

    Running again does only what is new, and resumes a video by the thousand
    frames. Another model or --fps replaces the masks. A mask that you have
    edited, or that is another input's, is kept, and its input is skipped.

    --format coco and cvat write an object for each connected region, and every
    frame that has a mask, so use --fps or --pick with long videos. --pick N
    looks at 40 N frames, and 1,000 at least, shared alike among the inputs.

    Masks in a folder of --truth are named like their pictures, and classes are
    matched by name or number. For a pretrained model and several true classes,
    --instruments says which count. Otherwise those that the model mostly finds
    count, with a warning.

    --from does not resume. Any model serves, and an adapted one is better.
    """
    run_workflow("segment", locals(), _show)


def _show(result: "SegmentResult", console: Console) -> None:
    if result.metrics:
        console.print(score_table(without_class_scores(result.metrics), result.baselines))
        console.print(mask_class_table(result.metrics))
    console.print(
        f"{counted(result.frames, 'mask')} of {counted(len(result.inputs), 'input')}: {result.out}"
    )
    if cached := sum(each.cached for each in result.inputs):
        console.print(f"{cached} input(s) had been done before.")
    if result.skipped:
        console.print(f"{len(result.skipped)} skipped. The warnings say why.")
    if result.annotations:
        console.print(f"To correct: {result.annotations}, with the frames in images/.")
    else:
        values = ", ".join(
            f"{value} is {name}" for name, value in result.classes.items() if name != str(value)
        )
        console.print(f"A mask's values are the classes{': ' if values else ''}{values}.")
    if result.lost:
        stretches = counted(len(result.lost), "time")
        console.print(f"Lost or out of view {stretches}: {result.inputs[0].masks / 'lost.csv'}")
    if overlay := next((each.overlay for each in result.inputs if each.overlay), None):
        console.print(f"Overlays, such as: {overlay}")
