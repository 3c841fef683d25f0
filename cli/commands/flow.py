"""`medosjepa flow`: its options and its summary."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Argument, Option

from medosjepa.core.text import counted

from .. import options
from ..forwarding import run_workflow
from ..tables import score_table

if TYPE_CHECKING:
    from medosjepa.motion.flow_pair import FlowResult


def flow(
    first: Annotated[
        Path, Argument(help="The first picture, a video, its frames, or a folder of videos.")
    ],
    second: Annotated[Path | None, Argument(help="The second picture.")] = None,
    model: options.Backbone = "starter",
    quality: options.Quality = "standard",
    out: Annotated[
        Path | None,
        Option(help="The picture or video to draw, or a folder. By default under runs/."),
    ] = None,
    save: Annotated[
        Path | None,
        Option(help="Save the flow as .flo, KITTI .png or .npy. For a video, name a new folder."),
    ] = None,
    truth: Annotated[Path | None, Option(help="Score against this flow file.")] = None,
    views: Annotated[
        Path | None,
        Option(help="A folder for more pictures: legend, arrows, warped frame and occlusion."),
    ] = None,
    fps: Annotated[
        float | None, Option(help="A video's samples a second. By default every frame.")
    ] = None,
    folder_fps: options.FolderFps = None,
    layout: options.Layout = "auto",
    tone: options.Tone = "auto",
    save_as: Annotated[str, Option(help="The format of a video's flows: flo, png or npy.")] = "flo",
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Draw the optical flow between two pictures, or along a video.

    In the drawing, still is white, right is red, down yellow, left light blue
    and up violet. A video is drawn on one colour scale.

    --quality fast, standard and best let the ViT see up to 120, 700 and 1,000
    patches, and refine up to 12,000, 120,000 and 2.4 million pixels. Models
    without global matching, such as starter-1, keep slower steps of their own.

    --views takes twice as long. It writes colours.png, arrows.png, warped.png
    (the second picture pulled back along the flow) and occlusion.png (white
    where the two directions disagree).

    The flow is enlarged to the picture's size, so choose best for fine detail
    in HD. A stronger encoder follows more of the instruments that jump, and a
    ViT without a flow head gets the starter's refiner.
    """
    run_workflow("flow", locals(), show)


def show(result: "FlowResult", console: Console) -> None:
    if result.videos:
        count = counted(len(result.videos), "video")
        console.print(f"Flow of {count}, and {len(result.skipped)} skipped: {result.out}")
        return
    if result.metrics:
        console.print(score_table(result.metrics, result.baselines))
    console.print(f"Flow at {result.width}x{result.height}: {result.out}")
    console.print(
        f"White is still, and full colour is {result.colour_scale:.1f} px: "
        "red is right, yellow down, light blue left, violet up."
    )
    if result.motion:
        console.print(f"The camera's motion and the instruments' own: {result.motion}")
    if result.saved:
        console.print(f"Values: {result.saved}")
    if result.views:
        console.print(f"Legend, arrows, warped frame and occlusion: {result.views}")
