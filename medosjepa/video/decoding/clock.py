"""From a stream's timestamps to the times that a player shows for its frames.

Time goes on across a jump of the clock, as in joined .ts files. A gap of up to 10 s, or one with
sound, counts as a pause.
"""

from collections.abc import Iterator

from medosjepa.video.decoding.demuxer import Demuxer


class Clock:
    """Frame times in seconds since the video starts. They always increase, whatever the pts does.

    Attributes:
        skipped: the seconds by which the timestamps have jumped forward so far.
    """

    def __init__(self, demuxer: Demuxer) -> None:
        self._demuxer = demuxer
        self._origin: float | None = None  # the pts, in seconds, that stands for time 0
        self._previous_time: float | None = None
        self.skipped = 0.0

    def time_of(self, pts: int | None, missing: int) -> float:
        """The time of the next frame, which follows the previous one after `missing` lost ones."""
        demuxer = self._demuxer
        # The nominal frame rate serves wherever the pts is of no use.
        previous = self._previous_time
        if previous is None:
            time = demuxer.picture_delay(pts) or missing / demuxer.fps
        else:
            time = previous + (1 + missing) / demuxer.fps
        if pts is not None:
            stamp = pts * demuxer.time_base
            if self._origin is None or previous is None:
                self._origin = stamp - time
            elif demuxer.has_shuffled_pts:  # such stamps may repeat, and serve only to show a pause
                stamp = max(stamp, self._origin + time)
            # Where the pts stalls or jumps, as between joined recordings, the origin moves.
            elif stamp - self._origin <= previous:
                self._origin = stamp - time
            elif demuxer.is_clock_jump(self._origin + time, stamp):
                self.skipped += stamp - time - self._origin
                self._origin = stamp - time
            time = stamp - self._origin
        self._previous_time = time
        return round(time, 6)


def listed_frames(demuxer: Demuxer, clock: Clock) -> Iterator[tuple[int, float]]:
    """Each frame's number and time, from the packets alone, which is far faster than decoding.

    They are those of a decoding where each packet is a frame, and no damage is met.
    """
    number = -1
    previous = None
    for stamps, follows_loss in _stamps_by_gop(demuxer):
        for index, pts in enumerate(stamps):
            apart = demuxer.frames_apart(previous, pts) if follows_loss and not index else None
            missing = (apart or 1) - 1
            number += 1 + missing
            previous = pts
            yield number, clock.time_of(pts, missing)


def _stamps_by_gop(demuxer: Demuxer) -> Iterator[tuple[list[int | None], bool]]:
    """The pts of each GOP's frames in display order, and whether packets were lost before it."""
    gop: list[int | None] = []
    follows_loss = False
    is_lost = True  # a GOP is of no use without its keyframe
    for packet in demuxer.packets():
        if packet is None:
            is_lost = True
            continue
        if packet.is_keyframe:
            yield _in_display_order(gop), follows_loss
            gop = []
            follows_loss, is_lost = is_lost, False
        if not (is_lost or packet.is_discard):
            gop.append(packet.dts if demuxer.has_shuffled_pts else packet.pts)
    yield _in_display_order(gop), follows_loss


def _in_display_order(stamps: list[int | None]) -> list[int | None]:
    known = sorted(pts for pts in stamps if pts is not None)
    # If some frames have no pts, the places of the others are unknown too.
    return [*known] if len(known) == len(stamps) else [stamps[0], *[None] * (len(stamps) - 1)]
