"""What the heads see of earlier frames: leaky means of the features, on a few time scales.

Each mean weighs a sample by exp(-age / its time scale), so it is updated in constant time and
space. The last never forgets.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from medosjepa.mcjepa.frame_features import FrameFeatures, appearance_of

_MOTION_SCALES = (3, 9)  # in samples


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
        """Take in the next samples, at (n,) seconds."""

    def of_stills(self, features: FrameFeatures) -> Recall:
        """The memory of B videos, each of which has only this sample."""


class LeakyMemory:
    """The exact memory of one video, which is given its samples in order.

    Args:
        sample_rate: in Hz. It turns the time scales into seconds.
        scales: in samples.
    """

    def __init__(
        self,
        sample_rate: float,
        device: torch.device,
        scales: tuple[float, ...] = (*_MOTION_SCALES, math.inf),
    ) -> None:
        self._forgetting = torch.tensor([sample_rate / each for each in scales]).to(device)
        first, second = (1 + scales.index(each) for each in _MOTION_SCALES)
        self._motion_slots = (slice(first, first + 1), slice(second, second + 1))
        # For each time scale: the sum of the weights, the mean, and the mean age.
        weights = torch.zeros_like(self._forgetting)
        self.state = {"weights": weights, "means": weights[:, None], "ages": weights}
        self.state["time"] = weights[0]

    def add(self, features: FrameFeatures, times: Tensor) -> Recall:
        state = self.state
        since = times - state["time"]
        ages = (times[:, None] - times).clamp(min=0)  # (n, n), of the column's at the row's time
        rows = torch.arange(len(times), device=times.device)
        new = (-ages[:, None] * self._forgetting[:, None]).exp() * (rows[:, None] >= rows)[:, None]
        old = state["weights"] * (-since[:, None] * self._forgetting).exp()  # (n, scales)
        weights = old + new.sum(2)
        means = (old[..., None] * state["means"] + new @ features.visual) / weights[..., None]
        mean_ages = (
            old * (state["ages"] + since[:, None]) + (new * ages[:, None]).sum(2)
        ) / weights
        state |= {
            "weights": weights[-1],
            "means": means[-1],
            "ages": mean_ages[-1],
            "time": times[-1],
        }
        return self._recall(features.visual, means, mean_ages)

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
        means = features.visual[:, None].expand(-1, len(self._forgetting), -1)
        return self._recall(features.visual, means, means.new_zeros(means.shape[:2]))

    def _recall(self, present: Tensor, means: Tensor, ages: Tensor) -> Recall:
        return Recall(
            visual=torch.cat([present[:, None], means], 1),
            ages=torch.cat([torch.zeros_like(ages[:, :1]), ages], 1),
            mean_appearance=appearance_of(means[:, -1]),
            mean_age=ages[:, -1],
            motion_slots=self._motion_slots,
        )
