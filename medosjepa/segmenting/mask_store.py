"""The files of masks: a PNG for a picture, and for a video zip files of a PNG a frame."""

import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np

from medosjepa.core.model_card import MaskClasses
from medosjepa.core.storage.csv_files import csv_bytes
from medosjepa.core.storage.ledger import Ledger, Origin
from medosjepa.segmenting.inputs import Item, Picture, Video
from medosjepa.video.drawings import marked_as_drawn

PART_FRAMES = 1000  # in each zip file but the last, which has fewer. A command resumes by parts
Masked = tuple[int, float, np.ndarray]  # a frame's number, its seconds and its class indices
_PNG_OPTIONS = (
    cv2.IMWRITE_PNG_COMPRESSION,
    3,
    cv2.IMWRITE_PNG_STRATEGY,
    cv2.IMWRITE_PNG_STRATEGY_RLE,
)


class MaskStore:
    """A folder of one model's masks. It takes and gives class indices, and stores their values.

    An `origin` is an item's, as it was before the item was read.
    """

    def __init__(self, folder: Path, ledger: Ledger, classes: MaskClasses, model_hash: str) -> None:
        self._folder = folder
        self._ledger = ledger
        self._classes = classes
        self._model_hash = model_hash
        self._values = np.resize(np.array(classes.values, np.uint8), 256)
        self._indices = np.zeros(256, np.uint8)
        self._indices[list(classes.values)] = range(len(classes.values))

    def path_of(self, item: Item) -> Path:
        """A picture's PNG, or the folder of a video's parts."""
        return self._folder / (f"{item.name}.png" if isinstance(item, Picture) else item.name)

    def write_class_names(self) -> None:
        pairs = zip(self._classes.values, self._classes.names, strict=True)
        lines = "".join(f"{value}: {name}\n" for value, name in pairs)
        why_not = "names other classes than this model's"
        self._ledger.write_once(self._folder / "class_names.txt", lines.encode(), why_not)

    def has_picture(self, picture: Picture, origin: Origin) -> bool:
        return self._ledger.has(self.path_of(picture), self._by_model(origin))

    def write_picture(self, picture: Picture, origin: Origin, mask: np.ndarray) -> None:
        self._ledger.write(self.path_of(picture), self._png(mask), self._by_model(origin))

    def finished_parts(self, video: Video, origin: Origin) -> list[int]:
        """The number of frames in each part that is done. Outdated parts are deleted."""
        # All are checked first, so that none is deleted if one was edited.
        is_current = {
            path: self._ledger.has(path, self._by_model(origin)) for path in self._parts(video)
        }
        sizes: list[int] = []
        while is_current.get(path := self._part(video, len(sizes))):
            del is_current[path]
            with zipfile.ZipFile(path) as part:
                sizes.append(len(part.namelist()) - 1)
        for path in is_current:
            path.unlink()
        return sizes

    def write_part(self, video: Video, origin: Origin, index: int, masks: Iterable[Masked]) -> int:
        """Write masks, and return their count."""
        path = self._part(video, index)
        times = {}
        with (
            self._ledger.writing(path, self._by_model(origin)) as partial,
            zipfile.ZipFile(partial, "w") as part,
        ):
            for number, time, mask in masks:
                part.writestr(f"{number:06d}.png", self._png(mask))
                times[number] = round(time, 6)
            part.writestr("frames.csv", csv_bytes({"frame": times, "time": times.values()}))
        return len(times)

    def read(self, item: Item) -> Iterator[np.ndarray]:
        """An item's masks in order, each (H, W) uint8."""
        if isinstance(item, Picture):
            yield self._decoded(self.path_of(item).read_bytes())
            return
        for path in self._parts(item):
            with zipfile.ZipFile(path) as part:
                yield from (self._decoded(part.read(name)) for name in part.namelist()[:-1])

    def _by_model(self, origin: Origin) -> Origin:
        return origin._replace(settings=f"{origin.settings} {self._model_hash}")

    def _part(self, video: Video, index: int) -> Path:
        return self.path_of(video) / f"masks-{index:05d}.zip"

    def _parts(self, video: Video) -> list[Path]:
        return sorted(self.path_of(video).glob("masks-*.zip"))

    def _png(self, mask: np.ndarray) -> bytes:
        encoded = cv2.imencode(".png", cv2.LUT(mask, self._values), _PNG_OPTIONS)[1]
        return marked_as_drawn(encoded.tobytes())  # so that no command takes it for footage

    def _decoded(self, png: bytes) -> np.ndarray:
        values = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_GRAYSCALE)
        assert values is not None  # the ledger has checked the file
        return cv2.LUT(values, self._indices)
