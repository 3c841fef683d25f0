"""A contact sheet: thumbnails in a grid, each over a caption in any European alphabet."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from medosjepa.core.text import printable
from medosjepa.video.fonts import caption_font
from medosjepa.video.frames import Pixels

_COLUMNS = 4
_THUMBNAIL = (320, 200)  # width and height, in pixels, into which a frame is fitted
_MARGIN = 8  # pixels
_LINE = 18  # pixels from one line of a caption to the next


class Tile(NamedTuple):
    thumbnail: Image.Image | None  # None if the frame could not be read
    caption: str
    name: str  # a second line, which loses its start if it is too long


def thumbnail(pixels: Pixels) -> Image.Image:
    """An (H, W, 3) frame, fitted whole into a tile."""
    height, width = pixels.shape[:2]
    scale = min(_THUMBNAIL[0] / width, _THUMBNAIL[1] / height)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def contact_sheet(tiles: Sequence[Tile]) -> Pixels:
    """The tiles in rows from the top left, as (H, W, 3) uint8."""
    font = caption_font(13)
    width, height = _THUMBNAIL
    cell_width = width + _MARGIN
    cell_height = height + 2 * _LINE + 2 * _MARGIN
    columns = min(len(tiles), _COLUMNS)
    size = _MARGIN + columns * cell_width, _MARGIN + math.ceil(len(tiles) / columns) * cell_height
    sheet = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(sheet)
    for index, tile in enumerate(tiles):
        left = _MARGIN + index % columns * cell_width
        top = _MARGIN + index // columns * cell_height
        draw.rectangle((left, top, left + width - 1, top + height - 1), "#222")
        if image := tile.thumbnail:
            sheet.paste(
                image, (left + (width - image.width) // 2, top + (height - image.height) // 2)
            )
        else:
            draw.text((left + width / 2, top + height / 2), "not readable here", "#bbb", font, "mm")
        name = printable(tile.name)[-200:]
        while font.getlength(name) > width:
            name = f"…{name[2:]}"
        draw.text((left, top + height + 3), tile.caption, "black", font)
        draw.text((left, top + height + 3 + _LINE), name, "#555", font)
    return np.asarray(sheet)
