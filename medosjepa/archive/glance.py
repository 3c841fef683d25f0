"""Naming stereo and HDR recordings, for the commands that take a picture as it is."""

from collections.abc import Callable
from contextlib import suppress

from medosjepa.archive.layouts import guess_layout
from medosjepa.archive.transcode import copy_size
from medosjepa.video.frames import Pixels, Source, UnreadableSource, resize_pixels
from medosjepa.video.images import ImageSequence, read_image
from medosjepa.video.reader import VideoDecoder
from medosjepa.video.seeking import keyframe_before
from medosjepa.video.tone_mapping import HDR_TRANSFERS

_PLACES = (0.25, 0.5, 0.75)  # of the frames that are looked at, as shares of the length


def warn_unless_plain(source: Source, warn: Callable[[str], None]) -> None:
    """Warn if a video is marked as HDR, or if three of its frames look like stereo."""
    with suppress(UnreadableSource):  # the command's own reading reports that
        pictures, hdr = _glance(source)
        if hdr:
            warn(
                f"{source.name} is HDR ({hdr.upper()}), and the model sees it without tone "
                "mapping, which only pretraining's copies get. Convert it to standard range."
            )
        if pictures and (layout := guess_layout(pictures)) != "plain":
            warn(
                f"{source.name} looks like {layout} stereo, and the model sees both eyes, though "
                "pretraining's copies have one. If it is stereo, crop it to the left eye."
            )


def _glance(source: Source) -> tuple[list[Pixels], str | None]:
    """A few frames at a copy's size, and the kind of HDR, if any."""
    if isinstance(source, ImageSequence):
        count = len(source.files)
        images = [read_image(source.files[int(place * count)]) for place in _PLACES if count > 1]
        sized = [(image, copy_size((image.shape[1], image.shape[0]))) for image in images]
        return [resize_pixels(image, size) for image, size in sized if min(size)], None
    with VideoDecoder(source.files[0]) as decoder:
        seconds = decoder.track.declared_seconds() or 0
        frames = filter(None, (keyframe_before(decoder, place * seconds) for place in _PLACES))
        pictures = [frame.pixels(size) for frame in frames if min(size := copy_size(frame.size))]
        return pictures, HDR_TRANSFERS.get(decoder.track.stream.codec_context.color_trc)
