"""Finding the videos, frame folders and prepared folders under the paths that a user gives."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from medosjepa.core.constants import PREPARED_MARKER, RUN_MARKER
from medosjepa.core.errors import UserError
from medosjepa.video.drawings import is_drawn
from medosjepa.video.frames import Source
from medosjepa.video.images import IMAGE_SUFFIXES, ImageSequence
from medosjepa.video.reader import VIDEO_SUFFIXES, VideoFile
from medosjepa.video.segmentation_masks import find_masks, numbers_in

_NUMBERED = re.compile(r"(.*?)([0-9]{1,15})([^0-9]*)")  # prefix, last number, rest
DRAWN = "medosjepa drew it"  # the reason for skipping an overlay, or a drawing of flow


@dataclass
class DiscoveredSources:
    """The result of `discover`, sorted by kind."""

    footage: list[Source] = field(default_factory=list)  # videos and frame folders
    stills: list[Source] = field(default_factory=list)  # images that belong to no sequence
    prepared: list[Path] = field(default_factory=list)  # folders of training copies
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by source name
    others: Counter[str] = field(default_factory=Counter)  # counts of other files, by suffix
    segmented: set[str] = field(default_factory=set)  # the names of frame folders that have masks
    untimed: list[Source] = field(default_factory=list)  # frame folders whose rate is a guess


class _Folder(NamedTuple):
    path: Path
    videos: list[Path]
    images: list[Path]


def natural_order(name: str) -> list[tuple[str, int]]:
    """A sort key that puts 2 before 10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", name)]


def discover(paths: Sequence[Path], folder_fps: float = 1.0) -> DiscoveredSources:
    """Find the sources under `paths`, at any depth and in a fixed order.

    Hidden files are ignored, and so is what medosjepa drew, unless it is the only path. The
    segmentation masks in a folder are skipped. A file that is named in `paths` counts as a video
    whatever its suffix, unless that is an image's.

    Args:
        folder_fps: the frame rate to assume for frame folders, in frames a second.
    """
    if not 0 < folder_fps <= 1000:
        raise UserError(f"--folder-fps is {folder_fps}. Give a rate above 0 and up to 1000.")
    sources = DiscoveredSources()
    visited: set[Path] = set()
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Check the path.")
        if (path / PREPARED_MARKER).is_file():
            sources.prepared.append(path)
        elif path.is_dir():
            _add_folder(path, folder_fps, sources, visited)
        elif len(paths) > 1 and is_drawn(path):  # a shell's *.mp4 names those too
            sources.skipped[str(path)] = DRAWN
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            sources.stills.append(_still(path))
        else:
            sources.footage.append(VideoFile(path))
    return sources


def _still(path: Path) -> Source:
    return ImageSequence(str(path), [path], [0], 1.0)


def _add_folder(root: Path, fps: float, sources: DiscoveredSources, visited: set[Path]) -> None:
    """Add the sources in `root` and below it to `sources`."""
    folders = list(_walk(root, sources, visited))
    masks = find_masks(
        root,
        [path for folder in folders for path in folder.images],
        [path for folder in folders for path in folder.videos],
    )
    if masks:  # one entry serves for all, since a dataset has hundreds of folders of them
        sources.skipped[str(min(masks))] = (
            f"it is a segmentation mask. All {len(masks)} masks in {root} are left out"
        )
    mask_numbers = set(map(numbers_in, masks))
    for folder in folders:
        videos = [path for path in folder.videos if path not in masks]
        images = [path for path in folder.images if path not in masks]
        sources.footage += map(VideoFile, videos)
        if videos:  # numbered images beside videos are thumbnails or snapshots, not footage
            sources.stills += (_still(path) for path in images if not is_drawn(path))
            continue
        for sequence in _sequences(folder.path, images, fps, sources):
            sources.footage.append(sequence)
            if masks and not mask_numbers.isdisjoint(map(numbers_in, sequence.files)):
                sources.segmented.add(sequence.name)


def _walk(folder: Path, sources: DiscoveredSources, visited: set[Path]) -> Iterator[_Folder]:
    """`folder` and those below it. `sources` gets what cannot be used in them."""
    if folder.resolve() in visited:  # links may lead to a folder twice, or in a circle
        return
    visited.add(folder.resolve())
    try:
        names = sorted((n for n in os.listdir(folder) if not n.startswith(".")), key=natural_order)
    except OSError as error:
        sources.skipped[str(folder)] = str(error.strerror).lower()
        return
    videos = []
    images = []
    folders = []
    for name in names:
        path = folder / name
        suffix = path.suffix.lower()
        if path.is_dir():
            folders.append(path)
        elif suffix in VIDEO_SUFFIXES | IMAGE_SUFFIXES and not path.is_file():
            sources.skipped[str(path)] = "it is a broken link, or not a regular file"
        elif suffix in VIDEO_SUFFIXES:
            if not is_drawn(path):
                videos.append(path)
        elif suffix in IMAGE_SUFFIXES:
            images.append(path)
        else:
            sources.others[suffix] += 1
    yield _Folder(folder, videos, images)
    for child in folders:
        # What medosjepa wrote itself is not footage, even when it lies inside the archive.
        if not any(os.path.isfile(child / marker) for marker in (PREPARED_MARKER, RUN_MARKER)):
            yield from _walk(child, sources, visited)


def _sequences(
    folder: Path, images: list[Path], fps: float, sources: DiscoveredSources
) -> Iterator[ImageSequence]:
    """Group images whose names differ only in their last number. `sources` gets the other ones."""
    groups: dict[str, list[tuple[int, Path]]] = defaultdict(list)
    for path in images:
        if match := _NUMBERED.fullmatch(path.stem):
            groups[f"{match[1]}*{match[3]}"].append((int(match[2]), path))
        else:
            groups[path.name].append((0, path))
    # Opening every frame would be slow, so a series whose ends are footage is taken to be footage.
    for group in groups.values():
        if is_drawn(group[0][1]) or is_drawn(group[-1][1]):
            group[:] = [(number, path) for number, path in group if not is_drawn(path)]
    sequences = {pattern: group for pattern, group in groups.items() if len(group) > 1}
    sources.stills += (_still(group[0][1]) for group in groups.values() if len(group) == 1)
    for pattern, group in sequences.items():
        name = str(folder if len(sequences) == 1 else folder / pattern)
        numbers, files = zip(*sorted(group), strict=True)
        duplicate = next((i for i in range(1, len(group)) if numbers[i] == numbers[i - 1]), None)
        if duplicate is None:
            yield ImageSequence(name, list(files), list(numbers), fps)
        else:
            first, second = files[duplicate - 1 : duplicate + 1]
            sources.skipped[name] = (
                f"{first.name} and {second.name} are both frame {numbers[duplicate]}"
            )
