"""Reading a video file in display order with PyAV, as upright RGB frames with square pixels.

decord is not used here, because it returns wrong frames on transport streams, open GOPs and edit
lists. PyAV is imported inside the functions, so that training from copies works without it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from medosjepa.core.files import require_file
from medosjepa.video.decoding import DecodedFrame, Decoding
from medosjepa.video.demuxer import Demuxer
from medosjepa.video.frames import (
    MAX_PIXELS,
    Frame,
    Pixels,
    Size,
    UnreadableSource,
    refuse_oversize,
    resize_pixels,
    subsample,
)
from medosjepa.video.sparse_decoding import CannotDecodeSparse, decode_sparse
from medosjepa.video.tone_mapping import HDR_TRANSFERS, ToneMapper

if TYPE_CHECKING:
    import av

VIDEO_SUFFIXES = frozenset(
    ".mp4 .m4v .mov .mkv .webm .avi .wmv .asf .flv .mpg .mpeg .m2v .vob .ts .mts .m2ts .mxf "
    ".ogv .3gp .dv".split()
)
_REMEDY = "Check that it plays, or copy it again from the recorder."


class VideoDecoder:
    """An open video file: the demuxer of its first video stream, and the conversion to RGB."""

    def __init__(self, path: Path, threads: int = 1, tone: str = "sdr") -> None:
        """Open the file.

        Args:
            threads: how many cores decode it, or 0 for all.
            tone: "pq" or "hlg" tone-maps the frames as that kind of HDR, and "auto" those that are
                marked as one. "sdr" takes the values as they are.
        """
        import av
        from av.video.reformatter import VideoReformatter

        require_file(path, "a video")
        if path.stat().st_size == 0:
            raise UnreadableSource(path, "the file is empty", _REMEDY)
        try:
            # The path is absolute, so that FFmpeg does not take a name with a colon for a protocol.
            self.container = av.open(str(path.absolute()), metadata_errors="ignore")
        except av.InvalidDataError as error:
            reason = "it is not a video, or it was cut off before its index was written"
            raise UnreadableSource(path, reason, _REMEDY) from error
        except av.FFmpegError as error:
            raise UnreadableSource(path, str(error.strerror).lower(), _REMEDY) from error
        cover_art = av.stream.Disposition.attached_pic
        streams = [s for s in self.container.streams.video if not s.disposition & cover_art]
        try:
            if not streams or streams[0].codec_context is None:
                raise UnreadableSource(path, "it has no video track that can be decoded", _REMEDY)
            refuse_oversize(path, streams[0].width, streams[0].height)
        except UnreadableSource:
            self.container.close()
            raise
        codec = streams[0].codec_context
        # PyAV's default is slice threading. It gains nothing on most files, which have one slice a
        # frame, and it hides damage in H.264.
        codec.thread_type = "FRAME"
        # Frame threads wait for each other's reference frames, so a spare keeps the cores busy.
        codec.thread_count = threads + 1 if threads > 1 else threads
        # The decoder needs a limit of its own, since frames may be larger than the header says.
        codec.options = {"max_pixels": str(2 * MAX_PIXELS)}
        self.track = Demuxer(path, self.container, streams[0])
        self._scaler = VideoReformatter()
        self._converter = VideoReformatter()
        self._threads = threads
        self._tone = tone
        self._tone_mapper = ToneMapper()
        self.mapped_from: str | None = None  # the kind of HDR, once a frame has been tone-mapped
        self._mirrored: bool | None = None  # read from the first frame that is converted

    def __enter__(self) -> VideoDecoder:
        return self

    def __exit__(self, *_: object) -> None:
        self.container.close()

    def frames(self, warn: Callable[[str], None]) -> Iterator[Frame]:
        """All intact frames in order. `warn` gets the file's faults, worded to follow its name."""
        decoding = Decoding(self.track)
        decoded = None
        for decoded in decoding:
            yield self.frame_of(decoded)
        if decoded is None:
            raise UnreadableSource(self.track.path, "none of its frames can be decoded", _REMEDY)
        for fault in decoding.faults():
            warn(f"{fault}.")

    def frame_of(self, decoded: DecodedFrame) -> Frame:
        """The decoded frame as a `Frame`, which converts its pixels only on request."""
        pixels = partial(self.pixels_of, decoded.frame)
        return Frame(decoded.number, decoded.time, self.size_of(decoded.frame), pixels)

    def size_of(self, frame: av.VideoFrame) -> Size:
        """The display size (width, height): upright, with square pixels."""
        # Pixels are made square by stretching, never by squeezing, so that no detail is lost.
        aspect = self.track.pixel_aspect(frame)
        width = round(frame.width * max(aspect, 1))
        height = round(frame.height / min(aspect, 1))
        refuse_oversize(self.track.path, width, height)
        return (height, width) if round(frame.rotation / 90) % 2 else (width, height)

    def pixels_of(self, frame: av.VideoFrame, size: Size | None = None) -> Pixels:
        """Convert a decoded frame to upright RGB.

        Args:
            size: (W, H) of the result, or None for the display size. If a size is given, an
                interlaced frame is made from its top field alone. Otherwise it keeps both fields.

        Returns:
            (H, W, 3), uint8.
        """
        quarter_turns = round(frame.rotation / 90) % 4
        upright_size = size or self.size_of(frame)
        # The frame is scaled before it is rotated.
        width, height = upright_size[::-1] if quarter_turns % 2 else upright_size
        one_field = size is not None and frame.interlaced_frame
        # Vertical scaling would blend the two fields, so it waits until one has been dropped.
        rows = frame.height if one_field else height
        scale = partial(self._scaler.reformat, interpolation="AREA", threads=self._threads)
        transfer = HDR_TRANSFERS.get(frame.color_trc) if self._tone == "auto" else self._tone
        if transfer in HDR_TRANSFERS.values():
            self.mapped_from = transfer
            codes = scale(frame, width, rows, "rgb48le").to_ndarray()
            pixels: np.ndarray = self._tone_mapper(codes, str(transfer), frame.color_primaries)
        elif frame.format.name.startswith("yuv") and width < frame.width and not one_field:
            # Shrinking in YUV and then converting takes half the time of doing both at once.
            small = scale(frame, width, rows, "yuv422p")
            pixels = self._converter.reformat(small, format="rgb24", threads=1).to_ndarray()
        else:
            pixels = scale(frame, width, rows, "rgb24").to_ndarray()
        if one_field:
            pixels = resize_pixels(np.asarray(pixels[::2], np.uint8), (width, height))
        if self._mirrored is None:
            self._mirrored = _is_mirrored(frame)
        upright = np.rot90(pixels[::-1] if self._mirrored else pixels, quarter_turns)
        return np.ascontiguousarray(upright, np.uint8)


