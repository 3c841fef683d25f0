"""Reading a video file in order with PyAV: upright RGB, square pixels, true numbers and times.

decord is not used here. On transport streams, open GOPs and edit lists it returns wrong frames.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from medosjepa.data.frames import (
    Frame,
    Pixels,
    Size,
    UnreadableSource,
    refuse_oversize,
    resize_pixels,
)
from medosjepa.files import require_file

if TYPE_CHECKING:
    import av

VIDEO_SUFFIXES = frozenset(
    ".mp4 .m4v .mov .mkv .webm .avi .wmv .asf .flv .mpg .mpeg .m2v .vob .ts .mts .m2ts .mxf "
    ".ogv .3gp .dv".split()
)
_REMEDY = "Check that it plays, or copy it again from the recorder."


class VideoDecoder:
    """An open video file. PyAV is imported here so that training from copies can do without."""

    def __init__(self, path: Path) -> None:
        import av
        from av.video.reformatter import VideoReformatter

        require_file(path, "a video")
        if path.stat().st_size == 0:
            raise UnreadableSource(path, "the file is empty", _REMEDY)
        try:
            # Absolute, so that a name with a colon is not taken for a protocol.
            self.container = av.open(str(path.absolute()), metadata_errors="ignore")
        except av.InvalidDataError as error:
            reason = "it is not a video, or it was cut off before its index was written"
            raise UnreadableSource(path, reason, _REMEDY) from error
        except av.FFmpegError as error:
            raise UnreadableSource(path, str(error.strerror).lower(), _REMEDY) from error
        cover = av.stream.Disposition.attached_pic
        streams = [s for s in self.container.streams.video if not s.disposition & cover]
        try:
            if not streams or streams[0].codec_context is None:
                raise UnreadableSource(path, "it has no video track that can be decoded", _REMEDY)
            refuse_oversize(path, streams[0].width, streams[0].height)
        except UnreadableSource:
            self.container.close()
            raise
        self.stream = streams[0]
        self.fps = float(self.stream.guessed_rate or self.stream.average_rate or 25)
        self.lost: list[int] = []  # sorted timestamps of the packets that did not decode
        self._pixel_aspect = float(self.stream.sample_aspect_ratio or 1)
        self._reformatter = VideoReformatter()

    def __enter__(self) -> VideoDecoder:
        return self

    def __exit__(self, *_: object) -> None:
        self.container.close()

    def packets(self) -> Iterator[av.Packet]:
        """The track's packets as far as the file goes."""
        import av

        try:
            yield from (packet for packet in self.container.demux(self.stream) if packet.size)
        except av.FFmpegError:
            return

    def decode(self) -> Iterator[av.VideoFrame]:
        """Frames from the present position, in display order, passing over damage."""
        import av

        for packet in self.packets():
            try:
                yield from self.stream.decode(packet)
            except av.FFmpegError:
                bisect.insort(self.lost, packet.pts or 0)
        try:
            yield from self.stream.decode(None)
        except av.FFmpegError:
            return

    def numbered(self) -> Iterator[tuple[int, av.VideoFrame]]:
        """Frames from the start. One that is lost keeps its number, so later ones do not shift."""
        lost_before = 0
        for count, frame in enumerate(self.decode()):
            lost_before = max(lost_before, bisect.bisect_left(self.lost, frame.pts or 0))
            yield count + lost_before, frame

    def size_of(self, frame: av.VideoFrame) -> Size:
        # Pixels are made square by stretching, never by squeezing, so that no detail is lost.
        width = round(frame.width * max(self._pixel_aspect, 1))
        height = round(frame.height / min(self._pixel_aspect, 1))
        return (height, width) if round(frame.rotation / 90) % 2 else (width, height)

    def pixels_of(self, frame: av.VideoFrame, size: Size | None = None) -> Pixels:
        """Upright RGB. An interlaced frame that is resized is made from one field."""
        turns = round(frame.rotation / 90) % 4
        width, height = (size or self.size_of(frame))[:: -1 if turns % 2 else 1]
        one_field = size is not None and frame.interlaced_frame
        pixels = self._reformatter.reformat(
            frame, width, frame.height if one_field else height, "rgb24", interpolation="AREA"
        ).to_ndarray()
        if one_field:
            pixels = resize_pixels(np.asarray(pixels[::2], np.uint8), (width, height))
        return np.ascontiguousarray(np.rot90(pixels, turns), np.uint8)

    def stated_frames(self) -> int | None:
        """The length by the header, which may be absent or wrong."""
        if self.stream.duration and self.stream.time_base:
            return round(float(self.stream.duration * self.stream.time_base) * self.fps)
        if self.container.duration:
            return round(self.container.duration / 1e6 * self.fps)
        return None


class VideoFile:
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.files = [path]

    def frame_rate(self) -> float:
        with VideoDecoder(self.files[0]) as decoder:
            return decoder.fps

    def expected_frames(self) -> int | None:
        with VideoDecoder(self.files[0]) as decoder:
            return decoder.stated_frames()

    def frames(self, warn: Callable[[str], None]) -> Iterator[Frame]:
        with VideoDecoder(self.files[0]) as decoder:
            clock, time = _Clock(decoder), None
            for number, frame in decoder.numbered():
                time = clock.time_of(frame)
                yield Frame(number, time, decoder.size_of(frame), partial(decoder.pixels_of, frame))
            if time is None:
                raise UnreadableSource(self.name, "none of its frames can be decoded", _REMEDY)
            stated = (decoder.stated_frames() or 0) / decoder.fps
            if stated > 1.05 * time + 1 + 1 / decoder.fps:
                warn(f"{self.name} ends after {time:.1f} s of {stated:.1f} s. It may be cut off.")
            elif decoder.lost:
                warn(f"{self.name} is damaged: {len(decoder.lost)} frame(s) could not be decoded.")


class _Clock:
    """Seconds since the first frame. They always rise, whatever the file's timestamps do."""

    def __init__(self, decoder: VideoDecoder) -> None:
        self._interval = 1 / decoder.fps
        self._time_base = float(decoder.stream.time_base or 0)
        # AVI stores no display order, so with B-frames its timestamps come out shuffled.
        self._trusted = not (
            decoder.container.format.name == "avi" and decoder.stream.codec_context.has_b_frames
        )
        self._origin: float | None = None
        self._last = -self._interval

    def time_of(self, frame: av.VideoFrame) -> float:
        time = self._last + self._interval
        if self._trusted and frame.pts is not None:
            stamp = frame.pts * self._time_base
            if self._origin is None or stamp - self._origin <= self._last:
                self._origin = stamp - time
            time = stamp - self._origin
        self._last = time
        return round(time, 6)
