"""The content batch's frames: a long shuffle buffer, from which each draw is framed anew.

A small ViT that meets the same few frames, always framed alike, learns those frames. With a teacher
the buffer also keeps its tokens. It sees one frame of each clip, once, and its tokens are reframed
with that frame, so it costs little however often the frame is drawn.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from medosjepa.compute.ops import inside_image, pixel_grid, resize, sample_at
from medosjepa.compute.rng import BatchRNG
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.encoder import Tokens
from medosjepa.pretraining.data.shuffle_buffer import (
    Clips,
    FramePairs,
    Moments,
    ShuffleBuffer,
    shrunk_frames,
)
from medosjepa.pretraining.data.views import Scenes, Taught, own_motion_side

# From (B, 3, S, S) uint8 frames to the teacher's tokens.
Teach = Callable[[Tensor], Tokens]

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
        self._tokens: Tokens | None = None

    def put(self, number: int, clips: Clips) -> None:
        super().put(number, self._shrunk(clips))
        self._store(self._is_filled, number, torch.ones_like(clips.full_rate))
        if self._teach is None:
            return
        tokens = self._teach(clips.frames[:, 0])
        if self._tokens is None:
            slots = len(self._is_filled)
            self._tokens = Tokens(
                *(each.new_zeros(slots, *each.shape[1:], dtype=torch.float16) for each in tokens)
            )
        for stored, new in zip(self._tokens, tokens, strict=True):
            self._store(stored, number, new)

    def draw(self, batch_rng: BatchRNG, count: int) -> Scenes:
        """One reframed frame from each of `count` clips, in runs of one patient.

        Slow footage has a mask of zeros.
        """
        slots = self._random_slots(batch_rng, count, self._is_filled, self._config.patient_run)
        usable = (self._clips.pairs > 0) & self._clips.full_rate
        frames, masks = self._random_pairs(batch_rng, slots, usable)
        framings = _random_framings(batch_rng, count, self._config.data.reframing)
        size = self._config.scene_size
        images = _reframed(frames[:, 0] / 255, framings, size)
        # Own motion needs few pixels, and reframing them costs less than reframing the frames.
        side = own_motion_side(self._config)
        kept_side = round(side * self._side / size)
        small = shrunk_frames(frames, kept_side).flatten(1, 2) / 255
        stacked = torch.cat([small, resize(masks, [kept_side] * 2)], 1)
        first, second, masks = _reframed(stacked, framings, side).split(3, 1)
        pairs = FramePairs(first, second, (masks > 0.9).float())
        return Scenes(images, pairs, self._moments(slots), self._taught(slots, framings))

    def _moments(self, slots: Tensor) -> Moments:
        timeline, seconds, progress = self._clips.moments[slots].unbind(1)
        # Frames are compared only within a shard, as another rank may hold the next one.
        shard = slots // (len(self._is_filled) // self._num_shards)
        return Moments(timeline.long() * self._num_shards + shard, seconds, progress)

    def _taught(self, slots: Tensor, framings: Tensor) -> Taught | None:
        if self._tokens is None:
            return None
        patches = self._tokens.patches[slots].float().permute(0, 3, 1, 2)
        side = max(self._config.scene_size // self._config.model.patch_size, patches.shape[-1])
        # The teacher has not seen what lies outside the frame, so that gets its mean token.
        mean = patches.mean((2, 3), keepdim=True)
        return Taught(
            cls=self._tokens.cls[slots].float(),
            patches=(_reframed(patches - mean, framings, side) + mean).permute(0, 2, 3, 1),
            seen=_reframed(torch.ones_like(patches[:, :1]), framings, side)[:, 0],
        )

    def _shrunk(self, clips: Clips) -> Clips:
        """`clips` at the kept size. With a teacher, only the first pair of each is of use."""
        frames = clips.frames[:, :2] if self._teach else clips.frames
        masks = resize(clips.masks.float(), [self._side] * 2) > 0.9
        return clips._replace(
            frames=shrunk_frames(frames, self._side),
            masks=masks.byte(),
            pairs=clips.pairs.clamp(max=frames.shape[1] - 1),
        )


def _kept_side(frames: Tensor, config: PretrainConfig) -> int:
    scale = _KEPT_SCALE if config.data.reframing else 1
    return min(round(scale * config.scene_size), frames.shape[-1])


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