def _is_mirrored(frame: av.VideoFrame) -> bool:
    """Whether the display matrix holds a reflection, which `frame.rotation` does not report."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return matrix is not None and np.linalg.det(np.frombuffer(matrix, np.int32).reshape(3, 3)) < 0


class VideoFile:
    """A video file as a `Source`. Each call opens the file anew."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.files = [path]

    def frame_rate(self) -> float:
        with VideoDecoder(self.files[0]) as decoder:
            return decoder.track.fps

    def expected_frames(self) -> int | None:
        with VideoDecoder(self.files[0]) as decoder:
            return round((decoder.track.declared_seconds() or 0) * decoder.track.fps) or None

    def frames(self, warn: Callable[[str], None], threads: int = 0) -> Iterator[Frame]:
        with VideoDecoder(self.files[0], threads) as decoder:
            yield from decoder.frames(lambda fault: warn(f"{self.name} {fault}"))

    def sampled(self, fps: float | None, warn: Callable[[str], None]) -> Iterator[Frame]:
        last_number = -1
        if fps is not None:
            with suppress(CannotDecodeSparse), VideoDecoder(self.files[0], threads=0) as decoder:
                for decoded in decode_sparse(decoder.track, fps):
                    yield decoder.frame_of(decoded)
                    last_number = decoded.number
                return
        # If sparse decoding gave up midway, its frames must not be yielded a second time.
        yield from (
            frame for frame in subsample(self.frames(warn), fps) if frame.number > last_number
        )
