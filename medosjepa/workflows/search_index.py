"""The embeddings that `search` looks through, and the way back from a row to its frame."""

import os
from pathlib import Path

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.inference.embeddings import StoredEmbeddings
from medosjepa.inference.similarity import Similarity
from medosjepa.video.discovery import discover
from medosjepa.video.frames import Pixels, Size, Source
from medosjepa.video.images import ImageSequence
from medosjepa.video.seeking import frame_at


class SearchIndex:
    """A file's rows. Only each one's source and time are held in memory.

    Attributes:
        names: The sources, as `encode` named them.
        sources: (rows,), indices into `names`.
        times: (rows,), seconds.
    """

    def __init__(self, stored: StoredEmbeddings) -> None:
        embeddings = stored.arrays["embedding"]
        if len(embeddings.shape) != 2:
            raise UserError(
                f"The embeddings of {stored.path} are shaped {embeddings.shape}, and search needs "
                "one vector a frame. Encode with --features cls or patch-mean."
            )
        self.stored = stored
        self.width = embeddings.shape[1]
        self.names, self.sources = stored.sources()
        self.times = stored.column("time")
        if not np.isfinite(self.times).all():
            raise UserError(f"A time in {stored.path} is not a number. Remove that row.")
        self.similarity = Similarity(embeddings)

    def frame_number(self, row: int) -> int:
        return int(next(self.stored.arrays["frame"].blocks(row, row + 1))[0])

    def path_of(self, name: str) -> Path:
        """Where a source is: as seen from where it was encoded, from here, or from the file."""
        record = self.stored.record
        folders = [*([Path(record.working_folder)] if record else []), Path()]
        folders += self.stored.path.absolute().parents
        paths = [folder / name for folder in folders]
        return next((path for path in paths if os.path.exists(_on_disk(path))), paths[0])  # noqa: PTH110

    def source_called(self, path: Path) -> int | None:
        """The source that is this file or folder. If there is none, its name's end is enough."""
        real = path.resolve()
        own_names = {path.name, real.name}
        alike = [index for index, name in enumerate(self.names) if Path(name).name in own_names]
        same = [index for index in alike if self.path_of(self.names[index]).resolve() == real]
        if not same and not path.exists():
            ends = {index: Path(self.names[index]).parts[-len(path.parts) :] for index in alike}
            same = [index for index in alike if ends[index] == path.parts]
            if len(same) > 1:
                first, second = (self.names[index] for index in same[:2])
                raise UserError(f"{path} could be {first} or {second}. Give more of its path.")
        return same[0] if same else None

    def open_source(self, path: Path) -> Source:
        """The video, picture or series of frames at `path`, timed as `encode` would time it."""
        record = self.stored.record
        found = discover([_on_disk(path)], record.folder_fps if record else 1)
        for source in found.footage + found.stills:
            if source.name == str(path):
                return source
        raise UserError(f"{path} is no video, picture or folder of frames. Check the path.")

    def pixels(self, row: int, size: Size | None = None) -> Pixels:
        """A row's frame, (H, W, 3), read from its source. `UserError` says why it cannot be."""
        source = self.open_source(self.path_of(self.names[self.sources[row]]))
        if not isinstance(source, ImageSequence):
            lasts = self.times[self.sources == self.sources[row]].max()
            return frame_at(source, float(self.times[row]), lasts).pixels(size)
        number = self.frame_number(row)  # an older file does not record the folder's rate
        if number not in source.numbers:
            raise UserError(f"{source.name} no longer holds frame {number}.")
        return frame_at(source, number / source.fps).pixels(size)


def _on_disk(path: Path) -> Path:
    """One of several series of frames is named by a pattern, such as `left_*`, in their folder."""
    return path.parent if "*" in path.name and not os.path.exists(path) else path  # noqa: PTH110
