"""Reading a video file in display order with PyAV, as upright RGB frames with square pixels.

decord is not used here, because it returns wrong frames on transport streams, open GOPs and edit
lists. PyAV is imported inside the functions, so that training from copies works without it.

Of several video tracks, the default one is read. A file that states no colour matrix is taken as
BT.601. Models see only the top field of interlaced video.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from medosjepa.core.storage.files import require_file
from medosjepa.video.decoding.clock import Clock, listed_frames
from medosjepa.video.decoding.demuxer import MAX_PAUSE_SECONDS, Demuxer
from medosjepa.video.decoding.glimpses import video_glimpses
from medosjepa.video.decoding.sequential import DecodedFrame, Decoding
from medosjepa.video.decoding.sparse import CannotDecodeSparse, decode_sparse
from medosjepa.video.decoding.tone_mapping import HDR_TRANSFERS, ToneMapper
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
from medosjepa.video.stereo import guess_layout, left_eye, warn_of_guess
from medosjepa.video.viewing import AUTOMATIC, Picture, Viewing

if TYPE_CHECKING:
    import av

VIDEO_SUFFIXES = frozenset(
    ".mp4 .m4v .mov .mkv .webm .avi .wmv .asf .flv .mpg .mpeg .m2v .vob .ts .mts .m2ts .mxf "
    ".ogv .3gp .dv".split()
)
_REMEDY = "Check that it plays, or copy it again from the recorder."


class VideoDecoder:
    """An open video file: the track that a player shows, and its conversion to RGB."""

    def __init__(
        self, path: Path, threads: int = 1, tone: str = "auto", layout: str = "plain"
    ) -> None:
        """Open the file.

        Args:
            threads: how many cores decode it, or 0 for all.
            tone: "pq" or "hlg" tone-maps the frames as that kind of HDR, and "auto" those that are
                marked as one. "sdr" takes the values as they are.
            layout: of stereo, its frames are the left eye.
        """
        import av
        from av.video.reformatter import VideoReformatter

        require_file(path, "a video")
        if path.stat().st_size == 0:
            raise UnreadableSource(path, "the file is empty", _REMEDY)
        try:
            # The path is absolute, so that FFmpeg does not take a name with a colon for a protocol.
            self.container = av.open(str(path.absolute()))
        except av.InvalidDataError as error:
            reason = "it is not a video, or it was cut off before its index was written"
            raise UnreadableSource(path, reason, _REMEDY) from error
        except av.FFmpegError as error:
            raise UnreadableSource(path, str(error.strerror).lower(), _REMEDY) from error
        cover_art = av.stream.Disposition.attached_pic
        streams = [s for s in self.container.streams.video if not s.disposition & cover_art]
        default = av.stream.Disposition.default
        # Of several tracks, a player shows the first that is marked as the default.
        self.track_number = next((i for i, s in enumerate(streams) if s.disposition & default), 0)
        try:
            if not streams or streams[self.track_number].codec_context is None:
                raise UnreadableSource(path, "it has no video track that can be decoded", _REMEDY)
            stream = streams[self.track_number]
            codec = stream.codec_context
            refuse_oversize(path, codec.width, codec.height)
        except UnreadableSource:
            self.container.close()
            raise
        # PyAV's default is slice threading. It gains nothing on most files, which have one slice a
        # frame, and it hides damage in H.264.
        codec.thread_type = "FRAME"
        # Frame threads wait for each other's reference frames, so a spare keeps the cores busy.
        codec.thread_count = threads + 1 if threads > 1 else threads
        # The decoder needs a limit of its own, since frames may be larger than the header says.
        codec.options = {"max_pixels": str(2 * MAX_PIXELS)}
        self.track = Demuxer(path, self.container, stream)
        self._scaler = VideoReformatter()
        self._converter = VideoReformatter()
        self._threads = threads
        self._tone = tone
        self._layout = layout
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
        pixels = partial(self._pixels_of, decoded.frame)
        whole = Frame(decoded.number, decoded.time, self._size_of(decoded.frame), pixels)
        return left_eye(whole, self._layout)

    def hdr_of(self, transfer: int) -> str | None:
        """The kind of HDR as which frames with this AVColorTransferCharacteristic are mapped."""
        if self._tone == "auto":
            return HDR_TRANSFERS.get(transfer)
        return None if self._tone == "sdr" else self._tone

    def _size_of(self, frame: av.VideoFrame) -> Size:
        """The display size (width, height): upright, with square pixels."""
        # Pixels are made square by stretching, never by squeezing, so that no detail is lost.
        aspect = self.track.pixel_aspect(frame)
        width = round(frame.width * max(aspect, 1))
        height = round(frame.height / min(aspect, 1))
        refuse_oversize(self.track.path, width, height)
        return (height, width) if round(frame.rotation / 90) % 2 else (width, height)

    def _pixels_of(self, frame: av.VideoFrame, size: Size | None) -> Pixels:
        """Convert a decoded frame to upright RGB.

        Args:
            size: (W, H) of the result, or None for the display size. If a size is given, an
                interlaced frame is made from its top field alone. Otherwise it keeps both fields.

        Returns:
            (H, W, 3), uint8.
        """
        import av

        try:
            return self._converted(frame, size)
        except av.FFmpegError as error:
            # FFmpeg has no conversion for the rare matrices, such as YCgCo and ICtCp.
            reason = (
                f"its frames ({frame.format.name}, with colour matrix {frame.colorspace} of ITU-T "
                "H.273) cannot be converted to RGB"
            )
            remedy = "Export it again in BT.709."
            raise UnreadableSource(self.track.path, reason, remedy) from error

    def _converted(self, frame: av.VideoFrame, size: Size | None) -> Pixels:
        quarter_turns = round(frame.rotation / 90) % 4
        upright_size = size or self._size_of(frame)
        # The frame is scaled before it is rotated.
        width, height = upright_size[::-1] if quarter_turns % 2 else upright_size
        one_field = size is not None and frame.interlaced_frame
        # Vertical scaling would blend the two fields, so it waits until one has been dropped.
        rows = frame.height if one_field else height
        scale = partial(self._scaler.reformat, interpolation="AREA", threads=self._threads)
        if transfer := self.hdr_of(frame.color_trc):
            self.mapped_from = transfer
            codes = scale(frame, width, rows, "rgb48le").to_ndarray()
            pixels: np.ndarray = self._tone_mapper(codes, transfer, frame.color_primaries)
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
    return (
        matrix is not None
        and np.linalg.det(np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)) < 0
    )


def _may_be_retimed(track: Demuxer) -> bool:
    """Whether the picture starts after the sound, or its clock has room for a jump."""
    if track.may_jump and (track.declared_seconds() or 0) > MAX_PAUSE_SECONDS:
        return True
    has_others = len(track.container.streams) > 1
    return has_others and next(listed_frames(track, Clock(track)), (0, 0.0))[1] > 0


class VideoFile:
    """A video file as a `Source`. Each call opens the file anew."""

    def __init__(self, path: Path, viewing: Viewing = AUTOMATIC) -> None:
        self.name = str(path)
        self.files = [path]
        self.viewing = viewing

    @cached_property
    def picture(self) -> Picture:
        layout = self.viewing.layout
        # Reading the frames reports what is wrong with a file.
        with (
            suppress(UnreadableSource),
            VideoDecoder(self.files[0], 1, self.viewing.tone) as decoder,
        ):
            track = decoder.track
            is_retimed = _may_be_retimed(track)
            if layout == "auto":
                layout = guess_layout(video_glimpses(decoder))
            hdr = decoder.hdr_of(track.stream.codec_context.color_trc)
            return Picture(layout, hdr, decoder.track_number, is_retimed)
        return Picture()

    def viewed(self, viewing: Viewing) -> Self:
        return type(self)(self.files[0], viewing)

    def decoder(self, threads: int = 1) -> VideoDecoder:
        """The file, opened so that it gives this source's picture."""
        return VideoDecoder(self.files[0], threads, self.viewing.tone, self.picture.layout)

    def frame_rate(self) -> float:
        with VideoDecoder(self.files[0]) as decoder:
            return decoder.track.fps

    def expected_frames(self) -> int | None:
        with VideoDecoder(self.files[0]) as decoder:
            return round((decoder.track.declared_seconds() or 0) * decoder.track.fps) or None

    def frames(self, warn: Callable[[str], None], threads: int = 0) -> Iterator[Frame]:
        warn_of_guess(self, warn)
        yield from self._every_frame(warn, threads)

    def sampled(self, fps: float | None, warn: Callable[[str], None]) -> Iterator[Frame]:
        warn_of_guess(self, warn)
        last_number = -1
        if fps is not None:
            with suppress(CannotDecodeSparse), self.decoder(threads=0) as decoder:
                for decoded in decode_sparse(decoder.track, fps):
                    yield decoder.frame_of(decoded)
                    last_number = decoded.number
                return
        # If sparse decoding gave up midway, its frames must not be yielded a second time.
        frames = subsample(self._every_frame(warn, threads=0), fps)
        yield from (frame for frame in frames if frame.number > last_number)

    def _every_frame(self, warn: Callable[[str], None], threads: int) -> Iterator[Frame]:
        with self.decoder(threads) as decoder:
            yield from decoder.frames(lambda fault: warn(f"{self.name} {fault}"))
