"""Encoding frames as H.264 in MP4, with PyAV."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path

from medosjepa.core.storage.files import atomic_path
from medosjepa.video.drawings import DRAWN_COMMENT
from medosjepa.video.frames import Pixels

_DEFAULT_OPTIONS = {"crf": "18", "preset": "veryfast"}  # for videos that people watch
_TIME_BASE = Fraction(1, 90_000)  # seconds a unit of pts, where frames bring their own times
_BT709 = 1  # FFmpeg's tag for that colour matrix, and for its primaries and transfer function
_LIMITED_RANGE = 1  # FFmpeg's AVCOL_RANGE_MPEG


def repeatable(options: Mapping[str, str]) -> dict[str, str]:
    """The libx264 options, with the setting that makes encoding deterministic.

    Without it, x264's AVX-512 code gives different bytes from run to run, and the weights that are
    trained on those videos differ too.
    """
    x264_params = ":".join(filter(None, [options.get("x264-params"), "cpu-independent=1"]))
    return {**options, "x264-params": x264_params}


def write_video(
    path: Path,
    frames: Iterable[Pixels],
    fps: float,
    options: Mapping[str, str] = _DEFAULT_OPTIONS,
    comment: str | None = None,
    times: Iterator[float] | None = None,
) -> None:
    """Encode frames into an MP4, one at a time, in BT.709.

    Args:
        frames: at least one, each (H, W, 3) uint8 RGB, all of one size. H.264 in 4:2:0 needs even
            sides, so an odd last row or column is dropped.
        fps: the nominal frame rate. Without `times`, the frames are evenly spaced at this rate.
        options: FFmpeg's options for libx264.
        comment: text for the container's metadata.
        times: the time of each frame, in seconds. Each is read only after its frame.
    """
    import av
    from av.video.reformatter import Colorspace, VideoReformatter

    to_yuv = VideoReformatter()
    remaining = iter(frames)
    first = next(remaining)
    height = first.shape[0] // 2 * 2
    width = first.shape[1] // 2 * 2
    with av.open(str(path.absolute()), "w", format="mp4") as container:
        if comment:
            container.metadata["comment"] = comment
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream(
            "libx264", rate, repeatable(options), width=width, height=height, pix_fmt="yuv420p"
        )
        assert isinstance(stream, av.VideoStream)
        # Where a tag is missing, players guess, each in its own way.
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = _LIMITED_RANGE
        if times is not None:
            codec.time_base = _TIME_BASE
        pts = -1
        for pixels in itertools.chain([first], remaining):
            frame = av.VideoFrame.from_ndarray(pixels[:height, :width], format="rgb24")
            if times is not None:
                pts = max(round(next(times) / _TIME_BASE), pts + 1)  # the pts must increase
                frame.pts = pts
                frame.time_base = _TIME_BASE
            yuv = to_yuv.reformat(
                frame, format="yuv420p", dst_colorspace=Colorspace.ITU709, threads=1
            )
            container.mux(stream.encode(yuv))
        container.mux(stream.encode(None))  # drains the encoder


def write_drawn_video(path: Path, timed: Iterable[tuple[float, Pixels]], fps: float) -> None:
    """Write a visualisation atomically, with the frame times of its source.

    The file is marked as drawn by medosjepa, so it is never footage, and a result may replace it.

    Args:
        timed: for each frame, its time in seconds and its (H, W, 3) uint8 RGB pixels.
    """
    # A queue splits the times from the pixels. itertools.tee would keep dozens of frames alive.
    times: deque[float] = deque()

    def frames() -> Iterator[Pixels]:
        for time, pixels in timed:
            times.append(time)
            yield pixels

    with atomic_path(path) as partial:
        write_video(partial, frames(), fps, comment=DRAWN_COMMENT, times=iter(times.popleft, None))
