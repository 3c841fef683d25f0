"""The embeddings that `search` looks through, and the way back from a row to its frame."""

import itertools
import os
from pathlib import Path

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.datasets.sources import find_sources
from medosjepa.embeddings.similarity import Similarity
from medosjepa.embeddings.store import Part, Record, StoredEmbeddings, part_key
from medosjepa.video.decoding.seeking import TimedFrame, frame_at
from medosjepa.video.fingerprint import fingerprint
from medosjepa.video.frames import Source
from medosjepa.video.images import ImageSequence
from medosjepa.video.source_reading import fingerprints
from medosjepa.video.viewing import Viewing


class SourceReplaced(UserError):
    """A source's name now stands for other content than its rows were made from."""


class SearchIndex:
    """A file's rows. Only each one's source and time are held in memory.

    Attributes:
        names: The sources, as `encode` named them.
        sources: (rows,), indices into `names`.
        times: (rows,), seconds.
    """

    def __init__(self, stored: StoredEmbeddings) -> None:
        self.embeddings = embeddings = stored.arrays["embedding"]
        if len(embeddings.shape) != 2:
            raise UserError(
                f"The embeddings of {stored.path} are shaped {embeddings.shape}, and search needs "
                "one vector a frame. Encode with --features cls or patch-mean."
            )
        self.stored = stored
        self.width = embeddings.shape[1]
        self.names, self.sources = stored.sources()
        self.times = np.array(stored.arrays["time"].mapped(), np.float64)
        if not np.isfinite(self.times).all():
            raise UserError(f"A time in {stored.path} is not a number. Remove that row.")
        self.similarity = Similarity(embeddings)
        # The parts against which a source can be checked. Several stills need fingerprints.
        parts = stored.record.parts if stored.record else []
        checkable = (part for part in parts if part.fingerprints or len(part.sources) == 1)
        self._parts = {each.sources[0]: each for part in checkable for each in part.by_source()}
        self._opened: dict[str, Source] = {}

    def frame_number(self, row: int) -> int:
        return int(self.stored.arrays["frame"].row(row))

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

    def copy_of(self, path: Path) -> int | None:
        """The source that had this video's content when it was encoded, under any name."""
        content = fingerprints([self.open_source(path)])
        known = (self._parts.get(name) for name in self.names)
        same = (i for i, part in enumerate(known) if part and content & {*part.fingerprints})
        return next(same, None)

    def open_source(self, path: Path, needs_rate: bool = False) -> Source:
        """The video, picture or series of frames at `path`, as `encode` would see and time it."""
        record = self.stored.record
        viewing = Viewing.of(record.layout, record.tone) if record else Viewing()
        found = find_sources([_on_disk(path)], record.folder_fps if record else 1, viewing)
        for source in found.footage + found.stills:
            if source.name == str(path):
                if needs_rate and source in found.untimed:
                    raise UserError(
                        f"Nothing shows the frame rate of {path}. Give one of its pictures as the "
                        "query."
                    )
                return source
        raise UserError(f"{path} is no video, picture or folder of frames. Check the path.")

    def source_of(self, row: int) -> Source:
        """A row's source. `UserError` says why it cannot be had, or is no longer the same."""
        name = self.names[self.sources[row]]
        if name not in self._opened:
            source = self.open_source(self.path_of(name))
            record = self.stored.record
            part = self._parts.get(name)
            if record and part and not _is_same(source, part, record):
                raise SourceReplaced(f"{name} has changed since it was encoded. Encode it again.")
            self._opened[name] = source
        return self._opened[name]

    def frame(self, row: int) -> TimedFrame:
        """A row's frame, read from its source. `UserError` says why it cannot be."""
        source = self.source_of(row)
        if isinstance(source, ImageSequence):
            number = self.frame_number(row)  # an older file does not record the folder's rate
            if number not in source.numbers:
                raise UserError(f"{source.name} no longer holds frame {number}.")
            return frame_at(source, number / source.fps)
        part = self._parts.get(self.names[self.sources[row]])
        start = 0.0
        if not (part and part.fingerprints):  # such a file counts time from the first frame
            first = next(source.frames(lambda _: None, threads=1))
            start = first.time if first.number == 0 else 0
        last_time = self.times[self.sources == self.sources[row]].max()
        return frame_at(source, start + float(self.times[row]), start + last_time)


def _is_same(source: Source, part: Part, record: Record) -> bool:
    """Whether a source has the content from which the rows of its one-source `part` were made."""
    if part.fingerprints:
        return fingerprint(source) in part.fingerprints
    if source.picture.track:  # a release without fingerprints always read track 0
        raise SourceReplaced(f"{source.name} was encoded from another track. Encode it again.")
    # It hashed the fingerprint into the key, with a sample rate that it did not record. So each
    # likely rate is tried.
    content = fingerprint(source)
    contents = {f"{content} None"}
    if isinstance(source, ImageSequence):
        contents = {f"{content} {source.fps}", f"{content} {source.fps:g}"}  # 25.0, or 25
    decimals = (k / 1000 for k in range(1, 120_001))
    rates = itertools.chain([None], (1 / k for k in range(1, 601)), decimals)
    settings = (f"1 {record.model_hash} {record.features} {rate}" for rate in rates)
    return any(part_key(each, [text]) == part.key for each in settings for text in contents)


def _on_disk(path: Path) -> Path:
    """One of several series of frames is named by a pattern, such as `left_*`, in their folder."""
    return path.parent if "*" in path.name and not os.path.exists(path) else path  # noqa: PTH110
