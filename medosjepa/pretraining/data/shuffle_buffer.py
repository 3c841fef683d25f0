"""A shuffle buffer of recently read clips, kept on the device as uint8.

Decoding costs more than a small model's step, so each clip serves several steps. One draw takes
from a clip at most once, because near-duplicates in a batch would weaken VICReg.

The buffer is divided into shards, each with its own clips and its own rows of every batch. A rank
holds whole shards, so the global batch is the same at any world size.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from medosjepa.compute.augment import Frames
from medosjepa.compute.ops import resize
from medosjepa.compute.rng import BatchRNG

_TIE_BREAK = 1e-3  # the share of a clip's own key in that of its run


class Moments(NamedTuple):
    """When N frames were taken."""

    timeline: Tensor  # (N,): a number that the frames of one recording or case share
    seconds: Tensor  # (N,), since the start of that timeline
    progress: Tensor  # (N,): the share of the operation that is over, or -1 if that is unknown

    def share_a_timeline(self) -> Tensor:
        """(N, N) bool, for each two frames."""
        return self.timeline[:, None] == self.timeline


class Clips(NamedTuple):
    """B clips of T frames, each a short gap after the one before."""

    frames: Tensor  # (B, T, 3, S, S) uint8
    masks: Tensor  # (B, 1, S, S) uint8: 1 on the scene, 0 on the surround and on overlays
    pairs: Tensor  # (B,): the number of consecutive frame pairs; the last frame repeats as padding
    full_rate: Tensor  # (B,) bool: whether the footage is fast enough to show what moves by itself
    moments: Tensor  # (B, 3): the fields of `Moments`, for each clip's first frame

    def to(self, device: torch.device) -> "Clips":
        return Clips(*(part.to(device, non_blocking=True) for part in self))


@dataclass(frozen=True)
class FramePairs:
    first: Tensor  # (B, 3, S, S), RGB in [0, 1]
    second: Tensor  # (B, 3, S, S), the next frame of the same clip
    masks: Tensor  # (B, 1, S, S): 1 on the scene; all zero if the clip had no pair


@dataclass(frozen=True)
class Spans:
    """Stretches of B clips. One that has fewer frames than links repeats some."""

    frames: Tensor  # (B, links + 1, 3, S, S), evenly spaced from the first to the last
    masks: Tensor  # (B, 1, S, S): 1 on the scene; all zero if the clip had no pair
    is_long: Tensor  # (B, 1, 1, 1): 1 if the ends are not neighbours in their clip, else 0


def shrunk_frames(frames: Tensor, side: int) -> Tensor:
    """Clips' (B, T, 3, S, S) uint8 frames at `side` pixels."""
    images = frames.flatten(0, 1)
    # Only a CPU can resize uint8, and there it is several times faster than float.
    images = resize(images.float() if images.is_cuda else images, [side, side])
    return images.round().to(torch.uint8).unflatten(0, frames.shape[:2])


