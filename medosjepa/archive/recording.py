"""Reading a source for its training copy: whole or in excerpts, and tone-mapped if it is HDR."""

import bisect
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import takewhile

from medosjepa.archive.edits import Edits
from medosjepa.video.decoding.excerpts import decode_spans
from medosjepa.video.frames import Frame, Source
from medosjepa.video.images import ImageSequence
from medosjepa.video.reader import VideoDecoder
from medosjepa.video.viewing import Viewing


class Recording:
    """One reading of a source. Its frames keep both eyes, since masks lie on the whole picture.

    Args:
        short_side: in pixels, of the copy that the frames are for.

    Attributes:
        faults: once it is read, a video's damage, each worded to follow its name.
        hdr: once it is read, "pq" or "hlg" if it was tone-mapped.
    """

    def __init__(self, source: Source, edits: Edits, short_side: int) -> None:
        self.source = source.viewed(Viewing("plain"))
        self.edits = edits
        self._short_side = short_side
        self.faults: list[str] = []
        self.hdr: str | None = None

    @cached_property
    def layout(self) -> str:
        return self.source.viewed(Viewing(self.edits.layout, self.edits.tone)).picture.layout

    def frames(self, warn: Callable[[str], None], threads: int) -> Generator[Frame, None, None]:
        """The frames in order, with the excluded ones.

        A frame folder's damage goes to `warn`, since it names an image and a copy holds no name.
        """
        source = self.source
        if isinstance(source, ImageSequence):
            wanted = [i for i, n in enumerate(source.numbers) if self._is_wanted(n / source.fps)]
            if wanted:
                files = [source.files[index] for index in wanted]
                numbers = [source.numbers[index] for index in wanted]
                yield from replace(source, files=files, numbers=numbers).frames(warn)
            return
        with VideoDecoder(source.files[0], threads, self.edits.tone) as decoder:
            codec = decoder.track.stream.codec_context
            if codec.name == "h264" and min(codec.width, codec.height) >= 4 * self._short_side:
                # Scaling down by four averages block edges away, so deblocking is saved on the
                # frames that no other is predicted from.
                codec.options = codec.options | {"skip_loop_filter": "noref"}
            yield from self._video_frames(decoder)
            self.hdr = decoder.mapped_from

    def _video_frames(self, decoder: VideoDecoder) -> Iterator[Frame]:
        spans = self.edits.spans
        if not spans:
            return decoder.frames(self.faults.append)
        # After a seek the frames' numbers are estimates, and without an index their times are too.
        # An exclusion must not miss, so a video is read from its start if it depends on those.
        if all(decoder.track.is_indexed and not each.in_frames for each in self.edits.exclusions):
            return map(decoder.frame_of, decode_spans(decoder.track, spans))
        frames = takewhile(lambda f: f.time < spans[-1][1], decoder.frames(self.faults.append))
        return (frame for frame in frames if self._is_wanted(frame.time))

    def _is_wanted(self, time: float) -> bool:
        spans = self.edits.spans
        begun = bisect.bisect_right(spans, time, key=lambda span: span[0])
        return not spans or (begun > 0 and time < spans[begun - 1][1])
