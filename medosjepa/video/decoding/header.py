"""A source's facts that need no decoding: its size, rate, length and times."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from medosjepa.video.decoding.clock import Clock, listed_frames
from medosjepa.video.decoding.demuxer import MAX_PAUSE_SECONDS
from medosjepa.video.frames import Size, Source
from medosjepa.video.images import ImageSequence
from medosjepa.video.reader import VideoDecoder
from medosjepa.video.viewing import Viewing

_USUAL_BYTES_A_SECOND = 1e6  # of a recording, from which a length that is not stated is guessed
_MIN_BYTES_A_FRAME = 10  # a header that states more frames than the file can hold is damaged


@dataclass(frozen=True, slots=True)
class Header:
    size: Size  # as stored: not yet upright, and its pixels need not be square
    fps: float
    seconds: float  # from time 0 to the end
    frames: int  # an estimate
    file_bytes: int  # an estimate, over all its files
    is_exact: bool  # whether `seconds` can be relied on


def read_header(source: Source) -> Header:
    """The header of a video, or the same facts of a frame folder. It may be `UnreadableSource`."""
    if isinstance(source, ImageSequence):
        size = next(source.viewed(Viewing("plain")).frames(lambda _: None)).size
        seconds = (source.numbers[-1] + 1) / source.fps
        count = len(source.files)
        file_bytes = count * source.files[count // 2].stat().st_size
        return Header(size, source.fps, seconds, count, file_bytes, is_exact=True)
    with VideoDecoder(source.files[0]) as decoder:
        track = decoder.track
        stated = track.declared_seconds()
        file_bytes = source.files[0].stat().st_size
        seconds = stated or file_bytes / _USUAL_BYTES_A_SECOND
        return Header(
            size=track.stated_size,
            fps=track.fps,
            seconds=seconds,
            frames=max(min(round(seconds * track.fps), file_bytes // _MIN_BYTES_A_FRAME), 1),
            file_bytes=file_bytes,
            is_exact=bool(stated) and track.is_indexed,
        )


def numbers_and_times(source: Source) -> Iterator[tuple[int, float]]:
    """Each frame's number and its time in seconds, without decoding it. Damage may shift them."""
    if isinstance(source, ImageSequence):
        yield from ((number, number / source.fps) for number in source.numbers)
        return
    with VideoDecoder(source.files[0]) as decoder:
        yield from listed_frames(decoder.track, Clock(decoder.track))


def had_other_times(source: Source, stored_times: ArrayLike) -> bool:
    """Whether (N,) stored frame times, in order, may differ from the times that a player shows.

    Earlier releases counted from the first frame even if the sound starts earlier, and kept the
    jumps of the clock.
    """
    times = np.asarray(stored_times)
    if isinstance(source, ImageSequence) or not len(times):
        return False
    with VideoDecoder(source.files[0]) as decoder:
        clock = Clock(decoder.track)
        frames = listed_frames(decoder.track, clock)
        if times[0] < next(frames, (0, 0))[1] - 1e-3:
            return True
        if decoder.track.may_jump and (np.diff(times) > MAX_PAUSE_SECONDS).any():
            deque(frames, maxlen=0)  # the clock has to see them all
        return clock.skipped > 0
