"""One part of a training copy: cropping it, encoding it, and finding its mask and its shots."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from medosjepa.archive import detectors, store
from medosjepa.archive.edits import Box
from medosjepa.archive.field_of_view import Mask, find_field_of_view
from medosjepa.archive.shots import find_cuts
from medosjepa.archive.sketch import Sketch, colour_table, sketch_part
from medosjepa.video.frames import Pixels, Size
from medosjepa.video.writer import repeatable

# decord seeks exactly in a short closed GOP without B-frames, and decodes little to do so.
ENCODER_OPTIONS = {
    "preset": "veryfast",
    "tune": "fastdecode",
    "crf": "18",
    "x264-params": f"keyint={store.GOP_FRAMES}:scenecut=0:bframes=0:threads=1",
}
_BT601 = 6  # FFmpeg's tag for the colour matrix of OpenCV's conversion to YUV


@dataclass(frozen=True)
class KeptFrame:
    number: int
    time: float  # seconds
    pixels: Pixels  # (H, W, 3), resized and masked but not yet cropped
    continuous: bool  # no missing or blank frame lies between it and the previous kept frame


@dataclass(frozen=True)
class Part:
    table: np.ndarray  # (frames,) rows of FRAME_TABLE, with shots counted from 0 in this part
    mask: np.ndarray  # (MASK_SIZE, MASK_SIZE / 8), packed bits that are 1 on the scene
    crop: Box  # in the source's picture
    source_size: Size
    colours: np.ndarray  # rows of COLOUR_TABLE, with frames counted from 0 in this part
    sketch: Sketch
    inset: Box | None  # a picture in the picture, in the source's picture
    is_dark: bool


def write_part(
    path: Path, kept: list[KeptFrame], source_size: Size, eye: Box, hidden: Mask | None
) -> Part:
    """Crop and encode one part, and describe it.

    Args:
        eye: the part of the source's picture that the frames show.
        hidden: (H, W), True where the frames were blacked out.
    """
    view = find_field_of_view([frame.pixels for frame in kept], hidden)
    left, top, width, height = view.box
    cropped = [frame.pixels[top : top + height, left : left + width] for frame in kept]
    encode_part(path, cropped)

    continuous = np.array([frame.continuous for frame in kept[1:]], bool)
    starts_shot = find_cuts(cropped, view.mask) | ~continuous
    times = [frame.time for frame in kept]
    table = np.zeros(len(kept), store.FRAME_TABLE)
    table["number"] = [frame.number for frame in kept]
    table["time"] = times
    table["shot"] = np.concatenate([[0], np.cumsum(starts_shot)])
    table["offset"] = np.arange(len(kept))

    mask_size = (store.MASK_SIZE, store.MASK_SIZE)
    scene_fraction = cv2.resize(
        view.mask.astype(np.float32), mask_size, interpolation=cv2.INTER_AREA
    )
    full_height, full_width = kept[0].pixels.shape[:2]
    crop = Box(*np.divide(view.box, [full_width, full_height] * 2).tolist()).within(eye)
    inset = detectors.find_inset(cropped, view)
    return Part(
        table=table,
        mask=np.packbits(scene_fraction > 0.9, axis=-1),
        crop=crop,
        source_size=source_size,
        colours=colour_table(cropped, times),
        sketch=sketch_part(cropped, times, view, crop),
        inset=inset.within(crop) if inset else None,
        is_dark=detectors.is_dark(cropped),
    )


def encode_part(path: Path, frames: Sequence[Pixels]) -> None:
    """Encode (H, W, 3) uint8 RGB frames with even sides.

    `write_video` would do, but OpenCV converts to YUV several times faster than FFmpeg's scaler.
    """
    import av

    height, width = frames[0].shape[:2]
    with av.open(str(path.absolute()), "w", format="mp4") as container:
        # The true times are in the table, so the file's own rate means nothing.
        stream = container.add_stream(
            "libx264", 25, repeatable(ENCODER_OPTIONS), width=width, height=height
        )
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.colorspace = _BT601
        # x264 copies each picture that it is given, so one frame serves for all.
        planes = np.empty((height * 3 // 2, width), np.uint8)
        frame = av.VideoFrame.from_numpy_buffer(planes, "yuv420p")
        for number, pixels in enumerate(frames):
            cv2.cvtColor(pixels, cv2.COLOR_RGB2YUV_I420, planes)
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))  # drains the encoder
