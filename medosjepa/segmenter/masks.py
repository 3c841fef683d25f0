"""Masks of pictures, and of videos, whose masks are steadied along the optical flow.

In a video the ViT sees only key frames. Between them the classes' probabilities are carried along
the flow, and at each they are averaged with the new ones, which stops flicker. A frame that the
flow does not explain is a key frame too, so a cut or a quick instrument is judged afresh.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from medosjepa.compute.ops import warp
from medosjepa.compute.runtime import run_in_batches
from medosjepa.segmenter.model import STRIDE, Segmenter, likeliest
from medosjepa.video.frames import Pixels, Size, resize_pixels
from medosjepa.video.tensors import to_tensor

MAX_GAP = 0.25  # seconds between two frames, beyond which each is judged alone
_KEY_INTERVAL = 0.15  # seconds
_MAX_ERROR = 12  # of 255, in a pixel's colour after warping, for the flow to be trusted there
_MAX_UNEXPLAINED = 0.02  # of the picture, in a frame that is not a key frame
_MEMORY = 0.5  # the carried probabilities' share at a key frame


class Still(NamedTuple):
    """A frame to segment."""

    pixels: Pixels  # (h, w, 3), at any size
    size: Size  # (width, height) of its mask
    time: float = math.nan  # in seconds, if it is from a video


class Link(NamedTuple):
    """How a frame follows from the one before it, at the decoder's resolution."""

    flow: np.ndarray  # (h, w, 2), back to that frame, in these pixels
    is_trusted: np.ndarray  # (h, w) bool


class Judged(NamedTuple):
    still: Still  # at the segmenter's size
    chances: Tensor  # (1, classes, h, w), the probabilities, with their outlines on edges
    link: Link | None  # None unless the frame before is recent


class Planned(NamedTuple):
    still: Still  # at the segmenter's size
    link: Link | None
    is_key: bool


def masks_of(segmenter: Segmenter, pictures: Iterable[Pixels]) -> Iterator[np.ndarray]:
    """Each picture's class indices, (H, W) uint8, judged alone."""
    return steady_masks(
        segmenter, (Still(each, (each.shape[1], each.shape[0])) for each in pictures)
    )


def steady_masks(segmenter: Segmenter, stills: Iterable[Still]) -> Iterator[np.ndarray]:
    """The class indices of frames in their order, each (H, W) uint8. None needs a later frame."""
    for still, chances, _ in steady_chances(segmenter, stills):
        # Enlarging costs the most on large frames, and most classes are absent from a frame.
        present = likeliest(chances, chances.shape[2:]).unique()
        indices = present.byte()[likeliest(chances[:, present], still.size[::-1])]
        yield indices[0].cpu().numpy()


def steady_chances(segmenter: Segmenter, stills: Iterable[Still]) -> Iterator[Judged]:
    """Each frame with its classes' probabilities."""
    device = segmenter.device
    carried = torch.empty(0)

    def answer(batch: list[Planned]) -> list[Judged]:
        nonlocal carried
        images = to_tensor([each.still.pixels for each in batch], device)
        keys = images[[index for index, each in enumerate(batch) if each.is_key]]
        judged = iter(segmenter.chances(keys).split(1) if len(keys) else ())
        answers = []
        for (still, link, is_key), image in zip(batch, images.split(1), strict=True):
            if link is None:
                carried = next(judged)
            else:
                carried = warp(
                    carried, torch.from_numpy(link.flow).to(device).permute(2, 0, 1)[None]
                )
                if is_key:
                    memory = _MEMORY * torch.from_numpy(link.is_trusted).to(device)
                    carried = torch.lerp(next(judged), carried, memory)
            answers.append(Judged(still, segmenter.sharpened(image, carried), link))
        return answers

    for answers in run_in_batches(answer, planned(stills, segmenter.size), device, "auto"):
        yield from answers


def planned(stills: Iterable[Still], size: tuple[int, int]) -> Iterator[Planned]:
    """The frames at `size`, (H, W), each with its link to the one before, if that is recent."""
    height, width = size
    # The model's own flow would cost several times as much as the ViT that it saves.
    dis = cv2.DISOpticalFlow.create(cv2.DISOpticalFlow_PRESET_FAST)
    dis.setFinestScale(1)
    before = np.empty(0, np.uint8)
    last_time = key_time = math.nan
    for still in stills:
        still = still._replace(pixels=resize_pixels(still.pixels, (width, height)))
        small = resize_pixels(still.pixels, (max(width // 2, 32), max(height // 2, 32)))
        link = None
        if 0 < still.time - last_time <= MAX_GAP + 1e-3:
            link = _link(dis, small, before, (-(-width // STRIDE), -(-height // STRIDE)))
        is_key = (
            link is None
            or still.time - key_time >= _KEY_INTERVAL
            or 1 - link.is_trusted.mean() > _MAX_UNEXPLAINED
        )
        yield Planned(still, link, is_key)
        before, last_time = small, still.time
        key_time = still.time if is_key else key_time


def _link(dis: cv2.DISOpticalFlow, frame: Pixels, before: Pixels, size: Size) -> Link:
    greys = [cv2.cvtColor(each, cv2.COLOR_RGB2GRAY) for each in (frame, before)]
    flow = dis.calc(greys[0], greys[1], None)  # type: ignore[call-overload]
    mode = cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP
    warped = cv2.remap(before, flow, None, mode, borderMode=cv2.BORDER_REPLICATE)
    errors = cv2.cvtColor(cv2.absdiff(frame, warped), cv2.COLOR_RGB2GRAY)
    flow, errors = (cv2.resize(each, size, interpolation=cv2.INTER_AREA) for each in (flow, errors))
    return Link(flow * np.divide(size, frame.shape[1::-1], dtype=np.float32), errors < _MAX_ERROR)
