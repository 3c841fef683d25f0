"""One frame at a given time, for a search's query and thumbnails.

`open_video` first lists every frame of a file, which takes minutes for some. This seeks at once.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from medosjepa.video.decoding.demuxer import MAX_PAUSE_SECONDS
from medosjepa.video.decoding.excerpts import from_keyframe_before
from medosjepa.video.decoding.sequential import Decoding
from medosjepa.video.frames import Pixels, Size, Source, UnreadableSource
from medosjepa.video.images import ImageSequence
from medosjepa.video.reader import VideoFile

_MARGINS = (0, 2, 20)  # seconds before its target at which each seek aims, as one may land late
_ROUNDING = 2e-3  # seconds; containers round their times to a millisecond
_DURATION_SLACK = 2  # seconds by which a header may understate a video's length


class TimedFrame(NamedTuple):
    """A frame without its number, which a seek does not tell."""

    time: float  # seconds
    pixels: Callable[[Size | None], Pixels]  # as in `Frame`


def frame_at(source: Source, seconds: float, lasts: float | None = None) -> TimedFrame:
    """The first intact frame from `seconds` on. A time past the end is an `UnreadableSource`.

    Args:
        lasts: the time of one of the video's last frames. Without it, a container that has no index
            is decoded from its start: it may be joined recordings, each with its own clock.
    """
    if isinstance(source, ImageSequence):
        times = np.divide(source.numbers, source.fps)
        index = np.searchsorted(times, seconds - _ROUNDING)
        if index < len(times):
            return TimedFrame(float(times[index]), source.frame(int(index)).pixels)
        raise _past_the_end(source.name, times[-1])
    if isinstance(source, VideoFile) and (found := _by_seeking(source, seconds, lasts)):
        return found
    last = 0.0
    for frame in source.frames(lambda _: None):
        if frame.time >= seconds - _ROUNDING:
            return TimedFrame(frame.time, frame.pixels)
        last = frame.time
    raise _past_the_end(source.name, last)


def _past_the_end(name: str, last: float) -> UnreadableSource:
    return UnreadableSource(name, f"it ends at {last:.1f} s", "Give an earlier time.")


def _by_seeking(video: VideoFile, seconds: float, lasts: float | None) -> TimedFrame | None:
    """As `frame_at`, or None if the file has to be decoded from its start."""
    with video.decoder() as decoder:
        track = decoder.track
        declared = track.declared_seconds() or 0
        # A clock that jumps back shortens the declared length, and one that jumps on lengthens it.
        excess = MAX_PAUSE_SECONDS if track.may_jump else math.inf
        has_one_clock = lasts is not None and -_DURATION_SLACK <= declared - lasts < excess
        first = next(iter(Decoding(track)), None)
        if first is None or first.frame.pts is None or not (track.is_indexed or has_one_clock):
            return None
        origin = first.frame.pts * track.time_base - first.time  # the timestamp of time 0
        for margin in _MARGINS:
            last = None
            for decoded in from_keyframe_before(track, max(seconds - margin, 0), origin):
                time = decoded.time
                if time >= seconds - _ROUNDING:
                    if last is None and time > seconds + _ROUNDING:
                        break  # the seek landed late
                    return TimedFrame(time, decoder.frame_of(decoded).pixels)
                last = time
            # There is no point in decoding hours of video to learn that the time is past its end.
            if last is not None and seconds > declared + _DURATION_SLACK:
                raise _past_the_end(video.name, last)
    return None
