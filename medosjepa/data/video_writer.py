"""Writing H.264 with PyAV."""

import itertools
from collections.abc import Iterable, Mapping
from fractions import Fraction
from pathlib import Path

from medosjepa.data.frames import Pixels

_FOR_WATCHING = {"crf": "18", "preset": "veryfast"}
_BT601 = 6  # FFmpeg's tag for the matrix that it converts with by default


def write_video(
    path: Path, frames: Iterable[Pixels], fps: float, options: Mapping[str, str] = _FOR_WATCHING
) -> None:
    """Stream frames of one size into an MP4. H.264 needs even sides: an odd edge is dropped."""
    import av

    remaining = iter(frames)
    first = next(remaining)
    height, width = (side - side % 2 for side in first.shape[:2])
    with av.open(str(path.absolute()), "w", format="mp4") as container:
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate=rate, options=dict(options))
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        stream.codec_context.colorspace = _BT601
        for pixels in itertools.chain([first], remaining):
            frame = av.VideoFrame.from_ndarray(pixels[:height, :width], format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
