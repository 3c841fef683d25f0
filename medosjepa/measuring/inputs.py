"""The videos and pictures that `instruments` is given, and the classes that are instruments."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from medosjepa.core.errors import UserError
from medosjepa.core.keys import class_key
from medosjepa.core.model_card import MaskClasses, has_background
from medosjepa.datasets.sources import NamedSources
from medosjepa.video.frames import Frame, Source
from medosjepa.video.images import ImageSequence
from medosjepa.video.viewing import Viewing

_AN_INSTRUMENT = re.compile(
    "instrument|tool|grasper|forceps|hook|scissors|clipper|bipolar|irrigat|suction|driver|stapler"
)


@dataclass(frozen=True)
class Recording:
    name: Path  # its path below the input, without a suffix
    source: Source
    fps: float | None  # at which it is looked at; None is every frame
    is_timed: bool = True  # if not, its frames are unrelated pictures

    def frames(self, warn: Callable[[str], None]) -> Iterator[Frame]:
        if self.is_timed:
            return self.source.sampled(self.fps, warn)
        return self.source.frames(warn)

    def timed(self, frame: Frame) -> Frame:
        return frame if self.is_timed else replace(frame, time=math.nan)


def recordings_of(found: NamedSources, fps: float | None) -> list[Recording]:
    """A recording for each video, and one for all the pictures that belong to none."""
    recordings = [
        Recording(name, source, fps, source not in found.untimed)
        for name, source in found.videos.items()
    ]
    if files := [source.files[0] for source in found.stills]:
        name = Path("pictures")
        while name in found.videos:
            name = Path(f"{name}_")
        source = ImageSequence(str(files[0]), files, list(range(len(files))), 1.0, Viewing("plain"))
        recordings.append(Recording(name, source, None, is_timed=False))
    return recordings


def instrument_classes(classes: MaskClasses, names: Sequence[str]) -> list[int]:
    """The indices of the classes with these names or values, or else of those named like tools."""
    keys = [
        (class_key(name), str(value))
        for name, value in zip(classes.names, classes.values, strict=True)
    ]
    listed = f"The model's classes are {', '.join(classes.names)}."
    if unknown := [name for name in names if not any(class_key(name) in each for each in keys)]:
        raise UserError(f"--classes names {unknown[0]}. {listed}")
    if names:
        return [n for n, each in enumerate(keys) if not set(each).isdisjoint(map(class_key, names))]
    if len(keys) == 2 and has_background(classes.names) and classes.names[1].isdecimal():
        return [1]
    if named := [n for n, (name, _) in enumerate(keys) if _AN_INSTRUMENT.search(name)]:
        return named
    raise UserError(f"{listed} Say which are instruments, with --classes.")
