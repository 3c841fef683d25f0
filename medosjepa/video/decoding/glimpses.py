"""A few small frames from all over a source, which show what kind of picture it holds."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from medosjepa.video.decoding.excerpts import from_keyframe_before
from medosjepa.video.decoding.sequential import Decoding
from medosjepa.video.frames import Frame, Pixels

if TYPE_CHECKING:
    from medosjepa.video.reader import VideoDecoder

PLACES = (0.5, 0.75, 0.25, 0.625, 0.375, 0.875, 0.125)  # shares of the length, in order of need
_SHORT_SIDE = 256  # pixels, at most
# If a seek lands on a keyframe that was seen, decoding goes on for the longer of these two limits.
_FRAMES_AHEAD = 6
_PIXELS_AHEAD = 2_000_000


def glimpse(frame: Frame) -> Pixels | None:
    """The frame at a small size, (H, W, 3), or None if it is of about one colour."""
    scale = min(1, _SHORT_SIDE / min(frame.size))
    width, height = (round(side * scale) for side in frame.size)
    pixels = frame.pixels((width, height))
    return pixels if pixels[::4, ::4].std((0, 1)).max() > 2 else None


def video_glimpses(decoder: VideoDecoder) -> Iterator[Pixels]:
    """Up to one `glimpse` for each of `PLACES`. Each is decoded only when it is asked for.

    They are keyframes where those differ, since any other frame takes far longer to reach.
    """
    track = decoder.track
    start = track.stream.start_time
    origin = (start or 0) * track.time_base - track.picture_delay(start)
    ahead = max(_PIXELS_AHEAD // max(math.prod(track.stated_size), 1), _FRAMES_AHEAD)
    seen: set[float] = set()
    for place in PLACES:
        seconds = place * (track.declared_seconds() or 0)
        frames = from_keyframe_before(track, seconds, origin)
        decoded = next(frames, None)
        if decoded is not None and decoded.time in seen:
            for decoded in islice(frames, ahead):
                if decoded.time >= seconds:
                    break
        # A raw stream cannot seek, so it is read on from where it stands.
        decoded = decoded or next(iter(Decoding(track)), None)
        if decoded is not None:
            seen.add(decoded.time)
            if (pixels := glimpse(decoder.frame_of(decoded))) is not None:
                yield pixels
