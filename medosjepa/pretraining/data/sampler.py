"""Samplers of short clips, from the training copies or from generated textures.

A read is one numbered batch of clips. It depends only on the seed and its number.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import cv2
import numpy as np
import torch

from medosjepa.archive.field_of_view import black_corners
from medosjepa.archive.store import GOP_FRAMES
from medosjepa.archive.transcode import SHORT_SIDE
from medosjepa.compute.distributed import current_dist_context
from medosjepa.core.errors import UserError
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.pretraining.data.shuffle_buffer import Clips
from medosjepa.pretraining.data.timelines import Place, Timelines, Track, spread_places
from medosjepa.synthetic.textures import random_texture

MIN_FRAMES = 8  # over all videos
SLOW_FPS = 4  # below this frame rate, real pairs are too far apart to teach flow or salience
# A clip may step over 1.5 frame intervals, up to this long. So a dataset at 1 fps has pairs, and a
# much slower one has none.
_MAX_FRAME_INTERVAL_SECONDS = 1.5
_NO_MOMENT = (0.0, 0.0, -1.0)  # of a generated texture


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
        config = self._config
        per_shard = config.clips_per_read // config.num_shards
        clips = []
        for index in range(config.clips_per_read)[self._local_slice]:
            shard, column = divmod(index, per_shard)
            run = (number * per_shard + column) // config.patient_run
            rng = np.random.default_rng([config.seed, number, index])
            clips.append(self._clip(rng, np.random.default_rng([config.seed, run, shard, 2])))
        return _stacked(clips)

    @abstractmethod
    def held_out(self, count: int) -> Clips:
        """Up to `count` clips that training never sees."""

    @abstractmethod
    def _clip(self, rng: np.random.Generator, run_rng: np.random.Generator) -> Clips:
        """One random clip, without a batch dimension. `run_rng` is alike for a patient's run."""


class TextureSampler(Sampler):
    """Generated textures, each as a clip of one frame."""

    def held_out(self, count: int) -> Clips:
        # These seeds have four numbers and a read's have three, so no texture is in both.
        rngs = [np.random.default_rng([0, 0, index, 1]) for index in range(count)]
        return _stacked([self._clip(rng, rng) for rng in rngs])

    def _clip(self, rng: np.random.Generator, run_rng: np.random.Generator) -> Clips:
        texture = torch.from_numpy(random_texture(rng, self.tile_size)).permute(2, 0, 1)
        return Clips(
            frames=texture[None],
            masks=torch.ones_like(texture[:1]),
            pairs=torch.tensor(0),
            full_rate=torch.tensor(False),
            moments=torch.tensor(_NO_MOMENT),
        )


class ClipSampler(Sampler):
    """Clips of the training copies: a patient by their worth, then any moment of theirs."""

    def __init__(self, timelines: Timelines, config: PretrainConfig) -> None:
        super().__init__(config)
        self.timelines = timelines
        total = sum(track.frames for track in (*timelines.training_tracks, *timelines.held_out))
        if total < MIN_FRAMES or not timelines.held_out:
            raise UserError(
                f"The videos have only {total} usable frame(s), too few to train on and hold "
                "some out. Give more or longer videos."
            )
        self._patient_ends = np.cumsum(timelines.worth())
        self._track_ends = [
            np.cumsum([track.seconds for track in patient]) for patient in timelines.training
        ]

    def stills(self, places: Sequence[Place]) -> Clips:
        """These frames, uncropped, each as a clip of one. All ranks get the same."""
        return _stacked([self._decode_clip(track, [row], 1, None) for track, row in places])

    def held_out(self, count: int) -> Clips:
        """A two-frame clip from each of up to `count` places, evenly over the held-out footage."""
        rng = np.random.default_rng(0)
        gaps = [self._config.data.max_gap_seconds]
        clips = []
        for track, start in spread_places(self.timelines.held_out, count):
            rows = clip_rows(track.copy.table(), start, gaps, track.copy.summary.fps)
            clips.append(self._decode_clip(track, rows, 2, rng))
        return _stacked(clips)

    def _clip(self, rng: np.random.Generator, run_rng: np.random.Generator) -> Clips:
        data = self._config.data
        patient = _weighted_index(run_rng, self._patient_ends)
        track = self.timelines.training[patient][_weighted_index(rng, self._track_ends[patient])]
        start, first, end = track.stretch_at(int(rng.integers(track.frames)))
        gaps = rng.uniform(data.min_gap_seconds, data.max_gap_seconds, data.clip_frames - 1)
        table = np.asarray(track.copy.table()[:end])
        # The frames since the keyframe have to be decoded anyway, so the clip may as well use them.
        keyframe = max(start - int(table["offset"][start]) % GOP_FRAMES, first)
        is_long = data.clip_frames > GOP_FRAMES and track.copy.summary.fps >= SLOW_FPS
        if table["shot"][keyframe] == table["shot"][start] and is_long:
            start = keyframe
        rows = clip_rows(table, start, gaps.tolist(), track.copy.summary.fps)
        return self._decode_clip(track, rows, data.clip_frames, rng)

    def _decode_clip(
        self, track: Track, rows: list[int], length: int, rng: np.random.Generator | None
    ) -> Clips:
        """The frames of these rows, made square and padded to `length`. `rng` crops them alike."""
        copy = track.copy
        entries = copy.table()[rows]
        part = int(entries["part"][0])
        frames = copy.read(part, entries["offset"].tolist())
        height, width = frames.shape[1:3]
        mask = cv2.resize(copy.mask(part), (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
        crop = _random_crop(rng, height, width) if rng else [slice(None)]
        size = (self.tile_size, self.tile_size)
        method = cv2.INTER_AREA if min(height, width) > 1.5 * size[0] else cv2.INTER_LINEAR
        tiles = np.empty((length, 3, *size), np.uint8)
        for frame, channels in zip(frames, tiles, strict=False):
            tile = np.asarray(cv2.resize(frame[*crop], size, interpolation=method), np.uint8)
            cv2.split(tile, list(channels))  # it writes (S, S, 3) into (3, S, S)
        tiles[len(frames) :] = tiles[len(frames) - 1]
        scene_mask = cv2.resize(mask[*crop], size) * ~black_corners(tile)
        seconds = float(entries["time"][0]) + track.offset
        progress = seconds / track.length if track.length else -1.0
        return Clips(
            frames=torch.from_numpy(tiles),
            masks=torch.from_numpy(scene_mask)[None],
            pairs=torch.tensor(len(frames) - 1),
            full_rate=torch.tensor(copy.summary.fps >= SLOW_FPS),
            moments=torch.tensor([track.timeline, seconds, progress]),
        )


def _weighted_index(rng: np.random.Generator, ends: np.ndarray) -> int:
    """A random index, where `ends` is the running sum of the indices' weights."""
    return int(np.searchsorted(ends, rng.uniform(0, ends[-1])))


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
