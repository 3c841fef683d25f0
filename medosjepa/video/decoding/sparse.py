"""Sparse decoding: a few frames a second, without the packets that none of them depends on.

This is only a fast path, for H.264 and HEVC in MP4, MOV or Matroska. It gives up at anything
unusual, and sequential decoding then takes over. Damage in the skipped packets goes unnoticed.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from medosjepa.video.decoding.clock import Clock
from medosjepa.video.decoding.demuxer import Demuxer
from medosjepa.video.decoding.sequential import MAX_MINI_GOP, DecodedFrame, is_b_frame
from medosjepa.video.frames import sample_interval

if TYPE_CHECKING:
    import av

_MAX_GOP_BYTES = 200_000_000  # the packets of a whole GOP are held in memory
_I_FRAME = 1  # FFmpeg's AV_PICTURE_TYPE_I


class CannotDecodeSparse(Exception):
    """The stream needs sequential decoding. The frames that were already yielded remain valid."""


class _Sample(NamedTuple):
    pts: int
    number: int  # from 0, in display order
    time: float  # seconds, as a player shows them


def decode_sparse(demuxer: Demuxer, fps: float) -> Iterator[DecodedFrame]:
    """The frames that `subsample` would pick from a sequential decoding, at `fps` samples a second.

    Raises:
        CannotDecodeSparse: at any point, if the stream is damaged or does not suit this path.
    """
    import av

    codec = demuxer.stream.codec_context
    if not demuxer.is_indexed or codec.name not in ("h264", "hevc") or fps > demuxer.fps / 2:
        raise CannotDecodeSparse
    plan = _Plan(demuxer, fps)
    held: list[DecodedFrame] = []  # B-frames wait until the frame after them has proved intact
    # The final None drains the decoder.
    for packet, is_sampled in itertools.chain(plan.packets(), [(None, True)]):
        # Only H.264 may skip non-reference frames. In HEVC, frames of a higher temporal layer may
        # still be predicted from them.
        codec.skip_frame = "DEFAULT" if is_sampled or codec.name != "h264" else "NONREF"
        try:
            frames = demuxer.stream.decode(packet)
        except av.FFmpegError as error:
            raise CannotDecodeSparse from error
        for frame in frames:
            demuxer.record_pixel_aspect()
            # With gradual refresh, a keyframe is no whole image, so decoding cannot restart there.
            gradual_refresh = frame.pts in plan.keyframe_pts and frame.pict_type != _I_FRAME
            # Interlaced video may have a packet for each field, and the plan counts packets.
            if frame.is_corrupt or frame.interlaced_frame or gradual_refresh:
                raise CannotDecodeSparse
            if plan.pending and frame.pts == plan.pending[0].pts:
                sample = plan.pending.popleft()
                held.append(DecodedFrame(sample.number, sample.time, frame))
            elif plan.pending and (frame.pts is None or frame.pts > plan.pending[0].pts):
                raise CannotDecodeSparse  # the decoder may have passed the next sample
            if not is_b_frame(frame) or len(held) >= MAX_MINI_GOP:
                yield from held
                held = []
    if plan.pending:
        raise CannotDecodeSparse
    yield from held


class _Plan:
    """The packets to decode, chosen from their pts alone, one GOP at a time."""

    def __init__(self, demuxer: Demuxer, fps: float) -> None:
        self._demuxer = demuxer
        self._fps = fps
        self._clock = Clock(demuxer)
        self._last_pts: int | None = None
        self._next_number = 0
        self._last_interval = -1
        self.pending: deque[_Sample] = deque()  # chosen but not yet decoded, in display order
        self.keyframe_pts: set[int | None] = set()

    def packets(self) -> Iterator[tuple[av.Packet, bool]]:
        """The packets of each GOP up to its last sampled one, each with whether it is sampled."""
        skipped_tail: list[av.Packet] = []
        for gop in self._gops():
            sampled_pts = self._choose_samples(gop)
            is_open = any((packet.pts or 0) < (gop[0].pts or 0) for packet in gop)
            if is_open:
                # An open GOP refers to the one before, which must then be decoded to its end.
                yield from ((packet, False) for packet in skipped_tail)
            # The keyframe is decoded even if the GOP has no sample.
            end = max(
                (index + 1 for index, packet in enumerate(gop) if packet.pts in sampled_pts),
                default=1,
            )
            yield from ((packet, packet.pts in sampled_pts) for packet in gop[:end])
            skipped_tail = gop[end:]

    def _choose_samples(self, gop: list[av.Packet]) -> set[int]:
        """Number the GOP's frames, add its samples to `pending`, and return their pts."""
        self.keyframe_pts.add(gop[0].pts)
        sampled_pts = set()
        for pts in sorted(packet.pts or 0 for packet in gop if not packet.is_discard):
            if self._last_pts is not None and pts <= self._last_pts:
                raise CannotDecodeSparse
            self._last_pts = pts
            seconds = self._clock.time_of(pts, missing=0)
            interval = sample_interval(seconds, self._fps)
            if interval > self._last_interval:
                self.pending.append(_Sample(pts, self._next_number, seconds))
                self._last_interval = interval
                sampled_pts.add(pts)
            self._next_number += 1
        return sampled_pts

    def _gops(self) -> Iterator[list[av.Packet]]:
        """The packets in decoding order, split before each keyframe."""
        gop: list[av.Packet] = []
        gop_bytes = 0
        for packet in self._demuxer.packets():
            if packet is None or packet.is_corrupt or packet.pts is None:
                raise CannotDecodeSparse
            if gop_bytes > _MAX_GOP_BYTES:
                raise CannotDecodeSparse
            if packet.is_keyframe and gop:
                yield gop
                gop = []
                gop_bytes = 0
            elif not gop and not packet.is_keyframe:
                raise CannotDecodeSparse  # the stream begins inside a GOP
            gop.append(packet)
            gop_bytes += packet.size
        if not gop or self._demuxer.is_truncated(max(packet.pts or 0 for packet in gop)):
            raise CannotDecodeSparse
        yield gop
