"""The training videos of one fold as tensors on the device, and batches drawn from them."""

import itertools
import time
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from medosjepa.config import FinetuneConfig, Vocabulary
from medosjepa.data.datasets.episode import Dataset, Episode, class_numbers
from medosjepa.data.datasets.inputs import signals_at
from medosjepa.data.datasets.labels import Labels, labels_at
from medosjepa.data.randomness import Dice
from medosjepa.distributed import current_team
from medosjepa.training.feature_cache import Features
from medosjepa.training.predictor import running_mean
from medosjepa.training.watching import is_next

# Each is hidden from this share of the samples, so that a model also works without it.
_INPUT_DROPOUT = 0.15
# A new video shifts all its belief states, and the world model must not answer that with drift.
_STATE_SHIFT = 1.5


@dataclass(frozen=True)
class LabelledVideo:
    episode: Episode
    features: Features
    clock: np.ndarray  # the samples' places on the episode's tracks
    labels: Labels

    @classmethod
    def of(
        cls, episode: Episode, features: Features, dataset: Dataset, rate: float
    ) -> "LabelledVideo":
        episode.check_length(float(episode.signals.clock(features.last_frame, features.last_time)))
        clock = episode.signals.clock(features.frames, features.times)
        has_next = is_next(np.diff(features.times, append=np.inf), rate)
        return cls(episode, features, clock, labels_at(episode, dataset, clock, has_next))


@dataclass(frozen=True)
class FinetuneBatch:
    """B samples. With a world model, `spatial` has B more rows: the sample after each."""

    rows: Tensor
    next_rows: Tensor
    inputs: list[Tensor]  # vitals, robot, context
    spatial: Tensor | None  # patch tokens, or pixels if the backbone is trained too
    state_shifts: Tensor  # (B, state width)


class TrainingSet:
    def __init__(
        self, videos: list[LabelledVideo], words: Vocabulary, device: torch.device
    ) -> None:
        def stacked(parts: list[np.ndarray]) -> Tensor:
            values = torch.from_numpy(np.concatenate(parts)).to(device)
            return values.float() if values.is_floating_point() else values

        labels = [video.labels for video in videos]
        self._lengths = lengths = [len(video.clock) for video in videos]
        self._videos, self._device, self._has_world = videos, device, "world" in words.heads
        self._starts = np.cumsum([0, *lengths[:-1]])
        self.first_rows = stacked([np.repeat(self._starts, lengths)])
        self.visual = stacked([video.features.visual for video in videos])
        self.times = stacked([video.features.times for video in videos])
        signals = [signals_at(video.episode.signals, words, video.clock) for video in videos]
        self.inputs = [stacked(list(parts)) for parts in zip(*signals, strict=True)]

        self.step = stacked([class_numbers(each.step, words.steps) for each in labels])
        self.action = stacked(
            [
                e.action if words.action_groups else class_numbers(e.action, words.actions)
                for e in labels
            ]
        )
        self.risk = stacked([each.risk for each in labels])
        most = max(each.boxes.shape[1] for each in labels)
        padding = [[(0, 0), (0, most - each.boxes.shape[1]), (0, 0)] for each in labels]
        self.boxes = stacked(
            [
                np.pad(e.boxes, pad, constant_values=np.nan)
                for e, pad in zip(labels, padding, strict=True)
            ]
        )
        self.waypoints = stacked([each.waypoints for each in labels]).flatten(1)
        self.moves = stacked([each.moves for each in labels])

        known = {
            head: np.concatenate([each.known(head) for each in labels]) for head in words.heads
        }
        self.counts = {head: int(mask.sum()) for head, mask in known.items()}
        self._has_move = np.concatenate([each.known("world") for each in labels])
        # Each head gets its share of a batch, however few its labels are.
        self._pools = [np.flatnonzero(mask) for mask in known.values()]
        self.size = int(np.any(list(known.values()), 0).sum())

    def means_so_far(self, values: Tensor) -> Tensor:
        """For each sample's row of `values`, the mean over its own video up to it."""
        return torch.cat([running_mean(video) for video in values.split(self._lengths)])

    def batches(
        self, config: FinetuneConfig, first_step: int
    ) -> Generator[tuple[FinetuneBatch, float], None, None]:
        team = current_team()
        for step in itertools.count(first_step):
            asked, rng = time.perf_counter(), np.random.default_rng([config.seed, step])
            pools = rng.integers(len(self._pools), size=config.batch_size)
            rows = np.array([rng.choice(self._pools[pool]) for pool in pools])
            rows = rows[team.share(len(rows))]
            next_rows = rows + self._has_move[rows]
            spatial = self._spatial(np.concatenate([rows, next_rows]) if self._has_world else rows)
            now, later = self._to_device(np.stack([rows, next_rows]))
            dice = Dice(self._device, config.seed, step, team=team)
            inputs = [
                values[now].masked_fill(dice.chance(_INPUT_DROPOUT, len(now), 1) > 0, torch.nan)
                for values in self.inputs
            ]
            torch.manual_seed(int(rng.integers(2**63)) + team.rank)  # for dropout, repeatably
            shifts = _STATE_SHIFT * dice.noise(len(now), config.heads.state_width)
            yield FinetuneBatch(now, later, inputs, spatial, shifts), time.perf_counter() - asked

    def _spatial(self, rows: np.ndarray) -> Tensor | None:
        found = []
        for row, index in zip(rows, np.searchsorted(self._starts, rows, "right") - 1, strict=True):
            features = self._videos[index].features
            stored = features.tokens if features.pixels is None else features.pixels
            if stored is None:
                return None
            found.append(stored[row - self._starts[index]])
        return self._to_device(np.stack(found))

    def _to_device(self, values: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(values)
        if self._device.type == "cuda":
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor
