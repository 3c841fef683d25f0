"""Sequential decoding that gives only the intact frames, each with its true number and time.

A decoder conceals errors, and the frames that are predicted from a concealed one inherit them until
the next keyframe. Such frames look like footage but show the wrong moment, so they are dropped.
Their numbers stay unused, and later frames keep the numbers that they have in an undamaged file.

Damage is found only where the decoder notices it, which it often does not in WMV, VP9 and Motion
JPEG. In WMV, and in AVI without an index, lost frames shift the later numbers. An MP4 that lost its
index is refused.
"""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile, takewhile
from typing import TYPE_CHECKING

from medosjepa.video.decoding.clock import Clock
from medosjepa.video.decoding.demuxer import Demuxer

if TYPE_CHECKING:
    import av

# A mini-GOP is a row of B-frames, and the I- or P-frame that follows them in display order.
MAX_MINI_GOP = 17  # frames; encoders put up to 16 B-frames in a row
_REORDER_DEPTH = 3  # frames that a decoder may hold back to put them in display order
_MAX_HELD = 64  # packets; more than a decoder's threads and its reordering hold back together
_B_FRAME = 3  # FFmpeg's AV_PICTURE_TYPE_B


class _Damage(enum.Enum):
    """A marker that stands among the decoded frames where some are missing."""

    PACKETS_LOST = enum.auto()  # the decoder starts afresh at the next keyframe
    DECODE_FAILED = enum.auto()  # the decoder refused one packet, and carries on


@dataclass(frozen=True)
class DecodedFrame:
    number: int  # from 0, in display order
    time: float  # seconds, as a player shows them
    frame: av.VideoFrame