class ShuffleBuffer:
    """A ring buffer of the last `capacity` reads, where a read is one numbered batch of clips.

    Its content depends only on the numbers of those reads, so a resumed run can rebuild it.
    """

    def __init__(self, like: Clips, capacity: int, small_size: int, num_shards: int = 1) -> None:
        """Allocate an empty buffer.

        Args:
            like: one read, which gives the shapes and the device. It is not stored.
            small_size: the side in pixels of the copies that `small_frames` draws from.
            num_shards: how many shards this rank holds.
        """
        self.capacity = capacity
        self._num_shards = num_shards
        self._clips = Clips(
            *(part.new_zeros(capacity * len(part), *part.shape[1:]) for part in like)
        )
        frames = self._clips.frames
        self._small_frames = frames
        if small_size < frames.shape[-1]:
            self._small_frames = frames.new_zeros(*frames.shape[:3], small_size, small_size)

    def put(self, number: int, clips: Clips) -> None:
        """Store the read with this number, in place of read `number - capacity`."""
        writes = list(zip(self._clips, clips, strict=True))
        if self._small_frames is not self._clips.frames:
            small = shrunk_frames(clips.frames, self._small_frames.shape[-1])
            writes.append((self._small_frames, small))
        for stored, new in writes:
            self._store(stored, number, new)

    def _store(self, stored: Tensor, number: int, new: Tensor) -> None:
        """Write one read's rows into a tensor that has a row for each slot."""
        by_shard_and_read = stored.unflatten(0, (self._num_shards, self.capacity, -1))
        by_shard_and_read[:, number % self.capacity] = new.unflatten(0, (self._num_shards, -1))

    def pairs(self, batch_rng: BatchRNG, count: int) -> FramePairs:
        """Two consecutive frames from each of `count` clips. Clips with a pair are taken first."""
        has_pair = self._clips.pairs > 0
        slots = self._random_slots(batch_rng, count, preferred=has_pair)
        frames, masks = self._random_pairs(batch_rng, slots, has_pair)
        return FramePairs(frames[:, 0] / 255, frames[:, 1] / 255, masks)

    def spans(self, batch_rng: BatchRNG, count: int, long_share: float, links: int) -> Spans:
        """As `pairs`, but a share of those from full-rate footage span half their clip or more."""
        has_pair = self._clips.pairs > 0
        slots = self._random_slots(batch_rng, count, preferred=has_pair)
        pairs = self._clips.pairs[slots]
        may_be_long = batch_rng.bernoulli(long_share, count) * self._clips.full_rate[slots]
        length = (may_be_long * batch_rng.uniform(0.5, 1, count) * pairs).ceil().clamp(min=1)
        start = (batch_rng.uniform(0, 1, count) * (pairs + 1 - length)).floor()
        along = torch.linspace(0, 1, links + 1, device=batch_rng.device)
        index = (start[:, None] + length[:, None] * along).round().long()
        masks = self._clips.masks[slots] * has_pair[slots].view(-1, 1, 1, 1)
        is_long = (length > 1).float().view(-1, 1, 1, 1)
        return Spans(self._clips.frames[slots[:, None], index] / 255, masks.float(), is_long)

    def frames(self, batch_rng: BatchRNG, count: int) -> Frames:
        """One frame from each of `count` clips, (count, 3, S, S) in [0, 1], with its mask."""
        slots = self._random_slots(batch_rng, count)
        images = self._random_frames(batch_rng, self._clips.frames, slots)
        return Frames(images, self._clips.masks[slots].float())

    def small_frames(self, batch_rng: BatchRNG, count: int) -> Tensor:
        """One frame from each of `count` clips, downscaled so that small views do not alias.

        Returns:
            (count, 3, small_size, small_size), RGB in [0, 1]. Smaller frames keep their size.
        """
        slots = self._random_slots(batch_rng, count)
        return self._random_frames(batch_rng, self._small_frames, slots)

    def _random_pairs(
        self, batch_rng: BatchRNG, slots: Tensor, usable: Tensor
    ) -> tuple[Tensor, Tensor]:
        """One pair from each of these B clips.

        Returns:
            The (B, 2, 3, S, S) uint8 frames, and their (B, 1, S, S) masks. Where `usable`, by slot,
            is false, the mask is 0.
        """
        start = (batch_rng.uniform(0, 1, len(slots)) * self._clips.pairs[slots]).long()
        masks = self._clips.masks[slots] * usable[slots].view(-1, 1, 1, 1)
        index = torch.stack([start, start + 1], 1)
        return self._clips.frames[slots[:, None], index], masks.float()

    def _random_slots(
        self, batch_rng: BatchRNG, count: int, preferred: Tensor | float = 0.0, together: int = 1
    ) -> Tensor:
        """The indices (count,) of distinct clips, equally many from each shard.

        Args:
            together: clips are drawn in runs of so many that their shard read one after another.
        """
        num_slots = len(self._clips.pairs)
        # The top k of random keys is a draw without replacement. Preferred clips get 1 more.
        keys = batch_rng.uniform(0, 1, num_slots).view(self._num_shards, -1)
        if together > 1:
            slots = torch.arange(keys.shape[1], device=keys.device)
            keys = keys[:, slots - slots % together].lerp(keys, _TIE_BREAK)
        keys = (keys.flatten() + preferred).view_as(keys)
        shard_starts = torch.arange(0, num_slots, keys.shape[1], device=keys.device)
        return (keys.topk(count // self._num_shards).indices + shard_starts[:, None]).flatten()

    def _random_frames(self, batch_rng: BatchRNG, frames: Tensor, slots: Tensor) -> Tensor:
        """One frame from each of these clips, never from its padding."""
        last = self._clips.pairs[slots]
        index = (batch_rng.uniform(0, 1, len(slots)) * (last + 1)).long()
        return frames[slots, index.minimum(last)] / 255
