"""The content batch's frames: a long shuffle buffer, from which each draw is framed anew.

A small ViT that meets the same few frames, always framed alike, learns those frames. With
`--teacher` the buffer also keeps the teacher's tokens. A large teacher costs many times a small
student, so it sees one frame of each clip, once, and its tokens are reframed with that frame.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from medosjepa.compute.ops import inside_image, pixel_grid, resize, sample_at
from medosjepa.compute.rng import BatchRNG
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.pretraining.data.shuffle_buffer import (
    Clips,
    FramePairs,
    ShuffleBuffer,
    shrunk_frames,
)
from medosjepa.pretraining.data.views import Scenes, own_motion_side

# From (B, 3, S, S) uint8 frames to the teacher's (B, width, h, w) patch tokens.
Teach = Callable[[Tensor], Tensor]

_KEPT_SCALE = 1.25  # of the kept frames over the student's images, so that crops stay sharp
# A view may be wider than its frame, and is black there. Training copies are cut to the scope's
# circle, but the frames that a model is later given have black bars at their sides. They seldom
# have any above and below, so the height exceeds the frame's by only this share of the range.
_TALLER_SHARE = 0.25


class ContentFrames(ShuffleBuffer):
    """A shuffle buffer of clips at about the model's size. Drawing may start before it is full."""

    def __init__(
        self,
        like: Clips,
        capacity: int,
        num_shards: int,
        config: PretrainConfig,
        teach: Teach | None = None,
    ) -> None:
        self._config = config
        self._teach = teach
        self._side = _kept_side(like.frames, config)
        super().__init__(self._shrunk(like), capacity, self._side, num_shards)
        self._is_filled = torch.zeros_like(self._clips.full_rate)
        self._tokens: Tensor | None = None

    def put(self, number: int, clips: Clips) -> None:
        super().put(number, self._shrunk(clips))
        self._store(self._is_filled, number, torch.ones_like(clips.full_rate))
        if self._teach is None:
            return
        tokens = self._teach(clips.frames[:, 0])
        if self._tokens is None:
            shape = len(self._is_filled), *tokens.shape[1:]
            self._tokens = tokens.new_zeros(shape, dtype=torch.float16)
        self._store(self._tokens, number, tokens)

    def draw(self, batch_rng: BatchRNG, count: int) -> Scenes:
        """One reframed frame from each of `count` clips. Slow footage has a mask of zeros."""
        slots = self._random_slots(batch_rng, count, preferred=self._is_filled)
        usable = (self._clips.pairs > 0) & self._clips.full_rate
        frames, masks = self._random_pairs(batch_rng, slots, usable)
        framings = _random_framings(batch_rng, count, self._config.data.reframing)
        size = self._config.model.image_size
        images = _reframed(frames[:, 0] / 255, framings, size)
        # Own motion needs few pixels, and reframing them costs less than reframing the frames.
        side = own_motion_side(self._config)
        kept_side = round(side * self._side / size)
        small = shrunk_frames(frames, kept_side).flatten(1, 2) / 255
        stacked = torch.cat([small, resize(masks, [kept_side] * 2)], 1)
        first, second, masks = _reframed(stacked, framings, side).split(3, 1)
        pairs = FramePairs(first, second, (masks > 0.9).float())
        if self._tokens is None:
            return Scenes(images, pairs)
        tokens = self._tokens[slots].float()
        grid_side = max(size // self._config.model.patch_size, tokens.shape[-1])
        # The teacher has not seen what lies outside the frame, so that gets its mean token.
        mean = tokens.mean((2, 3), keepdim=True)
        return Scenes(images, pairs, _reframed(tokens - mean, framings, grid_side) + mean)

    def _shrunk(self, clips: Clips) -> Clips:
        """`clips` at the kept size. With a teacher, only the first pair of each is of use."""
        frames = clips.frames[:, :2] if self._teach else clips.frames
        masks = resize(clips.masks.float(), [self._side] * 2) > 0.9
        pairs = clips.pairs.clamp(max=frames.shape[1] - 1)
        return Clips(shrunk_frames(frames, self._side), masks.byte(), pairs, clips.full_rate)


def _kept_side(frames: Tensor, config: PretrainConfig) -> int:
    scale = _KEPT_SCALE if config.data.reframing else 1
    return min(round(scale * config.model.image_size), frames.shape[-1])


def _random_framings(batch_rng: BatchRNG, count: int, strength: float) -> Tensor:
    """(count, 2, 3) affine maps from a view to its frame, in both of which x and y span -1 to 1.

    Args:
        strength: the most by which a view's sides differ from the frame's, as a fraction, and the
            most by which it is turned, in radians.
    """
    width = batch_rng.uniform(1 - strength, 1 + strength, count)
    height = batch_rng.uniform(1 - strength, 1 + _TALLER_SHARE * strength, count)
    x, y = (batch_rng.uniform(-1, 1, count) * (1 - side) for side in (width, height))
    angle = batch_rng.uniform(-strength, strength, count)
    width = width * batch_rng.sign(count)  # mirrored only sideways: a scope is held upright
    cos, sin = angle.cos(), angle.sin()
    rows = [width * cos, -height * sin, x, width * sin, height * cos, y]
    return torch.stack(rows, 1).view(count, 2, 3)


def _reframed(maps: Tensor, framings: Tensor, size: int) -> Tensor:
    """(B, C, size, size) views of square (B, C, S, S) maps, which are 0 outside those."""
    side = maps.shape[-1]
    x, y = ((2 * pixel_grid(size, size, maps.device) + 1) / size - 1).split(1, 1)
    along_x, along_y, centre = framings[..., None, None].unbind(2)
    places = (along_x * x + along_y * y + centre + 1) * side / 2 - 0.5
    return sample_at(maps, places) * inside_image(places, side, side)