class Decoding:
    """The intact frames in display order, from the demuxer's current position. Iterate it once.

    Three generators feed each other. `_frames_and_damage` decodes the packets, `_intact_mini_gops`
    drops the frames that depend on damage, and `__iter__` numbers and times the rest.
    """

    def __init__(self, demuxer: Demuxer) -> None:
        self._demuxer = demuxer
        self._codec = demuxer.stream.codec_context
        self._pending_pts: list[int] = []  # of the packets that display after the last intact frame
        self._pending_is_complete = demuxer.is_indexed  # whether every such frame has an entry
        self._first_pts = demuxer.stream.start_time if demuxer.is_indexed else None  # of frame 0
        self._last_packet_pts: int | None = None  # the highest among the recent packets
        self._sent: deque[av.Packet] = deque(maxlen=_MAX_HELD)  # to the decoder, since its flush
        self._received_pts: deque[int | None] = deque([None], _MAX_HELD)  # of its latest frames
        self._clock = Clock(demuxer)
        self._last_frame_seconds = 0.0  # the time of the last intact frame
        self._total_missing = 0
        self._in_damage = False  # True from any damage until the next intact keyframe
        self.saw_damage = False

    def __iter__(self) -> Iterator[DecodedFrame]:
        number = -1
        previous_pts = None
        for mini_gop, dropped in self._intact_mini_gops():
            stamps = [frame.pts for frame in mini_gop]
            if self._demuxer.has_shuffled_pts:  # these timestamps are in decoding order
                stamps = [*sorted(stamp or 0 for stamp in stamps)]
            pts = stamps[-1]
            if dropped is None:
                intact_frames = mini_gop
                missing = 0
            else:
                intact_frames = mini_gop[-1:]
                missing = self._count_missing(previous_pts, pts, dropped, at_start=number < 0)
            self._total_missing += missing
            for frame, stamp in zip(intact_frames, stamps[-len(intact_frames) :], strict=True):
                number += 1 + missing
                self._last_frame_seconds = self._clock.time_of(stamp, missing)
                yield DecodedFrame(number, self._last_frame_seconds, frame)
            previous_pts = pts
            self._pending_pts = [p for p in self._pending_pts if pts is not None and p > pts]
            if dropped is not None and self._demuxer.is_indexed:
                # The loss now lies behind this keyframe, so the list is complete again.
                self._pending_is_complete = True

    def after_seek(self, pts: int) -> Iterator[DecodedFrame]:
        """The frames from the keyframe where a seek to `pts` lands, or none if the seek fails."""
        import av

        try:
            self._demuxer.container.seek(pts, stream=self._demuxer.stream)
        except av.FFmpegError:
            return iter(())
        # Before the first keyframe, the decoder lacks reference frames and conceals that.
        return dropwhile(lambda decoded: not decoded.frame.key_frame, self)

    def faults(self) -> Iterator[str]:
        """Warnings about the file, each worded to follow its name. Call this after iterating."""
        if self._total_missing:
            yield (
                f"is damaged: {self._total_missing} frame(s) are left out. "
                "The rest keep their numbers"
            )
        ending = f"ends after {self._last_frame_seconds:.1f} s"
        if self._demuxer.overstates_duration(self._last_frame_seconds + self._clock.skipped):
            yield f"{ending} of {self._demuxer.declared_seconds():.1f} s. It may be cut off"
        elif self._demuxer.lacks_bytes():
            yield f"{ending}, and is smaller than its header says. It may be cut off"
        elif self._in_damage:
            yield f"{ending}, in a broken frame. It may be cut off"

    def _count_missing(
        self, previous_pts: int | None, keyframe_pts: int | None, dropped: int, at_start: bool
    ) -> int:
        """The number of frames between the last intact one and the keyframe that ends the damage.

        A count of the packets is exact, if none was lost. The next best is the jump in pts at the
        nominal frame rate, and the last resort is `dropped`, the count from the decoder's output.
        `at_start` says that no frame was intact yet, so the count runs from the start of the file.
        """
        if at_start:
            if self._first_pts is None:
                # A recording that begins inside a GOP is numbered from its first intact frame.
                return 0
            previous_pts = self._first_pts - 1  # so that frame 0 counts as missing too
        if self._pending_is_complete and previous_pts is not None and keyframe_pts is not None:
            return len([pts for pts in self._pending_pts if previous_pts < pts < keyframe_pts])
        since_pts = self._first_pts if at_start else previous_pts
        distance = self._demuxer.frames_apart(since_pts, keyframe_pts)
        if distance is None:
            return dropped
        return max(distance if at_start else distance - 1, 0)

    def _intact_mini_gops(self) -> Iterator[tuple[list[av.VideoFrame], int | None]]:
        """Mini-GOPs in display order, without those that depend on damage.

        B-frames are predicted from the frame that ends their mini-GOP, so they are held back until
        that frame has proved intact.

        Yields:
            (frames, None) for an intact mini-GOP, and (frames, dropped) for the first one after
            damage. Only the last frame of that one, a keyframe, is intact, and `dropped` counts the
            frames and damage markers since the last intact frame.
        """
        mini_gop: list[av.VideoFrame] = []
        dropped = 0
        suspect_frames = 0  # counts down; a keyframe ends the damage only once this is negative
        for item in self._frames_and_damage():
            if isinstance(item, _Damage) or item.is_corrupt:
                self._in_damage = True
                self.saw_damage = True
                dropped += len(mini_gop) + 1
                mini_gop = []
                # A keyframe that comes out just after a failed packet or a corrupt B-frame was
                # decoded before it, so the frames after that keyframe may still inherit the damage.
                if isinstance(item, _Damage):
                    out_of_order = item is _Damage.DECODE_FAILED
                else:
                    out_of_order = is_b_frame(item)
                suspect_frames = self._reorder_depth() if out_of_order else 0
                continue
            mini_gop.append(item)
            suspect_frames -= 1
            if is_b_frame(item) and len(mini_gop) < MAX_MINI_GOP:
                continue
            if not self._in_damage:
                yield mini_gop, None
            elif item.key_frame and suspect_frames < 0:
                yield mini_gop, dropped + len(mini_gop) - 1
                self._in_damage = False
                dropped = 0
            else:
                dropped += len(mini_gop)
            mini_gop = []
        if mini_gop and not self._in_damage:
            yield mini_gop, None

    def _reorder_depth(self) -> int:
        return _REORDER_DEPTH if self._codec.has_b_frames else 0

    def _frames_and_damage(self) -> Iterator[av.VideoFrame | _Damage]:
        """The decoder's output. At a lost or corrupt packet it skips to the next keyframe."""
        awaiting_keyframe = False
        for index, packet in enumerate(self._demuxer.packets()):
            if packet is None:
                self._pending_is_complete = False
            else:
                self._record_pts(packet, is_first=index == 0)
            if packet is None or packet.is_corrupt:
                if not awaiting_keyframe:
                    yield from self._drain(maybe_truncated=True)
                    yield _Damage.PACKETS_LOST
                    self._flush()
                awaiting_keyframe = True
            elif packet.is_keyframe or not awaiting_keyframe:
                awaiting_keyframe = False
                yield from self._decode(packet)
        if not awaiting_keyframe:
            # MPEG program and transport streams declare no duration: FFmpeg measures what is there.
            # Without a duration, nothing rules out a truncation.
            yield from self._drain(
                maybe_truncated=self._demuxer.format in ("mpeg", "mpegts")
                or not self._demuxer.declared_seconds()
                or self._demuxer.is_truncated(self._last_packet_pts)
            )

    def _record_pts(self, packet: av.Packet, is_first: bool) -> None:
        """Remember a packet's pts, so that its frame can be counted even if it is never decoded."""
        if self._demuxer.has_shuffled_pts:
            packet.pts = packet.dts  # the decoder copies it to the frame
        # A discarded packet, such as one outside an edit list, is decoded but never displayed.
        if packet.pts is not None and not packet.is_discard:
            self._pending_pts.append(packet.pts)
            self._last_packet_pts = max(self._pending_pts[-MAX_MINI_GOP:])
            if is_first and packet.is_keyframe and self._first_pts is None:
                self._first_pts = packet.pts

    def _decode(self, packet: av.Packet | None) -> Iterator[av.VideoFrame | _Damage]:
        """The frames that one packet releases from the decoder. None releases all that it holds."""
        import av

        if packet is not None:
            self._sent.append(packet)
        try:
            frames = self._demuxer.stream.decode(packet)
        except av.FFmpegError:
            yield _Damage.DECODE_FAILED
            return
        for frame in frames:
            self._demuxer.record_pixel_aspect()
            yield frame
            self._received_pts.append(frame.pts)

    def _flush(self) -> None:
        self._codec.flush_buffers()
        self._sent.clear()

    def _stuck_in_threads(self) -> list[av.Packet]:
        """After a drain, the last packets whose frames have not come out, in decoding order.

        With threads, a packet fails only when later ones have been sent. If that is in a drain,
        PyAV raises no error and gives no more frames.
        """
        last = takewhile(lambda packet: packet.pts not in self._received_pts, reversed(self._sent))
        stuck = list(last)[::-1]
        # One packet may well have no frame, such as the second field of the last.
        is_cut_short = len([packet for packet in stuck if not packet.is_discard]) > 1
        return stuck if is_cut_short and self._codec.thread_count > 1 else []

    def _drain(self, maybe_truncated: bool) -> Iterator[av.VideoFrame | _Damage]:
        """The frames that the decoder still holds, at the end of the stream or before a loss.

        B-frames are stored after the frame that they precede on screen. So where the packets break
        off, the last frames may lack B-frames before them, and would get too low a number. They are
        dropped if their pts shows a gap, or is shuffled and so cannot show one.
        """
        previous_pts = self._received_pts[-1]
        drained = list(self._decode(None))
        if stuck := self._stuck_in_threads():
            yield from drained
            yield _Damage.PACKETS_LOST
            self._flush()
            for packet in dropwhile(lambda each: not each.is_keyframe, stuck[1:]):
                yield from self._decode(packet)
            yield from self._drain(maybe_truncated)
            return
        for index, item in enumerate(drained):
            if not isinstance(item, _Damage):
                at_risk = maybe_truncated and len(drained) - index <= self._reorder_depth()
                if at_risk and (
                    self._demuxer.has_shuffled_pts or self._demuxer.has_gap(previous_pts, item.pts)
                ):
                    yield _Damage.PACKETS_LOST
                    return
                previous_pts = item.pts
            yield item
        # PyAV raises no error for a failure that follows other frames in the same call. Such a
        # failure shows only as a packet whose frame never came out.
        if self._demuxer.is_indexed and self._demuxer.frames_apart(
            previous_pts, self._last_packet_pts
        ):
            yield _Damage.PACKETS_LOST


def is_b_frame(frame: av.VideoFrame) -> bool:
    return frame.pict_type == _B_FRAME
