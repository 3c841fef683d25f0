"""The training videos of one fold as tensors on the device, and batches drawn from them."""

import itertools
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from medosjepa.compute.distributed import DistContext, current_dist_context
from medosjepa.compute.rng import BatchRNG
from medosjepa.core.constants import STEP_CHANGE_CAP
from medosjepa.core.settings.finetuning import FinetuneConfig
from medosjepa.core.settings.medos import Vocabulary
from medosjepa.datasets.episode import class_indices
from medosjepa.datasets.forecasts import forecast_targets, next_step_indices
from medosjepa.datasets.inputs import signals_at
from medosjepa.datasets.patients import patient_numbers
from medosjepa.features.labelled_video import LabelledVideo
from medosjepa.finetuning.data.read_ahead import read_ahead
from medosjepa.video.frames import NoVideo, are_adjacent

# The probability of hiding each of a sample's vitals, robot state, context and signals, so that
# the model also works without them.
INPUT_DROPOUT = 0.15
# The standard deviation of the random shift of the belief states that a robot's world model trains
# on. A new video shifts all its states, and a plan must not answer that with drift. Without a
# robot there is no shift, since much of the next state is foreseen from where the present one lies.
_STATE_SHIFT_STD = 1.5


@dataclass(frozen=True)
class FinetuneBatch:
    """B samples. With a world model or a trained backbone, `stored` has B more: their partners."""

    rows: Tensor  # (B,), indices into the training set
    partner_rows: Tensor  # (B,), the sample before each, or the same one if it has none
    inputs: list[Tensor]  # vitals, robot, context and signals, each (B, C); NaN where hidden
    stored: dict[str, Tensor]  # the feature cache's large arrays, by name
    state_shifts: Tensor  # (B, state width)
    rng: BatchRNG  # for the step's further draws


