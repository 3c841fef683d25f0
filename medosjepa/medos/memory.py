"""System 2's memory of a whole operation: leaky means of the features, on many time scales.

Each mean weighs a sample by exp(-age / its time scale), so it is updated in constant time and
space. The last never forgets.
"""

import math
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from medosjepa.mcjepa.frame_features import FrameFeatures, appearance_of

_TIME_SCALES = (1, 3, 9, 27, 81, 243, 729, math.inf)  # in samples
_MOTION_SLOTS = (slice(2, 3), slice(3, 4))  # the means over about 3 samples, and 9


@dataclass(frozen=True)
class Recall:
    """What is remembered at each of B samples, in K slots. The first slot is the present."""

    visual: Tensor  # (B, K, features), as in `FrameFeatures`
    ages: Tensor  # (B, K), each slot's mean age in seconds. NaN marks an empty one
    mean_appearance: Tensor  # (B, 2 width), the mean over the video so far
    mean_age: Tensor  # (B,), that mean's age in seconds
    motion_slots: tuple[slice, slice]  # those whose motion the linear read-outs see


class Memory(Protocol):
    """What is kept of one video's samples."""

    def add(self, features: FrameFeatures, times: Tensor) -> Recall:
        """Take in the next samples, at (n,) seconds. A `copy.copy` of the memory is unaffected."""

    def of_stills(self, features: FrameFeatures) -> Recall:
        """The memory of B videos, each of which has only this sample."""


class LeakyMemory:
    """The exact memory of one video, which is given its samples in order.

    Args:
        sample_rate: in Hz. It turns the time scales into seconds.
    """

    def __init__(self, sample_rate: float, device: torch.device) -> None:
        self._forgetting = torch.tensor([sample_rate / each for each in _TIME_SCALES]).to(device)
        # For each time scale: the sum of the weights, the mean, and the mean age.
        self._weights = torch.zeros_like(self._forgetting)
        self._means = torch.zeros(len(_TIME_SCALES), 1, device=device)
        self._ages = torch.zeros_like(self._forgetting)
        self._last_time: Tensor | None = None

    def add(self, features: FrameFeatures, times: Tensor) -> Recall:
        gaps = times.diff(prepend=times[:1] if self._last_time is None else self._last_time)
        self._last_time = times[-1:]
        means = []
        ages = []
        for sample, gap in zip(features.visual, gaps, strict=True):
            self._weights = 1 + self._weights * (-gap * self._forgetting).exp()
            share = 1 / self._weights
            self._means = self._means + (sample - self._means) * share[:, None]
            self._ages = (self._ages + gap) * (1 - share)
            means.append(self._means)
            ages.append(self._ages)
        return self._recall(features.visual, torch.stack(means), torch.stack(ages))

    def estimate(self, present: Tensor, drawn: Tensor, ages: Tensor, counts: Tensor) -> Recall:
        """What `add` would give, from a few of the samples. Training needs no more.

        Args:
            present: (B, features), `FrameFeatures.visual`.
            drawn: (B, M, features), the same from the video's start up to the present.
            ages: (B, M), their ages in seconds.
            counts: (B, M), how many samples each stands for.
        """
        weights = (counts.log()[:, None] - ages[:, None] * self._forgetting[:, None]).softmax(2)
        with torch.autocast(present.device.type, enabled=False):
            return self._recall(present, weights @ drawn, (weights * ages[:, None]).sum(2))

    def of_stills(self, features: FrameFeatures) -> Recall:
        means = features.visual[:, None].expand(-1, len(_TIME_SCALES), -1)
        return self._recall(features.visual, means, means.new_zeros(means.shape[:2]))

    def _recall(self, present: Tensor, means: Tensor, ages: Tensor) -> Recall:
        return Recall(
            visual=torch.cat([present[:, None], means], 1),
            ages=torch.cat([torch.zeros_like(ages[:, :1]), ages], 1),
            mean_appearance=appearance_of(means[:, -1]),
            mean_age=ages[:, -1],
            motion_slots=_MOTION_SLOTS,
        )


class MeanOnlyMemory(LeakyMemory):
    """The ablation: earlier slots are empty. The video's mean stays, for relative appearance."""

    def _recall(self, present: Tensor, means: Tensor, ages: Tensor) -> Recall:
        recall = super()._recall(present, means, torch.full_like(ages, torch.nan))
        return replace(recall, mean_age=ages[:, -1])
