"""Demuxing: the header of a video stream, its packets, and the places where packets were lost.

FFmpeg's demuxers skip damaged bytes, often without an error, and later frames would then get the
wrong numbers. Matroska, AVI and MPEG transport streams each need their own test for such a gap.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from medosjepa.video.decoding.container_size import declared_bytes
from medosjepa.video.frames import UnreadableSource

if TYPE_CHECKING:
    import av

_MAX_GAP_SECONDS = 600  # a longer jump in time is another recording, or a damaged timestamp
# In a container whose clock may jump, a longer gap is such a jump. FFmpeg's own limit is the same.
MAX_PAUSE_SECONDS = 10
_MAX_CODEC_DELAY_SECONDS = 0.1  # encoders alone start the sound up to this long before the picture
_DURATION_SLACK_SECONDS = 2  # the declared duration may include audio that outlasts the video
_MAX_DEMUX_ERRORS = 100  # after this many, the rest of the file is given up
_MATROSKA_OVERHEAD_BYTES = 64  # allowance for the container's own bytes around one packet
_AVI_CHUNK_HEADER_BYTES = 8  # from the position in the index to that of the packet
_TRANSPORT_PACKET_BYTES = (188, 192, 204)  # plain, M2TS, and with error correction


class Demuxer:
    """One video stream of an open container. Timestamps are in units of `time_base` seconds."""

    def __init__(self, path: Path, container: av.container.InputContainer, stream: av.VideoStream):
        import av

        self.path = path
        self.container = container
        self.stream = stream
        self.format = container.format.name.partition(",")[0]  # MP4 is "mov", WebM "matroska"
        self.fps = float(stream.guessed_rate or stream.average_rate or 25)
        self.time_base = float(stream.time_base or 0)
        # These containers store each frame as a packet with its pts, so the frames can be listed
        # without decoding them.
        self.is_indexed = self.format in ("mov", "matroska")
        # AVI stores no pts, so with B-frames its timestamps leave the decoder out of order.
        self.has_shuffled_pts = self.format == "avi" and stream.codec_context.has_b_frames
        # MPEG's streams, for one, may be recordings joined together, each with its own clock.
        self.may_jump = bool(container.format.flags & av.format.Flags.ts_discont.value)
        self._seconds_with_sound: set[int] = set()  # of the packets so far, if the clock may jump
        self.stated_size = stream.codec_context.width, stream.codec_context.height
        self._aspect_by_size = {self.stated_size: float(stream.sample_aspect_ratio or 1)}

    def record_pixel_aspect(self) -> None:
        """Remember the decoder's sample aspect ratio for its current frame size.

        Call this for each decoded frame. The ratio may change with the size in the middle of a
        stream, and PyAV's frames do not carry it.
        """
        codec = self.stream.codec_context
        aspect = float(codec.sample_aspect_ratio or 1)
        self._aspect_by_size.setdefault((codec.width, codec.height), aspect)

    def pixel_aspect(self, frame: av.VideoFrame) -> float:
        """The frame's sample aspect ratio: the width of a pixel over its height."""
        return self._aspect_by_size.get((frame.width, frame.height), 1)

    def frames_apart(self, earlier: int | None, later: int | None) -> int | None:
        """The distance between two timestamps, in frames at the nominal rate: 1 for neighbours.

        It is None if one is missing, if they do not increase, or if the jump is implausibly long.
        """
        if earlier is None or later is None:
            return None
        seconds = (later - earlier) * self.time_base
        return round(seconds * self.fps) if 0 < seconds < _MAX_GAP_SECONDS else None

    def has_gap(self, earlier: int | None, later: int | None) -> bool:
        """Whether another frame would fit between two timestamps."""
        return (self.frames_apart(earlier, later) or 0) > 1

    def is_clock_jump(self, earlier: float, later: float) -> bool:
        """Whether no time passes for a viewer between two timestamps, here in seconds.

        If the sound goes on in between, it is only the picture that pauses.
        """
        is_long = self.may_jump and later - earlier > MAX_PAUSE_SECONDS
        return is_long and round((earlier + later) / 2) not in self._seconds_with_sound

    def picture_delay(self, first_pts: int | None) -> float:
        """The time at which a player shows the first frame: 0, unless the sound starts earlier."""
        if first_pts is None or self.container.start_time is None:
            return 0.0
        start = self.container.start_time / 1e6
        first = first_pts * self.time_base
        is_late = first - start > _MAX_CODEC_DELAY_SECONDS and not self.is_clock_jump(start, first)
        return first - start if is_late else 0.0

    def declared_seconds(self) -> float | None:
        """The time at which the header says that the picture ends. It may be absent or wrong."""
        if self.format == "avi" and self.stream.frames:
            # FFmpeg scales an AVI's duration to the file's size, which would hide a truncation.
            return self.stream.frames * self.time_base
        if self.stream.duration:
            # A WMV gives every stream the duration of the whole file.
            delay = 0 if self.format == "asf" else self.picture_delay(self.stream.start_time)
            return delay + self.stream.duration * self.time_base
        return self.container.duration / 1e6 if self.container.duration else None

    def overstates_duration(self, last_frame_seconds: float) -> bool:
        """Whether the declared duration reaches clearly beyond the last frame."""
        # For some containers without an index, FFmpeg only estimates it from the bit rate.
        tolerance = 1 if self.is_indexed else 1.05
        limit = tolerance * last_frame_seconds + _DURATION_SLACK_SECONDS + 1 / self.fps
        return (self.declared_seconds() or 0) > limit

    def lacks_bytes(self) -> bool:
        """Whether the file is smaller than it declares, even by too little to shorten it much."""
        return declared_bytes(self.path, self.format, self.stream) > self.path.stat().st_size

    def is_truncated(self, last_pts: int | None) -> bool:
        """Whether a stream that ends at `last_pts` falls short of the declared duration or size."""
        start = self.stream.start_time
        seconds = self.picture_delay(start) + ((last_pts or 0) - (start or 0)) * self.time_base
        return self.overstates_duration(seconds) or self.lacks_bytes()

    def packets(self) -> Iterator[av.Packet | None]:
        """The stream's packets in decoding order, from the container's current position.

        None marks a place where one or more packets were lost. The packet before it is flagged as
        corrupt, since the damage may begin inside that packet.
        """
        if self.format == "matroska":
            packets = self._demux_matroska()
        else:
            packets = self._demux_noting_sound() if self.may_jump else self._demux(self.stream)
        if self.format == "avi":
            packets = self._mark_avi_gaps(packets)
        if self.format == "mpegts":
            packets = self._mark_transport_gaps(packets)
        # Each packet is held back until we know what follows it.
        previous = None
        for packet in packets:
            if previous is not None:
                previous.is_corrupt |= packet is None
                yield previous
            previous = packet
            if packet is None:
                yield None
        if previous is not None:
            previous.is_corrupt |= self._ends_mid_packet()
            yield previous

    def _ends_mid_packet(self) -> bool:
        """Whether a transport stream is truncated. It declares no size, but has fixed packets."""
        size = self.container.size or 0
        return self.format == "mpegts" and all(size % unit for unit in _TRANSPORT_PACKET_BYTES)

    def _demux(self, *streams: av.stream.Stream) -> Iterator[av.Packet | None]:
        """The non-empty packets of `streams`, or of all streams, with None for each error."""
        import av

        for _ in range(_MAX_DEMUX_ERRORS):
            try:
                yield from (packet for packet in self.container.demux(*streams) if packet.size)
                return
            except OSError as error:
                # A failing disk must not be mistaken for damage or for the end of the video.
                reason = str(error.strerror).lower()
                raise UnreadableSource(self.path, reason, "Check the disk or network.") from error
            except av.FFmpegError:
                yield None

    def _demux_noting_sound(self) -> Iterator[av.Packet | None]:
        for packet in self._demux(self.stream, *self.container.streams.audio):
            if packet is None or packet.stream_index == self.stream.index:
                yield packet
            elif packet.pts is not None:
                self._seconds_with_sound.add(round(packet.pts * float(packet.time_base or 0)))

    def _demux_matroska(self) -> Iterator[av.Packet | None]:
        """Matroska packets, with None where FFmpeg silently skipped damage.

        A loss shows as bytes that belong to no packet, together with a jump in pts. All streams are
        demuxed, so that the bytes of audio packets are accounted for.
        """
        max_next_position = None  # in bytes: the next packet starts by here if nothing was lost
        max_pts = None
        for packet in self._demux():
            if packet is None:
                yield None
            elif packet.stream_index != self.stream.index:
                if max_next_position:
                    max_next_position += packet.size + _MATROSKA_OVERHEAD_BYTES
            else:
                position = packet.pos or 0
                skipped_bytes = max_next_position is not None and position > max_next_position
                if skipped_bytes and self.has_gap(max_pts, packet.pts):
                    yield None
                max_next_position = position + packet.size + _MATROSKA_OVERHEAD_BYTES
                max_pts = max(max_pts or 0, packet.pts or 0)
                yield packet

    def _mark_avi_gaps(self, packets: Iterator[av.Packet | None]) -> Iterator[av.Packet | None]:
        """AVI packets with their timestamps corrected from the index, and None at each loss.

        FFmpeg derives the dts by counting packets, so it falls behind after skipping damage.
        """
        shift = 0  # how far FFmpeg's count has fallen behind
        for packet in packets:
            if packet is not None and packet.dts is not None:
                true_dts = self._avi_dts_by_position.get(packet.pos or 0, packet.dts + shift)
                if true_dts > packet.dts + shift:
                    shift = true_dts - packet.dts
                    yield None
                packet.dts += shift
                packet.pts = None if packet.pts is None else packet.pts + shift
            yield packet

    @cached_property
    def _avi_dts_by_position(self) -> dict[int, int]:
        return {
            entry.pos + _AVI_CHUNK_HEADER_BYTES: entry.timestamp
            for entry in self.stream.index_entries
        }

    def _mark_transport_gaps(
        self, packets: Iterator[av.Packet | None]
    ) -> Iterator[av.Packet | None]:
        """Transport stream packets, with None at each loss.

        FFmpeg flags a packet as corrupt up to two packets before a discontinuity, so this looks two
        ahead. It also sets the flag where two intact files were concatenated. There a keyframe
        follows with no gap in dts, or after a jump of the clock, and the flag is cleared.
        """
        window = list(itertools.islice(packets, 3))
        while window:
            if window[0] is not None and window[0].is_corrupt:
                present = [packet for packet in window if packet is not None]
                keyframe_follows = any(packet.is_keyframe for packet in present[1:])
                has_gap = any(self._lacks_frames(a, b) for a, b in itertools.pairwise(present))
                if keyframe_follows and not has_gap:
                    window[0].is_corrupt = False
                else:
                    # The next packet may be the damaged one. A slice also works if there is none.
                    window[1:2] = [None]
            yield window[0]
            window = [*window[1:], *itertools.islice(packets, 1)]

    def _lacks_frames(self, one: av.Packet, following: av.Packet) -> bool:
        seconds = ((packet.dts or 0) * self.time_base for packet in (one, following))
        is_join = following.is_keyframe and self.is_clock_jump(*seconds)
        return self.has_gap(one.dts, following.dts) and not is_join
