"""Samplers of short clips, from the training copies or from generated textures.

A read is one numbered batch of clips. It depends only on the seed and its number.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import cv2
import numpy as np
import torch

from medosjepa.archive.field_of_view import black_corners
from medosjepa.archive.store import GOP_FRAMES, PreparedCopy
from medosjepa.archive.transcode import SHORT_SIDE
from medosjepa.compute.distributed import current_dist_context
from medosjepa.core.errors import UserError
from medosjepa.core.indices import evenly_spaced
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.pretraining.data.shuffle_buffer import Clips
from medosjepa.synthetic.textures import random_texture

MIN_FRAMES = 8  # over all videos
SLOW_FPS = 4  # below this frame rate, real pairs are too far apart to teach flow or salience
# A clip may step over 1.5 frame intervals, up to this long. So a dataset at 1 fps has pairs, and a
# much slower one has none.
_MAX_FRAME_INTERVAL_SECONDS = 1.5
_HELD_OUT_FRACTION = 0.05  # of each video, at its end
_MAX_HELD_OUT_FRAMES = 1500  # of each video


def training_frames(copy: PreparedCopy) -> int:
    """How many frames at a video's start are trained on. The rest are held out for validation."""
    frames = copy.summary.frames
    return max(1, frames - min(math.ceil(_HELD_OUT_FRACTION * frames), _MAX_HELD_OUT_FRAMES))


def clip_rows(table: np.ndarray, start: int, gaps: Sequence[float], fps: float) -> list[int]:
    """Choose the frames of one clip.

    Args:
        table: a copy's frame table, with each frame's `time` in seconds and its `shot`.
        start: the row of the clip's first frame.
        gaps: the wanted seconds from each frame to the next. The nearest frame is taken.
        fps: the copy's frame rate.

    Returns:
        Up to `len(gaps) + 1` rows of `table`. The clip ends early at a cut or a jump in time.
    """
    ahead = table[start : start + 512]
    times = ahead["time"][ahead["shot"] == ahead["shot"][0]]
    rows = [0]
    for gap in gaps:
        delays = times[rows[-1] + 1 :] - times[rows[-1]]
        if not len(delays):
            break
        nearest = int(np.abs(delays - gap).argmin())
        # After a frozen image or a paused recording, the next frame is too late to form a pair.
        if delays[nearest] > max(2 * gap, 0.25, min(1.5 / fps, _MAX_FRAME_INTERVAL_SECONDS)):
            break
        rows.append(rows[-1] + 1 + nearest)
    return [start + row for row in rows]


def tile_size(config: PretrainConfig) -> int:
    """The side in pixels of a clip's square frames, from which the flow crops are cut."""
    if config.data.generated:
        return max(config.crop_size, SHORT_SIDE)
    wanted = max(2 * config.crop_size, config.largest_frame_size if config.uses_whole_frames else 0)
    return max(config.crop_size, min(wanted, SHORT_SIDE))


class Sampler(ABC):
    """A source of numbered reads of square clips."""

    def __init__(self, config: PretrainConfig) -> None:
        self._config = config
        self.tile_size = tile_size(config)
        self._local_slice = current_dist_context().local_slice(config.clips_per_read)

    def __getitem__(self, number: int) -> Clips:
        """This rank's part of a read. Each clip has its own seed, whatever the world size."""
        seed = self._config.seed
        indices = range(self._config.clips_per_read)[self._local_slice]
        return _stacked([self._clip(np.random.default_rng([seed, number, i])) for i in indices])

    @abstractmethod
    def held_out(self, count: int) -> Clips:
        """Up to `count` clips that training never sees."""

    @abstractmethod
    def _clip(self, rng: np.random.Generator) -> Clips:
        """One random clip, without a batch dimension."""


class TextureSampler(Sampler):
    """Generated textures, each as a clip of one frame."""

    def held_out(self, count: int) -> Clips:
        # These seeds have four numbers and a read's have three, so no texture is in both.
        return _stacked([self._clip(np.random.default_rng([0, 0, i, 1])) for i in range(count)])

    def _clip(self, rng: np.random.Generator) -> Clips:
        texture = torch.from_numpy(random_texture(rng, self.tile_size)).permute(2, 0, 1)
        mask = torch.ones_like(texture[:1])
        return Clips(texture[None], mask, pairs=torch.tensor(0), full_rate=torch.tensor(False))


