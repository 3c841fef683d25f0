"""Reading and writing image files, alone or as the numbered frames of a video.

An image may have 40 million pixels and 500 MB, with 8 or 16 bits a channel.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import cv2
import numpy as np
from PIL import Image

from medosjepa.core.errors import UserError
from medosjepa.core.storage.files import require_file, write_atomically
from medosjepa.video.decoding.glimpses import PLACES, glimpse
from medosjepa.video.drawings import marked_as_drawn
from medosjepa.video.frames import (
    MAX_PIXELS,
    Frame,
    Pixels,
    Source,
    UnreadableSource,
    refuse_oversize,
    resize_pixels,
    sample_interval,
    subsample,
)
from medosjepa.video.stereo import guess_layout, left_eye, warn_of_guess
from medosjepa.video.viewing import AUTOMATIC, Picture, Viewing

IMAGE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".ppm"})
MAX_IMAGE_BYTES = 500_000_000  # of one image file
_REMEDY = "Give a whole PNG, JPEG, BMP, TIFF or WebP file, with 8 or 16 bits."


@contextmanager
def open_image(path: Path, remedy: str) -> Iterator[Image.Image]:
    """An image in Pillow, once it has passed the limits. `remedy` is for too large a file."""
    if path.stat().st_size > MAX_IMAGE_BYTES:
        reason = f"it is over the limit of {MAX_IMAGE_BYTES // 10**6} MB"
        raise UnreadableSource(path, reason, remedy)
    try:
        # Pillow reads only the header, so an oversized image is refused before it fills memory.
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            refuse_oversize(path, *image.size)
            yield image
    except Image.DecompressionBombError:
        reason = f"it is over the limit of {MAX_PIXELS // 10**6} million pixels"
        raise UnreadableSource(path, reason, "Scale it down.") from None


def decode_image(path: Path, flags: int) -> np.ndarray:
    """Decode an image file with OpenCV, once its size and its header have passed the limits.

    Args:
        flags: `cv2.IMREAD_*` flags, which set the channels, their order and the dtype.

    Returns:
        (H, W, C), or (H, W) for one channel.
    """
    require_file(path, "a picture")
    try:
        with open_image(path, "Save it as one picture, at a smaller size."):
            pass
        # cv2.imread would fill the rest of a truncated JPEG with grey, and report no error.
        decoded = cv2.imdecode(np.fromfile(path, np.uint8), flags)
    except OSError as error:
        raise UnreadableSource(path, error.strerror or "it is not a picture", _REMEDY) from error
    if decoded is None:
        raise UnreadableSource(path, "the picture is damaged or of an unknown kind", _REMEDY)
    return decoded


def read_image(path: Path) -> Pixels:
    """Read an image as upright RGB, from grey, palette, RGBA and 16-bit files too.

    Returns:
        (H, W, 3), uint8.
    """
    pixels = decode_image(path, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
    if pixels.dtype == np.uint8:
        return pixels
    remedy = "Save it with 8 bits, or scaled to the whole range of 16."
    if pixels.dtype != np.uint16:
        raise UnreadableSource(path, f"its values are {pixels.dtype}, which has no white", remedy)
    # Nothing in such a file says whether it has 10 bits, 12, or is just dark.
    if 0 < pixels.max() < 2**12:
        raise UnreadableSource(path, "it uses 12 or fewer of its 16 bits, so looks black", remedy)
    return (pixels >> 8).astype(np.uint8)


@dataclass
class ImageSequence:
    """Image files as a `Source`. The frame numbers come from their names, and may have gaps."""

    name: str
    files: list[Path]
    numbers: list[int]  # one for each file, increasing
    fps: float  # frame n is shown at n / fps seconds
    viewing: Viewing = AUTOMATIC  # its tone does not apply, since images have the standard range

    @cached_property
    def picture(self) -> Picture:
        if self.viewing.layout != "auto":
            return Picture(self.viewing.layout)
        # One image alone is too little to guess from.
        return Picture(guess_layout(self._glimpses()) if len(self.files) > 1 else "plain")

    def viewed(self, viewing: Viewing) -> Self:
        return replace(self, viewing=viewing)

    def frame(self, index: int) -> Frame:
        """The frame in `files[index]`."""
        return left_eye(self.whole_frame(index), self.picture.layout)

    def whole_frame(self, index: int) -> Frame:
        """The same, with both eyes."""
        pixels = read_image(self.files[index])
        number = self.numbers[index]
        size = (pixels.shape[1], pixels.shape[0])
        return Frame(number, number / self.fps, size, partial(resize_pixels, pixels))

    def _glimpses(self) -> Iterator[Pixels]:
        for index in dict.fromkeys(int(place * len(self.files)) for place in PLACES):
            with suppress(UnreadableSource):  # `frames` reports it
                if (pixels := glimpse(self.whole_frame(index))) is not None:
                    yield pixels

    def frame_rate(self) -> float:
        return self.fps

    def expected_frames(self) -> int:
        return len(self.files)

    def sample_intervals(self, fps: float) -> np.ndarray:
        """The sorted indices of the intervals of 1/fps seconds that hold a frame: one a sample."""
        return np.unique([sample_interval(number / self.fps, fps) for number in self.numbers])

    def sampled(self, fps: float | None, warn: Callable[[str], None]) -> Iterator[Frame]:
        return subsample(self.frames(warn), fps)

    def frames(self, warn: Callable[[str], None], threads: int = 0) -> Iterator[Frame]:
        warn_of_guess(self, warn)
        failures: list[UnreadableSource] = []
        for index in range(len(self.files)):
            try:
                frame = self.frame(index)
            except UnreadableSource as error:
                failures.append(error)
                continue
            yield frame
        if len(failures) == len(self.files):
            raise failures[0]
        if failures:
            warn(f"Left out {len(failures)} picture(s) of {self.name}. {failures[0]}")


def titled_grid(titles: Sequence[str], rows: Sequence[Sequence[Pixels]]) -> Pixels:
    """A grid of images, with a title over each column.

    Args:
        rows: for each row, one (H, W, 3) uint8 image a title. Each is resized to a square, whose
            side is the first image's width and at least 128 pixels.

    Returns:
        (20 + rows * side, columns * side, 3), uint8.
    """
    side = max(128, rows[0][0].shape[1])
    header = np.full((20, side * len(titles), 3), 255, np.uint8)
    for column, title in enumerate(titles):
        origin = (column * side + 4, 14)
        cv2.putText(header, title, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.4, (0, 0, 0), 1, cv2.LINE_AA)
    strips = [np.hstack([cv2.resize(cell, (side, side)) for cell in row]) for row in rows]
    return np.vstack([header, *strips])


def image_suffix(path: Path) -> str:
    """The suffix of `path` in lower case. It must be that of an image format."""
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        raise UserError(f"{path} is not the name of a picture. End it in .png or .jpg.")
    return path.suffix.lower()


def write_image(path: Path, pixels: Pixels, drawn: bool = False) -> None:
    """Write (H, W, 3) uint8 RGB atomically, in the format that the suffix names.

    Args:
        drawn: mark it as a visualisation, so that it is never taken for footage.
    """
    encoded = cv2.imencode(image_suffix(path), cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1]
    write_atomically(path, marked_as_drawn(encoded.tobytes()) if drawn else encoded.tobytes())


def expected_end(source: Source) -> int | None:
    """About the last frame's number plus 1, for a progress bar. A folder's numbers may skip."""
    return source.numbers[-1] + 1 if isinstance(source, ImageSequence) else source.expected_frames()
