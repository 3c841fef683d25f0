"""Frame-accurate random access to a video file: `open_video`.

A seek lands on a keyframe, and not always on the right one. So the pts of every frame is listed
first, and a frame is then recognised by its pts. If the pts cannot identify the frames, they are
counted from the start of the file.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from medosjepa.core.storage.files import StrPath
from medosjepa.video.decoding.sequential import DecodedFrame, Decoding
from medosjepa.video.frames import Pixels, UnreadableSource
from medosjepa.video.reader import VideoFile
from medosjepa.video.viewing import Viewing

if TYPE_CHECKING:
    import av

    _NumberedFrames = Iterator[tuple[int, av.VideoFrame]]

_MAX_DECODE_AHEAD = 48  # frames; a target further ahead is reached by seeking
_SEEK_MARGINS = (0, 32, 512)  # how many frames before the target each successive seek aims


class Video:
    """A video file as a sequence of frames.

    `video[i]` is frame i as upright RGB uint8 with square pixels, shaped (H, W, 3). Damaged frames
    count towards `len(video)`, so that the others keep their numbers, but asking for one raises
    `UserError`. `fps` is the nominal frame rate. `layout` is "plain", or the kind of stereo of
    which the frames are the left eye.
    """

    def __init__(self, source: VideoFile) -> None:
        self._source = source
        self._path = source.files[0]
        self._decoder = source.decoder()
        self.layout = source.picture.layout
        self._cursor: _NumberedFrames = iter(())  # the decoding that served the last request
        self._cursor_number: int | None = None  # the frame that it gave last
        self._decoding = Decoding(self._decoder.track)
        self.fps = self._decoder.track.fps
        # Damaged frames may have no entry.
        self._pts_by_number = self._index_from_packets() or self._index_by_decoding()
        self._length = max(self._pts_by_number, default=-1) + 1
        self._number_by_pts = {pts: number for number, pts in self._pts_by_number.items()}
        known_pts = [pts for pts in self._pts_by_number.values() if pts is not None]
        self._can_seek = (
            len(known_pts) == len(self._pts_by_number)
            and all(earlier < later for earlier, later in itertools.pairwise(known_pts))
            and not self._decoder.track.has_shuffled_pts
        )
        if not self._length:
            self.close()
            raise UnreadableSource(
                self._path, "none of its frames can be decoded", "Check that it plays."
            )

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Pixels:
        index = operator.index(index)
        if not -self._length <= index < self._length:
            raise IndexError(f"{self._path} has {self._length} frames, so no frame {index}")
        target = index % self._length
        frame = self._find_frame(target) if target in self._pts_by_number else None
        if frame is None:
            raise UnreadableSource(self._path, f"frame {target} is damaged", "Use another frame.")
        return self._decoder.frame_of(DecodedFrame(target, target / self.fps, frame)).pixels(None)

    def __iter__(self) -> Iterator[Pixels]:
        return (self[index] for index in range(self._length))

    def __enter__(self) -> Video:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._decoder.container.close()

    def _find_frame(self, target: int) -> av.VideoFrame | None:
        """Frame number `target`, or None if it is damaged."""
        past_the_end = (self._length, None)
        for frames in self._routes_to(target):
            self._cursor = frames
            self._cursor_number = None
            number, frame = next(frames, past_the_end)
            started_in_time = number <= target
            if number < target:
                number, frame = next((item for item in frames if item[0] >= target), past_the_end)
            if frame is not None and number == target:
                self._cursor_number = target
                return frame
            if started_in_time and self._decoding.saw_damage and self._decoder.track.is_indexed:
                # The damage hid the frame, not a late seek, so an earlier start would not help.
                break
        return None

    def _routes_to(self, target: int) -> Iterator[_NumberedFrames]:
        """Decodings that may reach frame `target`, cheapest first.

        The first continues from the last request. Then come seeks, each aimed earlier than the one
        before, since a seek can land too late. The last decodes from the start of the file.
        """
        max_ahead = _MAX_DECODE_AHEAD if self._can_seek else self._length
        if self._cursor_number is not None and 0 < target - self._cursor_number <= max_ahead:
            yield self._cursor
        for margin in _SEEK_MARGINS:
            if self._can_seek and target > margin and target - margin in self._pts_by_number:
                yield self._numbered_by_pts(self._seek(self._pts_by_number[target - margin]))
        self._reopen()
        if self._can_seek:
            yield self._numbered_by_pts(decoded.frame for decoded in self._decoding)
        else:
            yield ((decoded.number, decoded.frame) for decoded in self._decoding)

    def _numbered_by_pts(self, frames: Iterator[av.VideoFrame]) -> _NumberedFrames:
        numbers = self._number_by_pts
        return ((numbers[frame.pts], frame) for frame in frames if frame.pts in numbers)

    def _seek(self, pts: int | None) -> Iterator[av.VideoFrame]:
        self._decoding = Decoding(self._decoder.track)
        return (decoded.frame for decoded in self._decoding.after_seek(pts or 0))

    def _reopen(self) -> None:
        self.close()
        self._decoder = self._source.decoder()
        self._decoding = Decoding(self._decoder.track)

    def _index_from_packets(self) -> dict[int, int | None]:
        """The pts of each frame by its number, from the packets. Only the two ends are decoded.

        It is empty unless the packets and the frames correspond one to one.
        """
        if not self._decoder.track.is_indexed:
            return {}
        packet_pts = [
            None if packet is None else packet.pts
            for packet in self._decoder.track.packets()
            if packet is None or not packet.is_discard
        ]
        sorted_pts = sorted({pts for pts in packet_pts if pts is not None})
        # Packets at either end may not decode: those before the first keyframe, and a truncated
        # last one. Decoding both ends shows where the frames really begin and end.
        self._reopen()
        head = [(first.number, first.frame.pts) for first in itertools.islice(self._decoding, 2)]
        tail_pts = [frame.pts or 0 for frame in self._seek(sorted_pts[-1])] if sorted_pts else []
        if len(sorted_pts) != len(packet_pts):  # a packet is lost, or its pts is absent or repeated
            return {}
        if not head or head[0][1] is None or not tail_pts:
            return {}
        index = list(enumerate(pts for pts in sorted_pts if head[0][1] <= pts <= tail_pts[-1]))
        # The first two frames disagree if each packet is a field, or if the start is damaged.
        return dict(index) if index[:2] == head else {}

    def _index_by_decoding(self) -> dict[int, int | None]:
        """The pts of each intact frame by its number, from decoding the whole file."""
        self._reopen()
        return {decoded.number: decoded.frame.pts for decoded in self._decoding}


def open_video(path: StrPath, *, layout: str = "auto", tone: str = "auto") -> Video:
    """Open a video file for exact access to its frames, at full size and with square pixels.

    MP4, MOV, MKV and WebM open from their packets. Other containers are decoded once, to count
    their frames. HDR is tone-mapped and stereo gives its left eye, unless `tone` is "sdr" or
    `layout` is "plain".
    """
    return Video(VideoFile(Path(path), Viewing.of(layout, tone)))
