"""Finding label files, and the video that a file, a sheet or a cell is named after."""

import glob
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from medosjepa.core.constants import PREPARED_MARKER, RUN_MARKER
from medosjepa.core.errors import UserError
from medosjepa.datasets.readers.label_files import CONVERSIONS, LABEL_SUFFIXES
from medosjepa.video.discovery import natural_order
from medosjepa.video.frames import Source
from medosjepa.video.images import ImageSequence
from medosjepa.video.reader import VIDEO_SUFFIXES

# These words say what a file holds, and not which video it belongs to.
_FILLER = {
    *"label annotation phase step action tool instrument gesture event segment timestamp".split(),
    *"video frame image left continuous discrete gt export predict project boris elan".split(),
    *"signal vital log".split(),
}
_SUFFIXES = re.compile(
    f"({'|'.join(map(re.escape, [*VIDEO_SUFFIXES, *LABEL_SUFFIXES]))}){{1,2}}$", re.IGNORECASE
)


def find_label_files(root: Path, labels: str | None) -> list[Path]:
    """The files that may hold labels: those that --labels names, or else those with the videos."""
    if labels is not None:
        places = [labels] if Path(labels).exists() else glob.glob(labels, recursive=True)  # noqa: PTH207
        if not places:
            raise UserError(f"--labels {labels} does not exist. Check the path.")
        named = [path for path in map(Path, places) if path.is_file()]
        files = [file for place in places for file in _walk(Path(place), set(), True)]
    else:
        named = []
        files = list(_walk(root, set(), False)) if root.is_dir() else list(root.parent.iterdir())
    suffixes = (*LABEL_SUFFIXES, *CONVERSIONS)
    # Excel keeps a file ~$NAME beside an open workbook.
    files = [
        f for f in files if f.suffix.lower() in suffixes and not f.name.startswith((".", "~$"))
    ]
    return sorted(filter(Path.is_file, {*named, *files}), key=lambda path: natural_order(str(path)))


def _walk(folder: Path, visited: set[Path], with_predictions: bool) -> Iterator[Path]:
    """The files in a folder and below it. Our own results are never taken for labels unasked."""
    if folder.resolve() in visited or not folder.is_dir() or not os.access(folder, os.R_OK):
        return
    visited.add(folder.resolve())
    for entry in os.scandir(folder):
        path = Path(entry.path)
        if not entry.is_dir():
            yield path
            continue
        markers = [RUN_MARKER, PREPARED_MARKER, *([] if with_predictions else ["predictions.csv"])]
        if not entry.name.startswith(".") and not any(os.path.isfile(path / m) for m in markers):
            yield from _walk(path, visited, with_predictions)


def stem_of(source: Source) -> Path:
    """A video's path without its suffix, or a frame folder's path."""
    path = Path(source.name)
    return path if isinstance(source, ImageSequence) else path.with_suffix("")


def relative_names(root: Path, sources: list[Source]) -> list[str]:
    """Each video's path within the dataset, without its suffix."""
    is_alone = [Path(source.name) for source in sources] == [root]
    return [
        stem.absolute().name if is_alone else Path(os.path.relpath(stem, root)).as_posix()
        for stem in map(stem_of, sources)
    ]


def short_names(root: Path, sources: list[Source]) -> list[str]:
    """Each video's own name, or its folder's for one like video_left.avi, if no two are alike."""
    names = []
    for stem in (stem_of(source).absolute() for source in sources):
        names.append(stem.name if _key(stem.name) else stem.parent.name or stem.name)
    counts = Counter(map(str.casefold, names))
    longer = relative_names(root, sources)
    twins = Counter(map(str.casefold, longer))  # as x.mov beside x.mp4
    longer = [
        name + Path(source.name).suffix if twins[name.casefold()] > 1 else name
        for name, source in zip(longer, sources, strict=True)
    ]
    return [a if counts[a.casefold()] == 1 else b for a, b in zip(names, longer, strict=True)]


