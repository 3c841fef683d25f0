"""Frames that `--teacher` has seen, kept with its tokens.

A large teacher costs many times a small student. So it sees one frame of each clip, once, and the
student sees many crops of that frame, each with the same crop of the teacher's tokens.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from medosjepa.compute.augment import Crops
from medosjepa.compute.ops import resize, sample_at
from medosjepa.compute.rng import BatchRNG
from medosjepa.core.config import PretrainConfig
from medosjepa.pretraining.data.shuffle_buffer import Clips, FramePairs, ShuffleBuffer

# From (B, 3, F, F) frames, RGB in [0, 1], to the teacher's (B, width, h, w) patch tokens.
Teach = Callable[[Tensor], Tensor]

_MIN_CROP_SIDE = 0.6  # as a fraction of the frame's
_KEPT_SCALE = 1.25  # of the kept frames over the student's images, so that crops stay sharp


class TaughtFrames(ShuffleBuffer):
    """A shuffle buffer of each clip's first two frames. It serves before it is full."""

    def __init__(
        self, like: Clips, capacity: int, num_shards: int, config: PretrainConfig, teach: Teach
    ) -> None:
        self._config = config
        self._teach = teach
        self._side = round(_KEPT_SCALE * config.model.image_size)
        super().__init__(self._shrunk(like), capacity, self._side, num_shards)
        self._is_filled = torch.zeros_like(self._clips.full_rate)
        self._tokens: Tensor | None = None

    def put(self, number: int, clips: Clips) -> None:
        super().put(number, self._shrunk(clips))
        tokens = self._teach(resize(clips.frames[:, 0] / 255, [self._config.frame_size] * 2))
        if self._tokens is None:
            shape = len(self._is_filled), *tokens.shape[1:]
            self._tokens = tokens.new_zeros(shape, dtype=torch.float16)
        self._store(self._tokens, number, tokens)
        self._store(self._is_filled, number, torch.ones_like(clips.full_rate))

    def crops(self, batch_rng: BatchRNG, count: int) -> tuple[FramePairs, Tensor]:
        """Crops of `count` pairs at the student's size, and (count, width, h, w) tokens of each.

        The tokens belong to the first frames. Slow footage has a mask of zeros.
        """
        assert self._tokens is not None
        slots = self._random_slots(batch_rng, count, preferred=self._is_filled)
        sides = batch_rng.uniform(_MIN_CROP_SIDE, 1, count, 2, 1, 1)
        centres = 0.5 + batch_rng.uniform(-0.5, 0.5, count, 2, 1, 1) * (1 - sides)
        # Only sideways: a scope is held upright.
        sides[:, 0] *= batch_rng.sign(count, 1, 1)

        def cropped(maps: Tensor, size: int) -> Tensor:
            side = maps.shape[-1]
            return sample_at(
                maps, Crops(centres * side - 0.5, sides * side / size, size).positions()
            )

        size = self._config.model.image_size
        grid_side = size // self._config.model.patch_size
        first, second = cropped(self._clips.frames[slots].flatten(1, 2) / 255, size).chunk(2, 1)
        usable = ((self._clips.pairs > 0) & self._clips.full_rate)[slots].view(-1, 1, 1, 1)
        masks = cropped(self._clips.masks[slots].float(), size) * usable
        tokens = self._tokens[slots].float()
        return FramePairs(first, second, masks), cropped(tokens, max(grid_side, tokens.shape[-1]))

    def _shrunk(self, clips: Clips) -> Clips:
        size = self._side, self._side
        frames = resize(clips.frames[:, :2].flatten(1, 2).float(), size).round().to(torch.uint8)
        masks = (resize(clips.masks.float(), size) > 0.9).to(torch.uint8)
        return Clips(frames.unflatten(1, (2, 3)), masks, clips.pairs.clamp(max=1), clips.full_rate)
