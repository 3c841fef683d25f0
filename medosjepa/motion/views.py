"""Visualisations of one pair's flow: colour coding, arrows, the warped image and occlusion."""

import itertools
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from medosjepa.compute.ops import inside_image, pixel_grid, sample_at
from medosjepa.core.indices import row_strips
from medosjepa.mcjepa.flow.losses import returns_to_start
from medosjepa.motion.colour_wheel import colour_scale, flow_colours
from medosjepa.motion.files import FlowField
from medosjepa.video.frames import Pixels
from medosjepa.video.tensors import to_array, to_pixels, to_tensor

_ARROWS_PER_SIDE = 32  # along the image's longer side
_MIN_ARROW_SPACING = 12  # pixels
_ARROW_COLOUR = (90, 255, 90)  # RGB; green stands out against tissue
_SUBPIXEL_BITS = 4  # fractional bits of the fixed-point coordinates that OpenCV draws with
_MIN_LEGEND_SIDE = 120  # pixels


class FlowViews(NamedTuple):
    """The images that `flow --views` writes, in RGB uint8."""

    colours: Pixels  # the colour-coded flow, widened by its legend
    arrows: Pixels  # (H, W, 3), arrows over the first image
    warped: Pixels  # (H, W, 3), the second image warped onto the first
    occlusion: Pixels  # (H, W, 3), white where a pixel is occluded or leaves the image

    @classmethod
    def paths(cls, folder: Path) -> list[Path]:
        """The file of each view, in order."""
        return [folder / f"{name}.png" for name in cls._fields]


def draw_views(first: Pixels, second: Pixels, forward: Tensor, backward: Tensor) -> FlowViews:
    """Draw the four views of a pair's flow.

    Args:
        first: (H, W, 3), the first image, RGB uint8.
        second: (H, W, 3), the second image.
        forward: (1, 2, H, W), the flow from the first to the second, in pixels, on the CPU.
        backward: (1, 2, H, W), the flow the other way, which the occlusion test needs.
    """
    flow = to_array(forward)[0]
    height, width = flow.shape[:2]
    second_image = to_tensor([second], torch.device("cpu"))
    warped = np.empty_like(first)
    occlusion = np.empty_like(first)
    for rows in row_strips(height, width):
        strip = forward[:, :, rows]
        positions = pixel_grid(strip.shape[2], width, strip.device)
        positions[:, 1] += rows.start
        positions += strip
        in_bounds = inside_image(positions, height, width)
        occluded = 1 - in_bounds * returns_to_start(strip, sample_at(backward, positions))
        warped[rows] = to_pixels(in_bounds * sample_at(second_image, positions))[0]
        occlusion[rows] = to_pixels(occluded)[0]
    del second_image
    return FlowViews(_with_legend(flow), _with_arrows(first, flow), warped, occlusion)


def _with_legend(flow: FlowField) -> Pixels:
    """The colour-coded flow, with the wheel and its scale beside it, where they hide nothing."""
    scale = colour_scale(flow)
    height, width = flow.shape[:2]
    side = max(height // 4, _MIN_LEGEND_SIDE)
    axis = np.linspace(-1.2, 1.2, side, dtype=np.float32)
    vectors = np.stack(np.meshgrid(axis, axis), -1)
    on_wheel = np.linalg.norm(vectors, axis=-1, keepdims=True) <= 1
    canvas = np.full((max(height, side * 5 // 4), width + side, 3), 255, np.uint8)
    canvas[:height, :width] = flow_colours(flow, scale)
    canvas[:side, width:] = flow_colours(vectors * on_wheel, 1)
    origin = (width + side // 12, side * 9 // 8)
    font = cv2.FONT_HERSHEY_SIMPLEX
    cv2.putText(canvas, f"rim {scale:.1f} px", origin, font, side / 280, (0, 0, 0), 1, cv2.LINE_AA)
    return canvas


def _with_arrows(image: Pixels, flow: FlowField) -> Pixels:
    """The image under a grid of arrows of true length, so each ends where its pixel went."""
    canvas = image.copy()
    height, width = flow.shape[:2]
    spacing = max(max(height, width) // _ARROWS_PER_SIDE, _MIN_ARROW_SPACING)
    thickness = max(spacing // 24, 1)
    unit = 1 << _SUBPIXEL_BITS
    columns = range(spacing // 2, width, spacing)
    rows = range(spacing // 2, height, spacing)
    for x, y in itertools.product(columns, rows):
        dx, dy = flow[y, x].tolist()
        tail = (x * unit, y * unit)
        head = (round((x + dx) * unit), round((y + dy) * unit))
        tip_fraction = min(0.4, 0.25 * spacing / max(float(np.hypot(dx, dy)), 1))
        cv2.arrowedLine(
            canvas, tail, head, _ARROW_COLOUR, thickness, cv2.LINE_AA, _SUBPIXEL_BITS, tip_fraction
        )
    return canvas
