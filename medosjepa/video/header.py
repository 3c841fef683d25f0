"""What a source says of itself before it is read: its size, rate and length."""

from dataclasses import dataclass

from medosjepa.video.frames import Size, Source
from medosjepa.video.images import ImageSequence
from medosjepa.video.reader import VideoDecoder

_USUAL_BYTES_A_SECOND = 1e6  # of a recording, from which a length that is not stated is guessed
_MIN_BYTES_A_FRAME = 10  # a header that states more frames than the file can hold is damaged


@dataclass(frozen=True, slots=True)
class Header:
    size: Size  # as stored: not yet upright, and its pixels need not be square
    fps: float
    seconds: float  # from time 0 to the end
    frames: int  # about so many
    file_bytes: int  # about so many, over all its files
    is_exact: bool  # whether `seconds` can be relied on


def read_header(source: Source) -> Header:
    """The header of a video, or the same facts of a frame folder. It may be `UnreadableSource`."""
    if isinstance(source, ImageSequence):
        size = next(source.frames(lambda _: None)).size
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
            size=(track.stream.width, track.stream.height),
            fps=track.fps,
            seconds=seconds,
            frames=max(min(round(seconds * track.fps), file_bytes // _MIN_BYTES_A_FRAME), 1),
            file_bytes=file_bytes,
            is_exact=bool(stated) and track.is_indexed,
        )
