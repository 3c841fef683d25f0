"""`open_video`: exact frames by number."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from medosjepa.data.frames import Pixels, UnreadableSource
from medosjepa.data.video_file import VideoDecoder
from medosjepa.files import StrPath

if TYPE_CHECKING:
    import av

# In these a packet is a frame with its true display time, so no decoding is needed to list them.
_INDEXED_CONTAINERS = ("mov", "matroska")
_DECODE_RATHER_THAN_SEEK = 48


class Video:
    """`len(video)` frames; `video[i]` is frame i as upright RGB uint8, shaped (H, W, 3)."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._decoder = VideoDecoder(path)
        self._ahead: Iterator[tuple[int, av.VideoFrame]] = iter(())
        self._position: int | None = None  # the frame that `_ahead` gave last
        self.fps = self._decoder.fps
        self._stamps, self._length = self._list_packets() or self._list_frames()
        self._numbers = {stamp: number for number, stamp in enumerate(self._stamps)}
        if not self._length:
            self.close()
            raise UnreadableSource(
                path, "none of its frames can be decoded", "Check that it plays."
            )

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Pixels:
        index = operator.index(index)
        if not -self._length <= index < self._length:
            raise IndexError(f"{self._path} has {self._length} frames, so no frame {index}")
        wanted = index % self._length
        for frames in self._routes_to(wanted):
            self._ahead, self._position = frames, None
            number, frame = next((found for found in frames if found[0] >= wanted), (None, None))
            if frame is not None and number == wanted:
                self._position = wanted
                return self._decoder.pixels_of(frame)
        raise UnreadableSource(self._path, f"frame {wanted} is damaged", "Use another frame.")

    def __iter__(self) -> Iterator[Pixels]:
        return (self[index] for index in range(self._length))

    def __enter__(self) -> Video:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._decoder.container.close()

    def _routes_to(self, wanted: int) -> Iterator[Iterator[tuple[int, av.VideoFrame]]]:
        """Ways to reach a frame, cheapest first. A seek can land too late, so there are several."""
        reach = _DECODE_RATHER_THAN_SEEK if self._stamps else self._length
        if self._position is not None and 0 < wanted - self._position <= reach:
            yield self._ahead
        for margin in (0, 32, 512):
            if self._stamps and wanted > margin:
                frames = self._from(self._stamps[wanted - margin])
                yield ((self._numbers.get(frame.pts, -1), frame) for frame in frames)
        self._reopen()
        if self._stamps:
            yield ((self._numbers.get(frame.pts, -1), frame) for frame in self._decoder.decode())
        else:
            yield self._decoder.numbered()

    def _from(self, stamp: int | None) -> Iterator[av.VideoFrame]:
        import av

        try:
            self._decoder.container.seek(stamp or 0, stream=self._decoder.stream)
        except av.FFmpegError:
            return iter(())
        # Until a keyframe has been seen, a decoder paints over what it lacks.
        return itertools.dropwhile(lambda frame: not frame.key_frame, self._decoder.decode())

    def _reopen(self) -> None:
        self.close()
        self._decoder = VideoDecoder(self._path)

    def _list_packets(self) -> tuple[list[int | None], int] | None:
        if not self._decoder.container.format.name.startswith(_INDEXED_CONTAINERS):
            return None
        stamps = [packet.pts for packet in self._decoder.packets() if not packet.is_discard]
        known = sorted({stamp for stamp in stamps if stamp is not None})
        self._reopen()
        first = next(self._decoder.decode(), None)
        # Packets at either end may not decode: those before a keyframe, and a cut-off last one.
        ending = [frame.pts or 0 for frame in self._from(known[-1])] if known else []
        if len(known) != len(stamps) or first is None or first.pts is None or not ending:
            return None
        shown: list[int | None] = [stamp for stamp in known if first.pts <= stamp <= ending[-1]]
        return shown, len(shown)

    def _list_frames(self) -> tuple[list[int | None], int]:
        """Decode it all. Timestamps are kept for seeking only if they identify the frames."""
        self._reopen()
        found = [(number, frame.pts) for number, frame in self._decoder.numbered()]
        length = found[-1][0] + 1 if found else 0
        stamps = [stamp for _, stamp in found if stamp is not None]
        usable = len(stamps) == length and all(a < b for a, b in itertools.pairwise(stamps))
        return list(stamps) if usable else [], length


def open_video(path: StrPath) -> Video:
    """Open a video file for exact access to its frames, at full size and with square pixels."""
    return Video(Path(path))
