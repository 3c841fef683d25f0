"""The pictures and videos that `segment` is given, each with the name of its results."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from medosjepa.archive.concealing import Conceal, concealer
from medosjepa.core.errors import UserError
from medosjepa.core.storage.ledger import Origin
from medosjepa.datasets.sources import find_sources, relative_name, unique_name, videos_outside
from medosjepa.video.fingerprint import fingerprint
from medosjepa.video.frames import Frame, Source
from medosjepa.video.images import ImageSequence
from medosjepa.video.viewing import Viewing


@dataclass(frozen=True)
class Video:
    name: Path  # its path below the input, without a suffix
    source: Source
    fps: float | None  # at which it is segmented; None is every frame

    @property
    def label(self) -> str:
        return self.source.name

    def origin(self) -> Origin:
        rate = self.source.fps if isinstance(self.source, ImageSequence) else None
        settings = f"{self.source.picture.key} {rate} {self.fps}"
        return Origin(os.path.realpath(self.label), fingerprint(self.source), settings)

    def frames(self, warn: Callable[[str], None]) -> Iterator[Frame]:
        return self.source.sampled(self.fps, warn)

    def sparser(self, frames: float) -> "Video":
        """The same video, sampled so that it gives about this many frames at most."""
        seconds = (self.source.expected_frames() or 0) / self.source.frame_rate()
        return replace(self, fps=min(self.fps or math.inf, frames / seconds if seconds else 1.0))

    def picture_name(self, frame: Frame) -> Path:
        """The name of a frame as a file. It is PATIENT_FRAME, as a dataset of masks wants it."""
        return Path(f"{self.name}_{frame.number:06d}.jpg")


@dataclass(frozen=True)
class Picture:
    name: Path  # its path below the input, without a suffix
    source: ImageSequence  # the series that it is one of, of which the user may have hidden parts
    index: int

    @property
    def file(self) -> Path:
        return self.source.files[self.index]

    @property
    def label(self) -> str:
        return str(self.file)

    def origin(self) -> Origin:
        return Origin(
            os.path.realpath(self.file), picture_fingerprint(self.file), self.source.picture.key
        )

    def frames(self, warn: Callable[[str], None]) -> Iterator[Frame]:
        yield self.source.frame(self.index)

    def picture_name(self, frame: Frame) -> Path:
        return Path(f"{self.name}{self.file.suffix}")


Item = Video | Picture


def picture_fingerprint(path: Path) -> str:
    return fingerprint(ImageSequence(str(path), [path], [0], 1.0))


def find_items(
    paths: Sequence[Path], out: Path, fps: float | None, folder_fps: float | None, viewing: Viewing
) -> tuple[list[Item], dict[str, str]]:
    """What lies under `paths` and outside `out`, and the reason for each file that is skipped.

    Numbered pictures may be unrelated, so they are a video only with `folder_fps`.
    """
    items: list[Item] = []
    skipped: dict[str, str] = {}
    taken: set[str] = set()
    for root in paths:
        found = find_sources([root], folder_fps or 1.0, viewing)
        if found.prepared:
            raise UserError(f"{root} holds cropped training copies. Segment the source videos.")
        skipped |= found.skipped
        for source in videos_outside(out, root, [*found.footage, *found.stills]):
            if not isinstance(source, ImageSequence) or (folder_fps and len(source.files) > 1):
                items.append(Video(unique_name(relative_name(source, root), taken), source, fps))
                continue
            if viewing.layout == "auto":  # a picture's mask has the picture's size
                source = replace(source, viewing=Viewing("plain"))
            for index, file in enumerate(source.files):
                name = file.relative_to(root) if root.is_dir() else Path(file.name)
                items.append(Picture(unique_name(name.with_suffix(""), taken), source, index))
    if not items:
        raise UserError(f"No picture or video was found in {paths[0]}. Check the path.")
    return items, skipped


class Concealers:
    """Each item's `concealer`. The pictures of a series share one."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._by_source: dict[str, Conceal] = {}

    def of(self, item: Item) -> Conceal:
        if item.source.name not in self._by_source:
            self._by_source[item.source.name] = concealer(item.source, self._note)
        return self._by_source[item.source.name]