class VideoIndex:
    """Finds videos by the names that people and tools give them."""

    def __init__(self, sources: list[Source], names: list[str]) -> None:
        self._sources = sources
        self._parts = [_parts(str(stem_of(source).absolute())) for source in sources]
        self._videos: dict[tuple, list[int]] = defaultdict(list)
        for video, (parts, name) in enumerate(zip(self._parts, names, strict=True)):
            keys: set[tuple] = {("name", parts[-1]), ("name", _parts(name)[-1])}
            keys |= {("key", _key(parts[-1])), ("folder", _key("".join(parts[-2:-1])))}
            numbers = tuple(filter(str.isdecimal, _key(_parts(name)[-1])))
            for key in keys | {("number", numbers)}:
                self._videos[key].append(video)
        self._holders: dict[tuple, dict[str, np.ndarray]] = {}

    def find(self, text: str, file: Path, by_number: bool = True) -> int | None:
        """The index of the video that a name or a path in `file` stands for, or None.

        Letter case, punctuation, leading zeros and words such as "labels" do not matter. With
        `by_number`, 7 also stands for case07.
        """
        parts = _parts(text)
        if not parts:
            return None
        key = _key(parts[-1])
        stages: list[tuple] = [("name", parts[-1])]
        if not key and len(parts) > 1:  # as in case01/labels.csv
            key = _key(parts[-2])
        if key:
            stages.append(("key", key))
        if key and len(self._videos.get(("folder", key), [])) == 1 and len(self._sources) > 1:
            stages.append(("folder", key))
        if by_number and len(key) == 1:
            stages.append(("number", key))
        videos = next((self._nearest(s, parts) for s in stages if self._videos.get(s)), [])
        # Among videos of one name, the folders decide, and then the suffix.
        shared = {video: self._likeness(video, text, parts) for video in videos}
        most = max(shared.values(), default=None)
        best = [video for video in videos if shared[video] == most]
        if len(best) > 1:
            first, second = (self._sources[video].name for video in best[:2])
            raise UserError(
                f"The labels in {file} could belong to {first} or to {second}. Give a folder with "
                "only one of them, and the labels with --labels."
            )
        return best[0] if best else None

    def _nearest(self, stage: tuple, parts: list[str]) -> list[int]:
        """Of the videos under one key, those whose paths have the most of these parts.

        An archive may have thousands of videos called video.mp4, so they are indexed by part.
        """
        videos = self._videos[stage]
        if stage not in self._holders:
            holders = defaultdict(list)
            for position, video in enumerate(videos):
                for part in set(self._parts[video]):
                    holders[part].append(position)
            # A part that all of them have decides nothing.
            self._holders[stage] = {
                part: np.array(each) for part, each in holders.items() if len(each) < len(videos)
            }
        counts = np.zeros(len(videos), np.int16)
        for part in self._holders[stage].keys() & parts:
            counts[self._holders[stage][part]] += 1
        return [videos[position] for position in np.flatnonzero(counts == counts.max())]

    def _likeness(self, video: int, text: str, parts: list[str]) -> tuple[bool, bool]:
        """Whether a path has a video's suffix, and whether it has its folder."""
        own = self._parts[video]
        suffix = Path(self._sources[video].name).suffix.casefold()
        has_suffix = suffix in Path(text.strip().casefold()).suffixes
        return has_suffix, parts[-2:] == own[-2:]

    def has(self, text: str) -> bool:
        """Whether a name or a path is that of a video, but for its letter case and suffix."""
        return any(("name", part) in self._videos for part in _parts(text)[-1:])

    def may_name(self, path: Path) -> bool:
        """Whether a file is named after a video, or like a file for all of them."""
        return names_no_video(path) or self.find(str(path.absolute()), path) is not None


def episode_key(name: str) -> tuple[str, ...]:
    """What the names of one episode's tables share, as case01_log and Case_1_phases do."""
    last = _parts(name)[-1:] or [name]
    return _key(last[0]) or (last[0],)


def names_no_video(path: Path) -> bool:
    """Whether a file is called something like annotations.xml."""
    return not _key(_parts(path.name)[-1])


def _parts(text: str) -> list[str]:
    """The parts of a path from any system, in lower case and without the file's suffix."""
    text = unicodedata.normalize("NFKC", text).casefold().strip()
    return [part for part in re.split(r"[/\\]", _SUFFIXES.sub("", text)) if part]


def _key(name: str) -> tuple[str, ...]:
    """The words and numbers that tell a name from others."""
    words = re.findall(r"[^\W\d_]+|\d+", re.sub(r"^([0-9]+)[.,]0$", r"\1", name.casefold()))
    return tuple(
        word.lstrip("0") or "0"
        for word in words
        if word.removesuffix("s") not in _FILLER and word not in _FILLER
    )
