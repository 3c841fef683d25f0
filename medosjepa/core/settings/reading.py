"""The settings that say how a dataset's labels are read."""

import re
from typing import Annotated, Literal

from pydantic import Field

from medosjepa.core.settings.config import Settings

Rate = Annotated[float, Field(ge=0.001, le=1000)]  # frames a second
TimeUnit = Literal["s", "ms", "min", "h", "days", "mm:ss", "h:mm", "mm:ss:00", "m.ss", "frames"]


class ReadingConfig(Settings):
    """How a dataset's label files are found and read. docs/datasets.md explains each setting."""

    labels: str | None = None  # a file, folder or pattern; None is the dataset's own folder
    columns: str | None = None  # such as "step=Behavior,start=Onset"
    signals: str | None = None  # the headings of columns that are inputs, such as "Hook,Clipper"
    time_unit: TimeUnit | None = None  # of times whose heading names none
    label_fps: Rate | None = None  # at which the labels count frames; None is the video's rate
    folder_fps: Rate | None = None  # at which the names of pictures count frames; None is 1
    layout: str | None = None  # as --layout; None guesses it from the picture
    tone: str | None = None  # as --tone; None follows the video's tag

    @property
    def signal_headings(self) -> list[str]:
        headings = (each.strip() for each in (self.signals or "").split(","))
        return [re.sub("(?i)^signal_", "", each) for each in headings if each]
