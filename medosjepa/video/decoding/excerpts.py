"""Decoding a few stretches of a long video, by seeking to each."""

from collections.abc import Iterator, Sequence
from itertools import chain

from medosjepa.video.decoding.demuxer import Demuxer
from medosjepa.video.decoding.sequential import DecodedFrame, Decoding

Span = tuple[float, float]  # start and exclusive end, in seconds of the video

_LEAD_SECONDS = 2  # a container without an index is entered this early, to meet a keyframe
_MIN_SEEK_SECONDS = 3  # a nearer span is read up to, as a seek would often land before this one


def decode_spans(demuxer: Demuxer, spans: Sequence[Span]) -> Iterator[DecodedFrame]:
    """The intact frames of `spans`, which are in order and do not overlap.

    A span that is sought begins at the keyframe before it, if that follows the span before. The
    frames from there have to be decoded anyway, and may be many times as many as its own.

    In an indexed container the times are those of a sequential decoding. In another they follow the
    timestamps, which may jump. The numbers follow from the times and the nominal rate, so they are
    exact only where that rate is constant. A span that no seek reaches is left out.
    """
    opening = iter(Decoding(demuxer))
    first = next(opening, None)
    if first is None:
        return
    # The first intact frame is later than time 0 if the file begins with damage, or with sound.
    origin = (first.frame.pts or 0) * demuxer.time_base - first.time
    last = DecodedFrame(-1, -1.0, first.frame)
    frames: Iterator[DecodedFrame] = chain([first], opening)
    shift: int | None = 0
    for start, end in spans:
        if start > max(last.time, first.time) + _MIN_SEEK_SECONDS:
            lead = 0 if demuxer.is_indexed else _LEAD_SECONDS
            frames = from_keyframe_before(demuxer, max(start - lead, 0), origin)
            shift = None
            if key := next(frames, None):
                frames = chain([key], frames)
                if last.time < key.time < start:
                    start, end = key.time, round(key.time + end - start, 6)
        for decoded in frames:
            if decoded.time >= end:
                frames = chain([decoded], frames)
                break
            if decoded.time >= start and decoded.time > last.time:
                if shift is None:
                    number = first.number + round((decoded.time - first.time) * demuxer.fps)
                    shift = max(number, last.number + 1) - decoded.number
                last = DecodedFrame(decoded.number + shift, decoded.time, decoded.frame)
                yield last


def from_keyframe_before(demuxer: Demuxer, seconds: float, origin: float) -> Iterator[DecodedFrame]:
    """The frames from the keyframe where a seek lands, or none if it fails.

    Args:
        origin: the timestamp of time 0, in seconds.
    """
    frames = Decoding(demuxer).after_seek(round((origin + seconds) / demuxer.time_base))
    key = next(frames, None)
    if key is None or key.frame.pts is None:
        return iter(())
    # A decoding counts its times from its own first frame.
    delay = key.frame.pts * demuxer.time_base - origin - key.time
    return (
        DecodedFrame(each.number, round(each.time + delay, 6), each.frame)
        for each in chain([key], frames)
    )
