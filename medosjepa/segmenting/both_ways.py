"""`segment --from`: a drawn mask, carried backwards and forwards through one video or array."""

import hashlib
import itertools
import tempfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer
from medosjepa.core.text import first_few
from medosjepa.datasets.segmentation import UNKNOWN
from medosjepa.mcjepa.backbone import hash_with_weights
from medosjepa.mcjepa.encoder import SharedEncoder
from medosjepa.segmenter.masks import Still
from medosjepa.segmenting.carrying import Carrier
from medosjepa.segmenting.drawn_mask import Drawn
from medosjepa.segmenting.mask_store import Masked
from medosjepa.video.decoding.random_access import Video
from medosjepa.video.frames import Frame, Pixels, Size, Source, resize_pixels
from medosjepa.video.images import ImageSequence
from medosjepa.video.reader import VideoFile

_CHUNK = 200  # frames. Video decodes only forwards, so this many are read and then turned round

# From the numbers of frames, in order, it gives their pixels at a size.
Reread = Callable[[Sequence[int], Size], list[Pixels]]


@dataclass(frozen=True)
class Lost:
    """A stretch of frames in which a drawn class was not found. Their masks lack it."""

    name: str
    first_frame: int
    last_frame: int
    start: float  # the seconds of those two
    end: float


class Carrying:
    """Carries one mask through the video of its `frame`. `lost` is complete after the last mask."""

    def __init__(self, encoder: SharedEncoder, drawn: Drawn, frame: Frame, observer: Observer):
        self._drawn = drawn
        self._frame = frame
        self._observer = observer
        self._carrier = Carrier(
            encoder, frame.pixels(None), drawn.indices, len(drawn.classes.names)
        )
        mask_hash = hashlib.sha256(drawn.indices.tobytes()).hexdigest()
        self.key = hash_with_weights(f"{mask_hash} {frame.number}", encoder)  # of all that counts
        self.lost: list[Lost] = []

    def masks(self, frames: Iterable[Frame], reread: Reread, total: int | None) -> Iterator[Masked]:
        """The frames' masks in their order. `total` is about the number after the last frame's."""
        names = self._drawn.classes.names
        latest: dict[int, int] = {}  # for each class that is lost now, its index in `lost`
        for number, time, mask in self._in_order(iter(frames), reread, total):
            for index in range(1, len(names)):
                if index in mask:
                    latest.pop(index, None)
                elif (row := latest.setdefault(index, len(self.lost))) == len(self.lost):
                    self.lost.append(Lost(names[index], number, number, time, time))
                else:
                    self.lost[row] = replace(self.lost[row], last_frame=number, end=time)
            yield number, time, mask
        if self.lost:
            stretches = [
                f"{each.first_frame}-{each.last_frame} ({each.name})" for each in self.lost
            ]
            self._observer.warn(
                f"What was drawn is out of view or lost in frames {first_few(stretches)}. If it is "
                "in view there, draw it again on one of those."
            )

    def _in_order(
        self, frames: Iterator[Frame], reread: Reread, total: int | None
    ) -> Iterator[Masked]:
        drawn = self._frame
        earlier = []
        for frame in frames:
            if frame.number >= drawn.number:
                frames = itertools.chain([frame], frames)
                break
            earlier.append((frame.number, frame.time, frame.size))
        yield from self._backwards(earlier, reread, total)
        waiting: deque[tuple[int, float]] = deque()

        def stills() -> Iterator[Still]:
            for frame in frames:
                self._observer.progress("Carrying", frame.number, total, f"frame {frame.number}")
                waiting.append((frame.number, frame.time))
                yield Still(frame.pixels(self._carrier.size), frame.size, frame.time - drawn.time)

        for mask in self._carrier.masks(stills()):
            number, time = waiting.popleft()
            if number == drawn.number:
                mask = np.where(self._drawn.indices == UNKNOWN, mask, self._drawn.indices)
            yield number, time, mask

    def _backwards(
        self, frames: list[tuple[int, float, Size]], reread: Reread, total: int | None
    ) -> Iterator[Masked]:
        def stills() -> Iterator[Still]:
            for end in range(len(frames), 0, -_CHUNK):
                chunk = frames[max(end - _CHUNK, 0) : end]
                pictures = reread([number for number, _, _ in chunk], self._carrier.size)
                for number, time, size in reversed(chunk):
                    done = self._frame.number - number
                    self._observer.progress("Carrying", done, total, f"frame {number}")
                    yield Still(pictures.pop(), size, self._frame.time - time)

        with tempfile.TemporaryFile() as spool:  # hours of masks would not fit in memory
            lengths = [
                spool.write(zlib.compress(each.tobytes(), 1))
                for each in self._carrier.masks(stills())
            ]
            end = sum(lengths)
            for (number, time, size), length in zip(frames, reversed(lengths), strict=True):
                end = spool.seek(end - length)
                mask = np.frombuffer(zlib.decompress(spool.read(length)), np.uint8)
                yield number, time, mask.reshape(size[::-1])


def find_frame(frames: Iterable[Frame], number: int, video: str) -> Frame:
    found = next((frame for frame in frames if frame.number >= number), None)
    if not found or found.number != number:
        raise UserError(
            f"{video} has no frame {number}. Give the mask's frame with --frame: counted from 0 in "
            "a video, or else the number in its picture's name."
        )
    return found


def rereader(source: Source, stack: ExitStack) -> Reread:
    """Random access to a source, for as long as the `stack` is open."""
    if isinstance(source, ImageSequence):
        return lambda numbers, size: [
            source.frame(int(index)).pixels(size)
            for index in np.searchsorted(source.numbers, numbers)
        ]
    assert isinstance(source, VideoFile)
    video = stack.enter_context(Video(source))
    return lambda numbers, size: [resize_pixels(video[number], size) for number in numbers]
