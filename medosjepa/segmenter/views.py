"""What a segmenter trains on: augmented views of pictures and their masks.

Under a frozen ViT the tokens are most of a view's cost. So each step makes only a few new views,
and draws its batch from the latest few hundred.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from medosjepa.compute.augment import colour_jitter
from medosjepa.compute.distributed import SINGLE_PROCESS, DistContext
from medosjepa.compute.ops import inside_image, pixel_grid, sample_at
from medosjepa.compute.rng import BatchRNG
from medosjepa.segmenter.model import STRIDE, Segmenter
from medosjepa.synthetic.drawn_instruments import draw_decoy, draw_instrument
from medosjepa.video.frames import Pixels
from medosjepa.video.tensors import to_tensor

_CHUNK = 8  # views that are made together
_POOL_CHUNKS = 32
_FIRST_CHUNKS = 4  # in the pool at step 0
_USES = 8  # of a view whose tokens are kept, on average
_DRAWN_SHARE = 0.75  # of the views
_DECOY_SHARE = 0.3
_JITTER = 0.35

# A picture, (H, W, 3), and its class indices, (H, W), both at the segmenter's size. An index past
# the last class is unknown.
Example = tuple[Pixels, np.ndarray]


class MaskBatch(NamedTuple):
    images: Tensor  # (B, 3, H, W), RGB in [0, 1]
    shares: Tensor  # (B, classes, H / STRIDE, W / STRIDE): what each class covers of that pixel
    tokens: Tensor | None  # None if the ViT trains too
    noise: Tensor  # (B, channels, 1, 1), for dropout


@dataclass(frozen=True)
class Views:
    """The batches of a run. Each depends only on the seed and its step, so a run can resume."""

    segmenter: Segmenter
    example: Callable[[int], Example]  # by its index
    examples: int  # how many there are
    seed: int
    bfloat16: bool
    is_frozen: bool = True  # whether the ViT is
    # Whether the classes are background and instrument. A user's own may tell left from right, or
    # lack instruments, so their views are not flipped and get nothing drawn on them.
    of_instruments: bool = False

    def batches(
        self, batch_size: int, first_step: int = 0, dist_ctx: DistContext = SINGLE_PROCESS
    ) -> Iterator[MaskBatch]:
        """This rank's part of each batch. Every rank makes the whole pool."""
        new_a_step = batch_size / (_USES if self.is_frozen else 1) / _CHUNK
        device = self.segmenter.device
        pool: dict[int, list[Tensor]] = {}
        for step in range(first_step, 2**62):
            end = _FIRST_CHUNKS + int(step * new_a_step)
            numbers = range(max(end - _POOL_CHUNKS, 0), end)
            pool = {number: pool.get(number) or self.chunk(number) for number in numbers}
            rng = np.random.default_rng([self.seed, step, 1])
            drawn = rng.integers(numbers.start * _CHUNK, end * _CHUNK, batch_size)
            views = [divmod(each, _CHUNK) for each in drawn[dist_ctx.local_slice(batch_size)]]
            pixels, shares, *tokens = (
                torch.stack([pool[number][part][row] for number, row in views])
                for part in range(len(pool[numbers.start]))
            )
            batch_rng = BatchRNG(device, self.seed, step, 2, dist_ctx=dist_ctx)
            noise = batch_rng.uniform(0, 1, len(views), *self.segmenter.mask_decoder.mean.shape)
            kept = tokens[0].permute(0, 3, 1, 2) if tokens else None
            yield MaskBatch(pixels / 255, shares.float(), kept, noise)

    @torch.no_grad()
    def chunk(self, number: int) -> list[Tensor]:
        """Views as uint8 images, their classes' shares, and any tokens with the channels last."""
        device = self.segmenter.device
        pictures, masks = zip(*map(self.example, self._indices(number)), strict=True)
        batch_rng = BatchRNG(device, self.seed, number, 3)
        images = to_tensor(pictures, device)
        places = self._crops(batch_rng)
        inside = inside_image(places, *self.segmenter.size)
        images = sample_at(images, places) * inside
        indices = sample_at(
            torch.from_numpy(np.stack(masks)).to(device)[:, None], places, "nearest"
        )
        classes = torch.arange(len(self.segmenter.classes.names), device=device)
        shares = (indices == classes[:, None, None]) * inside
        if self.of_instruments:
            decoy_rng = BatchRNG(device, self.seed, number, 5)
            colours, opacity = draw_decoy(decoy_rng, images)
            # It lies behind the real instruments.
            opacity = opacity * shares[:, :1] * decoy_rng.bernoulli(_DECOY_SHARE, _CHUNK, 1, 1, 1)
            images = torch.lerp(images, colours, opacity)
            colours, opacity = draw_instrument(batch_rng, images)
            opacity = opacity * batch_rng.bernoulli(_DRAWN_SHARE, _CHUNK, 1, 1, 1)
            images = torch.lerp(images, colours, opacity)
            instrument = torch.maximum(shares[:, 1:], opacity)
            shares = torch.cat([1 - instrument, instrument], 1)
        images = _relit(batch_rng, images)
        parts = [(255 * images).round().byte(), F.avg_pool2d(shares, STRIDE, ceil_mode=True).half()]
        if self.is_frozen:
            parts.append(frozen_tokens(self.segmenter, images, self.bfloat16).permute(0, 2, 3, 1))
        return parts

    def _indices(self, number: int) -> list[int]:
        """A chunk's examples. All come once before any comes again."""
        places = (divmod(number * _CHUNK + row, self.examples) for row in range(_CHUNK))
        return [
            int(np.random.default_rng([self.seed, epoch, 4]).permutation(self.examples)[place])
            for epoch, place in places
        ]

    def _crops(self, batch_rng: BatchRNG) -> Tensor:
        """Where each pixel of the views lies in its picture, (B, 2, H, W). Some lie outside it."""
        height, width = self.segmenter.size
        zoom = batch_rng.log_uniform(0.6, 1.25, _CHUNK, 1, 1, 1)
        # Training copies are cut to the scope's circle and stretched, and users' frames are not.
        stretch = batch_rng.log_uniform(0.9, 1.5 if self.of_instruments else 1.1, _CHUNK, 1, 1, 1)
        scale = torch.cat([zoom * stretch, zoom], 1)
        grid = pixel_grid(height, width, batch_rng.device)
        centre = grid[..., -1:, -1:] / 2
        shift = batch_rng.uniform(-1, 1, _CHUNK, 2, 1, 1) * (1 - scale) * centre
        if self.of_instruments:
            scale = scale * batch_rng.sign(_CHUNK, 2, 1, 1)
        return centre + shift + (grid - centre) * scale


@torch.no_grad()
def frozen_tokens(segmenter: Segmenter, images: Tensor, bfloat16: bool) -> Tensor:
    """`Segmenter.tokens` without gradients, in the precision at which they are kept."""
    with torch.autocast(images.device.type, torch.bfloat16, enabled=bfloat16):
        return segmenter.tokens(images).to(torch.bfloat16 if bfloat16 else torch.float32)


def _relit(batch_rng: BatchRNG, images: Tensor) -> Tensor:
    """The images as another camera gives them: its colours, its gamma and its black level."""
    count = len(images)
    gamma = batch_rng.log_uniform(0.7, 1.3, count, 1, 1, 1)
    black = batch_rng.uniform(-0.1, 0.1, count, 1, 1, 1).clamp(min=0)
    return black + (1 - black) * colour_jitter(batch_rng, images, _JITTER) ** gamma
