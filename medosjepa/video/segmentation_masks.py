"""Telling segmentation masks from footage, among the files of an archive.

A name alone would lose a recording of mask ventilation, and the pixels alone a test pattern. So
files are masks if they look like one, and either their path says so or they match other pictures
number for number.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from medosjepa.core.indices import evenly_spaced
from medosjepa.video.decoding.glimpses import video_glimpses
from medosjepa.video.frames import Pixels, UnreadableSource
from medosjepa.video.images import decode_image
from medosjepa.video.reader import VideoDecoder

_MASK_WORDS = re.compile(
    r"mask|segment|semseg|semantic|instance|panoptic|label|annot|truth|trimap"
    r"|(?<![a-z])(?:gts?|segs?|anns?|gtfine|gtcoarse)(?![a-z])",
    re.IGNORECASE,
)
_MASK_FOLDER = re.compile(r"(.*[_ -])?masks|gt|ground.?truth|segmentation(s|class)?", re.IGNORECASE)
_SAMPLES = 5  # files of a series that are looked at
_GRID = 96  # a picture is judged from at least this many pixels along its short side
_MIN_BACKGROUND = 0.2  # the share of the commonest colour; a test pattern's bars each have less
_MAX_CLASSES = 64
# In a blurred mask, flat areas of a few colours fill at least this share of the foreground.
_LARGE_REGIONS = 4
_MIN_INSIDE = 0.25
_NOISE = 30  # of 255; what compression may add to the background


def numbers_in(path: Path) -> tuple[int, ...]:
    """The numbers in a file's name, which a picture shares with its masks."""
    return tuple(map(int, re.findall(r"[0-9]{1,15}", path.stem)))


def find_masks(root: Path, images: Sequence[Path], videos: Sequence[Path]) -> set[Path]:
    """The masks among the files below `root`. Ordinary footage costs a few files' reading."""
    masks = {path for path in videos if _has_mask_name(root, path) and _is_mask_video(path)}
    # Series with the same numbers may be pictures and their masks.
    alike: dict[frozenset, list[list[Path]]] = defaultdict(list)
    for files in _series(images):
        if _has_mask_name(root, files[0]) and _are_masks(files):
            masks.update(files)
        elif len(numbers := frozenset(map(numbers_in, files))) > 1:
            alike[numbers].append(files)
    for group in alike.values():
        flat = [files for files in group if len(group) > 1 and _are_masks(files, or_blank=False)]
        if len(flat) < len(group):
            masks.update(path for files in flat for path in files)
    return masks


def _series(images: Sequence[Path]) -> list[list[Path]]:
    """The images in groups that are judged together, from a sample.

    Names in a group differ only in their numbers. Other images are grouped by their folder.
    """
    numbered: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for path in images:
        numbered[path.parent, re.sub("[0-9]+", "*", path.name)].append(path)
    others: dict[tuple, list[Path]] = defaultdict(list)
    for path, *more in numbered.values():
        if not more:
            others[path.parent, path.suffix, *_MASK_WORDS.findall(path.name)].append(path)
    return [*(files for files in numbered.values() if len(files) > 1), *others.values()]


def _has_mask_name(root: Path, path: Path) -> bool:
    # A whole project may be called "labelling study", so the top folder's name must be exact.
    is_in_masks = _MASK_FOLDER.fullmatch(root.absolute().name)
    return bool(is_in_masks or _MASK_WORDS.search(str(path.relative_to(root))))


def _is_mask_video(path: Path) -> bool:
    with suppress(UnreadableSource), VideoDecoder(path) as decoder:
        return _mostly_masks(islice(video_glimpses(decoder), _SAMPLES), or_blank=False)
    return False


def _are_masks(files: Sequence[Path], or_blank: bool = True) -> bool:
    def samples() -> Iterator[Pixels]:
        for index in evenly_spaced(len(files), _SAMPLES):
            with suppress(UnreadableSource):
                # Classes may be numbered in 16 bits, which `read_image` refuses as too dark.
                yield decode_image(files[index], cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)

    return _mostly_masks(samples(), or_blank)


def _mostly_masks(pictures: Iterable[np.ndarray], or_blank: bool) -> bool:
    """Whether most non-blank pictures look like masks. If all are blank, it is `or_blank`."""
    lead = 0
    blank = []
    for pixels in pictures:
        step = max(min(pixels.shape[:2]) // _GRID, 1)
        grid = pixels[::step, ::step].astype(np.int64)
        blank.append(not np.ptp(grid, (0, 1)).any())
        if not blank[-1]:
            lead += 1 if _looks_like_mask(grid) else -1
        if lead == -2:
            break
    return lead > 0 or (or_blank and set(blank) == {True})


def _looks_like_mask(pixels: np.ndarray) -> bool:
    """Whether a picture, (H, W, 3), consists of a few regions of exactly one colour each."""
    is_full = pixels > 255 - _NOISE
    if is_full.sum() > 4 * ((pixels > _NOISE) & ~is_full).sum():  # black and white, and noise
        pixels = np.where(pixels > 127, 255, 0)
    codes = pixels @ np.array([1, 2**16, 2**32])
    is_flat = (codes[1:, 1:] == codes[1:, :-1]) & (codes[1:, 1:] == codes[:-1, 1:])
    codes, pixels = codes[1:, 1:], pixels[1:, 1:]
    if not codes.size:
        return False
    _, firsts, counts = np.unique(codes, return_index=True, return_counts=True)
    if counts.max() < _MIN_BACKGROUND * codes.size:
        return False
    foreground = codes.size - counts.max()
    if len(counts) <= _MAX_CLASSES and (~is_flat).sum() <= max(foreground / 2, codes.size / 20):
        return True
    # Compressing or resizing blurs the outlines, but the inside of a region keeps its colour.
    background = pixels.reshape(-1, 3)[firsts[counts.argmax()]]
    stands_out = np.abs(pixels - background).max(2) > _NOISE
    insides = np.sort(np.unique(codes[stands_out & is_flat], return_counts=True)[1])
    return bool(insides[-_LARGE_REGIONS:].sum() > _MIN_INSIDE * stands_out.sum())
