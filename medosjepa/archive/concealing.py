"""Blacking out what a user has hidden of a video, in the pictures that other commands store."""

from collections.abc import Callable

import numpy as np

from medosjepa.archive.hidden import Hidden, Record, users_records
from medosjepa.video.fingerprint import fingerprint
from medosjepa.video.frames import Pixels, Source
from medosjepa.video.images import ImageSequence
from medosjepa.video.stereo import with_both_eyes

Conceal = Callable[[Pixels, float, int | None], Pixels]


def redaction_of(source: Source) -> str:
    """A hash of what the user has masked or excluded of a video, or "" for nothing."""
    record = users_records().read().get(fingerprint(source))
    return record.hidden.redaction if record else ""


def concealer(source: Source, note: Callable[[str], None]) -> Conceal:
    """A function of a frame's pixels, its time in seconds, and its number if that is known.

    The pixels are (H, W, 3), at any size. They come back with the masks black, or all black if the
    frame is excluded.
    """
    records = users_records().read()
    hidden = records.get(fingerprint(source), Record()).hidden if records else Hidden()
    if not hidden:
        return lambda pixels, time, number: pixels
    note(f"What you have masked or excluded of {source.name} is drawn black.")
    rate = source.frame_rate()
    exclusions = hidden.at_rate(rate if isinstance(source, ImageSequence) else None).exclusions
    layout = source.picture.layout

    def conceal(pixels: Pixels, time: float, number: int | None) -> Pixels:
        # Without a number, no stretch in frames can be ruled out.
        unsure = number is None and any(each.in_frames for each in exclusions)
        if unsure or any(each.holds(number or 0, time) for each in exclusions):
            return np.zeros_like(pixels)
        pixels = pixels.copy()
        # A mask lies on the whole picture, which starts with the eye that is shown.
        size = with_both_eyes((pixels.shape[1], pixels.shape[0]), layout)
        for box in hidden.masks:
            pixels[box.covered(size)] = 0
        return pixels

    return conceal