class ClipSampler(Sampler):
    """Clips from the training copies, with starts drawn uniformly over all training frames."""

    def __init__(self, copies: Sequence[PreparedCopy], config: PretrainConfig) -> None:
        super().__init__(config)
        total = sum(copy.summary.frames for copy in copies)
        self._copies = list(copies)
        self._train_counts = np.array([training_frames(copy) for copy in copies])
        if total < MIN_FRAMES or total == self._train_counts.sum():
            raise UserError(
                f"The videos have only {total} usable frame(s), too few to train on and hold "
                "some out. Give more or longer videos."
            )
        self._train_ends = np.cumsum(self._train_counts)

    def held_out_places(self, count: int) -> list[tuple[PreparedCopy, int]]:
        """The copy and row of up to `count` frames that training never sees, spread evenly."""
        ends = np.array([copy.summary.frames for copy in self._copies])
        return self._spread_places(self._train_counts, ends, count)

    def training_stills(self, count: int) -> Clips:
        """Up to `count` training frames, spread evenly, each as a clip. All ranks get the same."""
        rng = np.random.default_rng(0)
        places = self._spread_places(np.zeros_like(self._train_counts), self._train_counts, count)
        return _stacked(
            [self._decode_clip(copy, copy.table()[[row]], 1, rng) for copy, row in places]
        )

    def _spread_places(
        self, starts: np.ndarray, ends: np.ndarray, count: int
    ) -> list[tuple[PreparedCopy, int]]:
        """Up to `count` copies and rows, evenly over each copy's rows from its start to its end."""
        totals = np.cumsum(ends - starts)
        places = []
        for position in evenly_spaced(totals[-1], count):
            index = int(np.searchsorted(totals, position, side="right"))
            places.append((self._copies[index], int(ends[index] - (totals[index] - position))))
        return places

    def held_out(self, count: int) -> Clips:
        """A two-frame clip from each of the `held_out_places`."""
        rng = np.random.default_rng(0)
        gaps = [self._config.data.max_gap_seconds]
        clips = []
        for copy, start in self.held_out_places(count):
            table = copy.table()
            rows = clip_rows(table, start, gaps, copy.summary.fps)
            clips.append(self._decode_clip(copy, table[rows], 2, rng))
        return _stacked(clips)

    def _clip(self, rng: np.random.Generator) -> Clips:
        data = self._config.data
        position = rng.integers(self._train_ends[-1])
        index = int(np.searchsorted(self._train_ends, position, side="right"))
        copy = self._copies[index]
        train_count = self._train_counts[index]
        gaps = rng.uniform(data.min_gap_seconds, data.max_gap_seconds, data.clip_frames - 1)
        table = np.asarray(copy.table()[:train_count])
        start = int(position - self._train_ends[index] + train_count)
        # The frames since the keyframe have to be decoded anyway, so the clip may as well use them.
        keyframe = start - int(table["offset"][start]) % GOP_FRAMES
        if table["shot"][keyframe] == table["shot"][start] and data.clip_frames > GOP_FRAMES:
            start = keyframe
        rows = clip_rows(table, start, gaps.tolist(), copy.summary.fps)
        return self._decode_clip(copy, table[rows], data.clip_frames, rng)

    def _decode_clip(
        self, copy: PreparedCopy, entries: np.ndarray, length: int, rng: np.random.Generator
    ) -> Clips:
        """The frames of these table entries, cropped alike, made square and padded to `length`."""
        part = int(entries["part"][0])
        frames = copy.read(part, entries["offset"].tolist())
        height, width = frames.shape[1:3]
        mask = cv2.resize(copy.mask(part), (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
        crop = _random_crop(rng, height, width)
        size = (self.tile_size, self.tile_size)
        method = cv2.INTER_AREA if min(height, width) > 1.5 * size[0] else cv2.INTER_LINEAR
        tiles = np.empty((length, 3, *size), np.uint8)
        for frame, channels in zip(frames, tiles, strict=False):
            tile = np.asarray(cv2.resize(frame[*crop], size, interpolation=method), np.uint8)
            cv2.split(tile, list(channels))  # it writes (S, S, 3) into (3, S, S)
        tiles[len(frames) :] = tiles[len(frames) - 1]
        scene_mask = cv2.resize(mask[*crop], size) * ~black_corners(tile)
        return Clips(
            frames=torch.from_numpy(tiles),
            masks=torch.from_numpy(scene_mask)[None],
            pairs=torch.tensor(len(frames) - 1),
            full_rate=torch.tensor(copy.summary.fps >= SLOW_FPS),
        )


def _random_crop(rng: np.random.Generator, height: int, width: int) -> list[slice]:
    """The rows and columns of a crop, from the frame's largest square up to the whole frame."""
    crop = []
    for side in (height, width):
        extent = int(rng.integers(min(height, width), side + 1))
        begin = int(rng.integers(side - extent + 1))
        crop.append(slice(begin, begin + extent))
    return crop


def _stacked(clips: list[Clips]) -> Clips:
    return Clips(*(torch.stack(parts) for parts in zip(*clips, strict=True)))
