"""The interface that video files and frame folders share, with resizing and temporal sampling."""

import math
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from medosjepa.core.constants import MAX_OPERATION_SECONDS
from medosjepa.core.errors import UserError
from medosjepa.video.viewing import AUTOMATIC, Picture, Viewing

Pixels = NDArray[np.uint8]  # (H, W, 3), RGB
Size = tuple[int, int]  # width, height

MAX_PIXELS = 40_000_000  # in one image or frame; 8K video has 33 million


class UnreadableSource(UserError):
    """A source that cannot be used. A command that has other sources names it and skips it."""

    def __init__(self, path: Path | str, reason: str, remedy: str) -> None:
        super().__init__(f"Cannot read {path}: {reason}. {remedy}")
        self.reason = reason


@dataclass(frozen=True)
class Frame:
    """One frame of a source. Its pixels are converted on request, since many frames are skipped."""

    number: int  # in display order; a frame that is left out leaves its number unused
    time: float  # seconds
    size: Size  # (width, height), upright and with square pixels
    pixels: Callable[[Size | None], Pixels]  # (H, W, 3) at the given size; None keeps `size`

    def model_input(self, side: int, in_rgb: bool = True) -> Pixels:
        """(side, side, 3), as a model is given it.

        Args:
            in_rgb: resize the finished RGB frame, as a stream must. Otherwise a video is shrunk
                before it is RGB, which is quicker and gives slightly other pixels.
        """
        size = (side, side)
        return resize_pixels(self.pixels(self.size), size) if in_rgb else self.pixels(size)


class Source(Protocol):
    """A video file or a sequence of images. Its methods report damage through `warn`.

    Its frames are upright, in the standard range, and of one eye.
    """

    name: str  # as shown in messages and results
    files: list[Path]
    viewing: Viewing

    @property
    def picture(self) -> Picture:
        """Which picture it gives. To detect stereo, the first request reads a few frames."""

    def viewed(self, viewing: Viewing) -> Self:
        """The same source, shown as the flags --layout and --tone ask."""

    def frames(self, warn: Callable[[str], None], threads: int = 0) -> Iterator[Frame]:
        """All intact frames, in order. With 0 threads, a video is decoded on every core."""

    def sampled(self, fps: float | None, warn: Callable[[str], None]) -> Iterator[Frame]:
        """The frames that `subsample` picks from `frames`, with less decoding where possible."""

    def frame_rate(self) -> float:
        """The nominal frame rate, in frames a second."""

    def expected_frames(self) -> int | None:
        """An estimate of the frame count, for a progress bar, or None if it is unknown."""


@dataclass(eq=False)
class NoVideo:
    """The `Source` of an episode that is only a table. It lasts as long as the table's rows."""

    name: str
    files: list[Path]
    part: str = ""  # the episode's name in a table of several
    seconds: float = 0.0
    viewing: Viewing = AUTOMATIC
    picture: Picture = field(default_factory=Picture)

    def last_until(self, seconds: float) -> None:
        if seconds > MAX_OPERATION_SECONDS:
            raise UserError(
                f"{self.files[0]} has a time of {seconds / 3600:.0f} hours, and the limit is 48. "
                "Count from the operation's start, or name the unit with --time-unit."
            )
        self.seconds = max(self.seconds, float(seconds))

    def times(self, rate: float) -> np.ndarray:
        """The seconds of its samples."""
        return np.arange(max(math.ceil(self.seconds * rate - 1e-3), 1)) / rate

    def viewed(self, viewing: Viewing) -> Self:
        return self

    def frames(self, warn: Callable[[str], None], threads: int = 0) -> Iterator[Frame]:
        return self.sampled(None, warn)

    def sampled(self, fps: float | None, warn: Callable[[str], None]) -> Iterator[Frame]:
        black = partial(resize_pixels, np.zeros((1, 1, 3), np.uint8))
        return (
            Frame(n, time, (1, 1), black) for n, time in enumerate(self.times(fps or 1).tolist())
        )

    def frame_rate(self) -> float:
        return 1.0

    def expected_frames(self) -> int:
        return len(self.times(1))


def refuse_oversize(path: Path, width: int, height: int) -> None:
    """Raise `UnreadableSource` if a frame of this size has more than `MAX_PIXELS`."""
    if width * height > MAX_PIXELS:
        reason = f"{width}x{height} is over the limit of {MAX_PIXELS // 10**6} million pixels"
        raise UnreadableSource(path, reason, "Scale it down.")


def resize_pixels(pixels: Pixels, size: Size | None) -> Pixels:
    """Resize an image: by area averaging if either side shrinks, and else bilinearly.

    Args:
        pixels: (H, W, 3), uint8.
        size: (width, height) of the result, or None to keep the size.

    Returns:
        (height, width, 3), uint8. It is `pixels` itself, not a copy, if the size stays.
    """
    if size is None or size == pixels.shape[1::-1]:
        return pixels
    shrinks = size[0] < pixels.shape[1] or size[1] < pixels.shape[0]
    method = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(pixels, size, interpolation=method))


def sample_interval(time: float, fps: float) -> int:
    """The index of the interval of 1/fps seconds that holds `time`, in seconds."""
    # Containers round times to a millisecond, which must not move a frame to the interval before.
    return math.floor((time + 1e-3) * fps)


def subsample(
    frames: Iterable[Frame], fps: float | None, also: Container[int] = ()
) -> Iterator[Frame]:
    """The first frame of each 1/fps seconds, or all if `fps` is None, and `also` those numbers."""
    last_interval = -1
    for frame in frames:
        interval = last_interval + 1 if fps is None else sample_interval(frame.time, fps)
        if interval > last_interval or frame.number in also:
            last_interval = interval
            yield frame


def warn_of_other_size(frames: Iterable[Frame], warn: Callable[[str], None]) -> Iterator[Frame]:
    """The same frames. Motion is measured at the first one's size, so any other gets a warning."""
    sizes: list[Size] = []
    for frame in frames:
        if len(sizes) < 2 and frame.size not in sizes:
            sizes.append(frame.size)
            if len(sizes) == 2:
                first, other = (f"{width}x{height}" for width, height in sizes)
                warn(
                    f"Frame {frame.number} is {other}, and the first is {first}. Frames are "
                    "stretched to the first one's size, which may look like motion."
                )
        yield frame


def are_adjacent(gaps: Any, rate: float) -> Any:
    """Whether samples are neighbours, with none missing between them.

    Args:
        gaps: (n,), an array or a tensor: the seconds between two samples.
        rate: Samples a second.

    Returns:
        (n,) bool.
    """
    return gaps < 1.5 / rate
