"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

VIDEOS = Argument(help="Videos, folders of videos or of numbered frames, or a prepared folder.")
Videos = Annotated[list[Path], VIDEOS]
Model = Annotated[str, Option("--model", "-m", help="A run folder or a weights file.")]
ANY_MODEL = "A run folder, a weights file, starter, or a public ViT's timm or Hugging Face name."
ANY_ENCODER = f"{ANY_MODEL} Any other timm model serves as a baseline."
Encoder = Annotated[str, Option("--model", "-m", help=ANY_ENCODER)]
Backbone = Annotated[str, Option("--model", "-m", help=ANY_MODEL)]
Dataset = Annotated[
    Path, Argument(help="A public dataset as it is shipped, or videos with label files.")
]
Labels = Annotated[
    Path | None, Option(help="A label file, folder or pattern, if not the dataset's own.")
]
Columns = Annotated[
    str | None, Option(metavar="ROLE=HEADING,...", help="As in step=Behavior,start=Onset.")
]
TimeUnit = Annotated[
    str | None, Option(help="Of the labels' times: s, ms, min, h, days, frames, h:mm and more.")
]
LabelFps = Annotated[
    float | None, Option(help="The rate at which the labels count frames. By default the video's.")
]
PictureFps = Annotated[
    float | None, Option(help="The rate at which pictures' names count frames. By default 1.")
]
Test = Annotated[list[str] | None, Option(metavar="ID,ID", help="Videos to score on.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. By default the best one present.")]
Devices = Annotated[
    int, Option(min=1, help="Share each batch among this many GPUs of this machine.")
]
Quality = Annotated[str, Option(help="fast, standard or best.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object; all else goes to stderr.")]
FolderFps = Annotated[
    float | None,
    Option(help="The rate at which the names in folders of frames count, if nothing shows it."),
]
Exclude = Annotated[
    Path | None, Option(help="A table of video,start,end to leave out. A video alone drops it all.")
]
Mask = Annotated[
    list[str] | None,
    Option(
        metavar="LEFT,TOP,WIDTH,HEIGHT",
        help="Black out this box, in shares of the picture. May be repeated.",
    ),
]
Layout = Annotated[
    str | None,
    Option(help="auto, plain, side-by-side or top-bottom. Of stereo, the left eye is used."),
]
Tone = Annotated[str | None, Option(help="auto, sdr, pq or hlg. HDR is tone-mapped.")]

RunOut = Annotated[Path | None, Option(help="The run folder. By default one under runs/.")]
Preset = Annotated[
    str | None,
    Option(
        help="mini, tiny, small, base, starter or a YAML file. By default it follows the device."
    ),
]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change one setting. May be repeated."),
]
Steps = Annotated[int | None, Option(help="The run's length. 0 saves the model as it starts.")]
MaxMinutes = Annotated[
    float | None,
    Option(help="Fit the schedule to this much training. With --steps, pause after this long."),
]
BatchSize = Annotated[int | None, Option(help="Samples in a step.")]
Workers = Annotated[int | None, Option(help="Loader processes. 0 decodes in the main process.")]
Seed = Annotated[int | None, Option(help="Seeds the weights, the sampling and the augmentation.")]
Signals = Annotated[
    list[str] | None,
    Option(metavar="COLUMN,COLUMN", help="Columns of the tables that are inputs, and not labels."),
]
