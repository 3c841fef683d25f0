"""The report's view of a segmentation probe: predicted masks beside the true ones."""

from collections.abc import Mapping

import cv2
import numpy as np

from medosjepa.datasets.segmentation import UNKNOWN, MaskDataset
from medosjepa.reporting.charts import class_colours
from medosjepa.reporting.page import Page
from medosjepa.video.frames import Pixels, resize_pixels
from medosjepa.video.images import read_image

_LONG_SIDE = 336  # pixels of a picture, twice as many as the page shows
_OPACITY = 0.7  # of a mask over its image
_UNKNOWN_COLOUR = "#ffffff"


def add_mask_examples(
    page: Page, data: MaskDataset, predictions: Mapping[str, Mapping[int, np.ndarray]]
) -> None:
    """Adds a row for each example: the image, its mask, and each model's prediction.

    Args:
        page: The report.
        data: The images and masks.
        predictions: By the model's name and then the image's index, (H, W) class indices.
    """
    page.section(
        "Predictions",
        "Test images at even steps through the test set, with masks at the size that is scored.",
    )
    are_colours = data.classes[0].startswith("#")
    colours = data.classes if are_colours else class_colours(len(data.classes))
    legend = dict(zip(data.classes, colours, strict=True))
    page.key(legend | {"unknown (white)": _UNKNOWN_COLOUR} if UNKNOWN in data.masks else legend)
    palette = np.full((UNKNOWN + 1, 3), _rgb(_UNKNOWN_COLOUR), np.uint8)
    palette[: len(colours)] = [_rgb(colour) for colour in colours]
    for row in sorted(next(iter(predictions.values()))):
        image = _thumbnail(read_image(data.images[row]))
        masks = [(data.masks[row], "truth")]
        masks += [(examples[row], name) for name, examples in predictions.items()]
        overlays = [(_overlay(image, palette[mask]), caption) for mask, caption in masks]
        page.frames([(image, data.images[row].name), *overlays])


def _rgb(colour: str) -> list[int]:
    return list(bytes.fromhex(colour.removeprefix("#")))


def _thumbnail(image: Pixels) -> Pixels:
    height, width = (
        max(round(side * _LONG_SIDE / max(image.shape[:2])), 1) for side in image.shape[:2]
    )
    return resize_pixels(image, (width, height))


def _overlay(image: Pixels, colours: Pixels) -> Pixels:
    stretched = cv2.resize(colours, image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    return np.asarray(cv2.addWeighted(stretched, _OPACITY, image, 1 - _OPACITY, 0))