class TrainingSet:
    """The N samples of all training videos, one video after another.

    Attributes:
        lengths: the number of samples in each video.
        first_rows: (N,), the row at which each sample's video begins.
        video_lengths: (N,), the number of samples in that video.
        patients: (N,), a number that the samples of one patient share.
        visual: (N, C), the backbone's cached features.
        own_motion: (N, OWN_MOTION), the instruments' motion since the previous sample.
        times: (N,), seconds since the video began.
        follows: (N,) bool, whether no sample is missing before this one.
        inputs: vitals, robot state, context and signals, each (N, C).
        step: (N,), the surgical step's class index; negative where there is no label.
        action: (N,) class indices likewise, or (N, actions) of 0, 1 and NaN for multi-label data.
        risk: (N,). Here and below, NaN marks a missing label.
        boxes: (N, max boxes, 4): left, top, width and height, as fractions of the image.
        waypoints: (N, 18): three horizons of a position in mm and a rotation vector in radians.
        moves: (N, 7 tools): the action a_t, which is the robot's movement up to the next sample.
        next_step: (N,) class indices, with one more class for the operation's end.
        soon: (N, 1 + anticipated), minutes until the step ends, and until each of those begins.
            They are infinite beyond STEP_CHANGE_CAP.
        remaining: (N,), minutes.
        counts: the number of labelled samples for each head, and of events for the risk.
        size: the number of samples that have any label.
    """

    def __init__(
        self, videos: list[LabelledVideo], vocabulary: Vocabulary, device: torch.device
    ) -> None:
        def concatenate(arrays: list[np.ndarray]) -> Tensor:
            values = torch.from_numpy(np.concatenate(arrays)).to(device)
            return values.float() if values.is_floating_point() else values

        self._videos = videos
        self._device = device
        self._has_world = "world" in vocabulary.heads
        self._reads_every_patch = "heatmap" in vocabulary.heads or (
            self._has_world and vocabulary.tools > 0
        )
        self._state_shift = _STATE_SHIFT_STD if vocabulary.tools else 0.0
        self.lengths = [len(video.clock) for video in videos]
        self._starts = np.cumsum([0, *self.lengths[:-1]])
        self.first_rows = concatenate([np.repeat(self._starts, self.lengths)])
        self.video_lengths = concatenate([np.repeat(self.lengths, self.lengths)])
        patients = patient_numbers([video.episode for video in videos])
        self.patients = concatenate([np.repeat(patients, self.lengths)])
        # Each array is copied, which closes its file before the next is opened.
        self.visual, self.own_motion = (
            concatenate([np.array(video.features.array(name)) for video in videos])
            for name in ("visual", "own_motion")
        )
        self.times = concatenate([video.features.times for video in videos])
        gaps = [np.diff(video.features.times, prepend=-np.inf) for video in videos]
        has_video = np.repeat(
            [not isinstance(v.episode.source, NoVideo) for v in videos], self.lengths
        )
        self._follows = are_adjacent(np.concatenate(gaps), vocabulary.sample_rate) & has_video
        self.follows = concatenate([self._follows])
        signals = [signals_at(video.episode.signals, vocabulary, video.clock) for video in videos]
        self.inputs = [concatenate(list(arrays)) for arrays in zip(*signals, strict=True)]

        labels = [video.labels for video in videos]
        self.step = concatenate([class_indices(each.step, vocabulary.steps) for each in labels])
        actions = [each.action for each in labels]
        if not vocabulary.action_groups:
            actions = [class_indices(keys, vocabulary.actions) for keys in actions]
        self.action = concatenate(actions)
        self.risk = concatenate([each.risk for each in labels])
        max_boxes = max(each.boxes.shape[1] for each in labels)
        self.boxes = concatenate([_pad_boxes(each.boxes, max_boxes) for each in labels])
        self.waypoints = concatenate([each.waypoints for each in labels]).flatten(1)
        self.moves = concatenate([each.moves for each in labels])
        ahead = [
            forecast_targets(video.features.times, video.labels.step, vocabulary)
            for video in videos
        ]
        self.next_step = concatenate(
            [next_step_indices(each.next_step, vocabulary.steps) for each in ahead]
        )
        change = concatenate([each.step_change for each in ahead])[:, None]
        until = concatenate([video.minutes_until(vocabulary) for video in videos])
        self.soon = torch.cat([change.masked_fill(change >= STEP_CHANGE_CAP, torch.inf), until], 1)
        self.remaining = concatenate([each.remaining for each in ahead])

        # Without a robot, the world model learns from whichever samples the other heads draw.
        heads = [head for head in vocabulary.heads if head != "world" or vocabulary.tools]
        is_labelled = {
            head: np.concatenate([each.known(head) for each in labels]) for head in heads
        }
        self.counts = {head: int(mask.sum()) for head, mask in is_labelled.items()}
        if self.counts.get("risk"):  # all the samples before one event tell no more than one does
            self.counts["risk"] = max(int((self.risk.nan_to_num().diff() > 0).sum()), 1)
        self._rows_by_head = [np.flatnonzero(mask) for mask in is_labelled.values()]
        self.size = int(np.any(list(is_labelled.values()), 0).sum())

    def batches(
        self, config: FinetuneConfig, first_step: int
    ) -> Generator[tuple[FinetuneBatch, float], None, None]:
        """Yield this rank's part of each step's batch, and the seconds spent waiting for it.

        A batch depends only on the seed and the step. So does the dropout, because this also seeds
        torch's global generator before each step.
        """
        dist_ctx = current_dist_context()
        threads = 1 if config.workers is None else config.workers
        read = partial(self._read, config, dist_ctx)
        with closing(read_ahead(read, itertools.count(first_step), threads)) as host_batches:
            wait_started = time.perf_counter()
            for step, (rows, stored, dropout_seed) in enumerate(host_batches, first_step):
                rng = BatchRNG(self._device, config.seed, step, dist_ctx=dist_ctx)
                batch = self._on_device(rows, stored, rng, config.heads.state_width)
                # torch.manual_seed takes milliseconds over kinds of device that are not in use.
                torch.default_generator.manual_seed(dropout_seed)
                if self._device.type == "cuda":
                    torch.cuda.manual_seed(dropout_seed)
                yield batch, time.perf_counter() - wait_started
                wait_started = time.perf_counter()

    def _read(
        self, config: FinetuneConfig, dist_ctx: DistContext, step: int
    ) -> tuple[np.ndarray, dict[str, np.ndarray], int]:
        """A step's rows and their partners (2, B), their stored arrays, and the dropout's seed.

        It needs neither torch nor the device, so a thread can run it.
        """
        rng = np.random.default_rng([config.seed, step])
        # Each sample draws a head first, so that a head with few labels gets its part of the batch.
        heads = rng.integers(len(self._rows_by_head), size=config.batch_size)
        places = rng.integers(np.array(list(map(len, self._rows_by_head)))[heads])
        rows = np.array([self._rows_by_head[h][n] for h, n in zip(heads, places, strict=True)])
        rows = rows[dist_ctx.local_slice(len(rows))]
        both_rows = np.stack([rows, np.where(self._follows[rows], rows - 1, rows)])
        needs_partners = self._has_world or not config.freeze
        read_rows = both_rows.flatten() if needs_partners else rows
        stored = {name: self.stored(name, read_rows) for name in self._stored_names(config)}
        return both_rows, stored, int(rng.integers(2**63)) + dist_ctx.rank

    def _on_device(
        self, both_rows: np.ndarray, arrays: dict[str, np.ndarray], rng: BatchRNG, state_width: int
    ) -> FinetuneBatch:
        rows, partner_rows = self._to_device(both_rows)
        stored = {name: self._to_device(values) for name, values in arrays.items()}
        inputs = [
            values[rows].masked_fill(rng.bernoulli(INPUT_DROPOUT, len(rows), 1) > 0, torch.nan)
            for values in self.inputs
        ]
        shifts = self._state_shift * rng.normal(len(rows), state_width)
        return FinetuneBatch(rows, partner_rows, inputs, stored, shifts, rng)

    def _stored_names(self, config: FinetuneConfig) -> list[str]:
        """The arrays that a batch reads from the feature cache."""
        if config.freeze:
            is_read = {"patches": self._has_world, "tokens": self._reads_every_patch}
            return [name for name in is_read if is_read[name]]
        return ["pixels", "salience"] if self._videos[0].features.has("salience") else ["pixels"]

    def stored(self, name: str, rows: np.ndarray) -> np.ndarray:
        """These rows of one of the feature cache's arrays."""
        videos = np.searchsorted(self._starts, rows, "right") - 1
        parts = [
            self._videos[video].features.array(name)[rows[videos == video] - self._starts[video]]
            for video in np.unique(videos)
        ]
        return np.concatenate(parts)[videos.argsort(kind="stable").argsort()]

    def _to_device(self, values: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(values)
        if self._device.type == "cuda":
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor


def _pad_boxes(boxes: np.ndarray, count: int) -> np.ndarray:
    """Pad (n, k, 4) to (n, count, 4) with NaN."""
    return np.pad(boxes, [(0, 0), (0, count - boxes.shape[1]), (0, 0)], constant_values=np.nan)
