"""One frame at a given time, for a search's query and thumbnails.

`open_video` first lists every frame of a file, which takes minutes for some. This seeks at once.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from medosjepa.video.decoding import Decoding
from medosjepa.video.excerpts import from_keyframe_before
from medosjepa.video.frames import Frame, Pixels, Size, Source, UnreadableSource, resize_pixels
from medosjepa.video.images import ImageSequence, read_image
from medosjepa.video.reader import VideoDecoder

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
        lasts: a time that the video is known to reach. Without it, a container that has no index is
            decoded from its start: it may be recordings joined together, each with its own clock.
    """
    if isinstance(source, ImageSequence):
        times = np.divide(source.numbers, source.fps)
        index = np.searchsorted(times, seconds - _ROUNDING)
        if index < len(times):
            pixels = read_image(source.files[index])
            return TimedFrame(float(times[index]), partial(resize_pixels, pixels))
        raise _past_the_end(source.name, times[-1])
    if found := _by_seeking(source.files[0], seconds, lasts):
        return found
    last = 0.0
    for frame in source.frames(lambda _: None):
        if frame.time >= seconds - _ROUNDING:
            return TimedFrame(frame.time, frame.pixels)
        last = frame.time
    raise _past_the_end(source.name, last)


def keyframe_before(decoder: VideoDecoder, seconds: float) -> Frame | None:
    """A keyframe at about this time, for a glance: its own number and time are not known."""
    origin = (decoder.track.stream.start_time or 0) * decoder.track.time_base
    found = next(from_keyframe_before(decoder.track, seconds, origin), None)
    return decoder.frame_of(found) if found else None


def _past_the_end(name: str, last: float) -> UnreadableSource:
    return UnreadableSource(name, f"it ends at {last:.1f} s", "Give an earlier time.")


def _by_seeking(path: Path, seconds: float, lasts: float | None) -> TimedFrame | None:
    """As `frame_at`, or None if the file has to be decoded from its start."""
    with VideoDecoder(path) as decoder:
        track = decoder.track
        declared = track.declared_seconds() or 0
        has_one_clock = lasts is not None and lasts <= declared + _DURATION_SLACK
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
                raise _past_the_end(str(path), last)
    return None
