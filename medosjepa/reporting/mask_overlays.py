"""Drawing masks over their pictures, for overlays and reports."""

import colorsys
import re
from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from medosjepa.core.model_card import has_background
from medosjepa.reporting.page import Page
from medosjepa.video.frames import Pixels, resize_pixels

_OPACITY = 0.45
_LONG_SIDE = 336  # pixels of a thumbnail, twice as many as a page shows
_FIRST_HUE = 0.42  # a green, which no tissue has
_HUE_STEP = 0.236  # it spreads any number of hues evenly, as the golden ratio does


class MaskPainter:
    """Colours the classes with these names. Any other index is unknown, and white."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._first = 1 if has_background(classes) else 0
        self.legend = {name: _colour(name, n) for n, name in enumerate(classes[self._first :])}
        self._palette = np.full((256, 1, 3), 255, np.uint8)
        for index, colour in enumerate(self.legend.values(), self._first):
            self._palette[index] = list(bytes.fromhex(colour[1:]))

    def overlay(self, pixels: Pixels, indices: np.ndarray) -> Pixels:
        """The (H, W, 3) picture, tinted by uint8 class indices of any size, with solid outlines."""
        indices = cv2.resize(indices, pixels.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        colours = cv2.applyColorMap(indices, self._palette)
        painted = cv2.addWeighted(colours, _OPACITY, pixels, 1 - _OPACITY, 0)
        outlines = cv2.morphologyEx(indices, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
        cv2.copyTo(colours, outlines, painted)
        return np.asarray(cv2.copyTo(pixels, (indices < self._first).view(np.uint8), painted))

    def add_key(self, page: Page, with_unknown: bool = False) -> None:
        page.key(self.legend | {"unknown (white)": "#ffffff"} if with_unknown else self.legend)

    def add_row(
        self, page: Page, picture: Pixels, caption: str, masks: Iterable[tuple[np.ndarray, str]]
    ) -> None:
        """Adds a picture, and then each of its masks with its caption."""
        small = thumbnail(picture)
        page.frames(
            [(small, caption), *((self.overlay(small, mask), text) for mask, text in masks)]
        )


def thumbnail(picture: Pixels) -> Pixels:
    scale = _LONG_SIDE / max(picture.shape[:2])
    height, width = (max(round(side * scale), 1) for side in picture.shape[:2])
    return resize_pixels(picture, (width, height))


def _colour(name: str, number: int) -> str:
    """A class's colour as #rrggbb. One that is named by its colour keeps that."""
    if re.fullmatch("#[0-9a-f]{6}", name):
        return name
    rgb = colorsys.hsv_to_rgb((_FIRST_HUE + number * _HUE_STEP) % 1, 1 - number // 4 % 2 / 2, 1)
    return "#" + bytes(round(255 * channel) for channel in rgb).hex()
