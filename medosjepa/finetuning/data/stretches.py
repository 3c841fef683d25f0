"""The past that a training sample is given: a stretch of its video that begins anywhere."""

from dataclasses import dataclass

import torch
from torch import Tensor

from medosjepa.compute.rng import BatchRNG
from medosjepa.finetuning.data.training_set import TrainingSet

_DRAWS = 24  # earlier samples from which a stretch's memory is estimated
_LATE_SHARE = 0.5  # the probability that a stretch is drawn to begin after its video's start


@dataclass(frozen=True)
class Stretches:
    """B stretches that end at the batch's samples, with M samples drawn from each."""

    rows: Tensor  # (B, M), indices into the training set
    ages: Tensor  # (B, M), seconds before the stretch's end
    counts: Tensor  # (B, M), how many samples each stands for, up to a factor
    is_single: Tensor  # (B,) bool, whether the stretch is only its last sample


def draw_stretches(data: TrainingSet, rows: Tensor, rng: BatchRNG) -> Stretches:
    """Stretches that end at `rows` (B,). The cost is the same however long they are."""
    count = len(rows)
    available = rows - data.first_rows[rows] + 1
    # Log-uniform lengths make a single picture, a minute and an hour about equally usual.
    wanted = ((data.video_lengths[rows] + 1) ** rng.uniform(0, 1, count)).long()
    is_late = (rng.bernoulli(_LATE_SHARE, count) > 0) & (wanted <= available)
    lengths = torch.where(is_late, wanted, available)[:, None]
    # The lags are log-uniform too, one from each of _DRAWS strata, so every time scale gets some.
    strata = (torch.arange(_DRAWS, device=rows.device) + rng.uniform(0, 1, count, _DRAWS)) / _DRAWS
    lags = ((lengths + 1) ** strata).long().minimum(lengths) - 1
    drawn = rows[:, None] - lags
    return Stretches(
        rows=drawn,
        ages=data.times[rows, None] - data.times[drawn],
        counts=1 / (1 / (lags + 1)).log1p(),  # the inverse of each lag's probability
        is_single=lengths[:, 0] == 1,
    )
