"""How long until something happens, as a hazard in each of a row of time bins.

Hazards hold a whole distribution, so one model gives both an estimate and its interval, and they
can learn from a video that ends before the event (Gensheimer and Narasimhan, PeerJ 2019).
"""

import torch
from torch import Tensor, nn

from medosjepa.core.constants import STEP_CHANGE_CAP

SOON = 17  # bins, from about a second to STEP_CHANGE_CAP. Each ends √2 times as late as the last
LATER = 31  # the same bins, and on to 10.7 hours
SHAPES = 4  # numbers that correct one event's hazards, smoothly over the bins
_OVERALL = 0.5  # videos' worth of the overall distribution that each stage's is mixed with


class Waits(nn.Module):
    """The waits for E events, as counted in each of the step chain's N stages."""

    happened: Tensor  # (N, E, bins), the share of a stage's samples whose event fell in a bin
    passed: Tensor  # the same, of those whose event came later
    beyond: Tensor  # (E,), the weight in an estimate of a wait that passes the last bin
    tail: Tensor  # a scalar: the share of the distribution on each side of an interval
    edges: Tensor  # (bins + 1,), minutes
    shapes: Tensor  # (SHAPES, bins)

    def __init__(self, stages: int, events: int, bins: int) -> None:
        super().__init__()
        self.register_buffer("happened", torch.ones(stages, events, bins))
        self.register_buffer("passed", torch.ones(stages, events, bins))
        self.register_buffer("beyond", torch.ones(events))
        self.register_buffer("tail", torch.tensor(0.1))
        ends = STEP_CHANGE_CAP * 2 ** ((torch.arange(bins) + 1 - SOON) / 2)
        self.register_buffer("edges", torch.cat([torch.zeros(1), ends]), persistent=False)
        # Tents, spread over the bins in which most waits end.
        places = (torch.arange(bins) - (0 if bins == SOON else 8)).clamp(0, 16)
        distances = places * (SHAPES - 1) / 16 - torch.arange(SHAPES)[:, None]
        self.register_buffer("shapes", (1 - distances.abs()).clamp(min=0), persistent=False)

    def outcomes(self, minutes: Tensor) -> Tensor:
        """(..., E, bins): 1 in the bin of (..., E) `minutes`, 0 before it, and NaN after it.

        A wait that is unknown (NaN), or 0 since the thing is present, has NaN throughout.
        """
        minutes = minutes[..., None]
        return torch.where(
            minutes > self.edges[:-1], (minutes < self.edges[1:] + 1e-6).float(), torch.nan
        )

    def fit(self, stages: Tensor, minutes: Tensor, videos: int) -> None:
        """Count (n, E) waits by their samples' (n,) stages, which are negative where unknown."""
        count, events, bins = self.happened.shape
        in_bin = torch.bucketize(minutes.contiguous(), self.edges[1:].cpu() + 1e-6)
        cells = (stages[:, None] * events + torch.arange(events)) * (bins + 1) + in_bin
        cells = cells[(stages[:, None] >= 0) & (minutes > 0)]
        counts = cells.bincount(minlength=count * events * (bins + 1)).view(count, events, -1)
        sizes = stages[stages >= 0].bincount(minlength=count)[:, None, None]
        totals = counts.sum(0)
        overall = totals / sizes.sum().clamp(min=1)
        shares = counts / sizes.clamp(min=1) + _OVERALL / videos * overall
        self.beyond.copy_(((totals[:, :-1].sum(1) + 1) / (totals[:, -1] + 1)).clamp(max=1))
        self.happened.copy_(shares[..., :-1] + 1e-7)
        self.passed.copy_(shares.flip(2).cumsum(2).flip(2)[..., 1:] + 1e-5)

    def hazards(self, beliefs: Tensor) -> Tensor:
        """(..., E, bins), given the stages' probabilities (..., N)."""
        happened, passed = (beliefs @ each.flatten(1) for each in (self.happened, self.passed))
        return (happened / (happened + passed)).unflatten(-1, self.happened.shape[1:])

    def estimates(self, hazards: Tensor) -> Tensor:
        """The minutes (n, E, 3) until each event: an interval's low end, an estimate, its high end.

        Most of the time a given event is far off, so a plain median would seldom announce it. This
        is the median after training's waits inside and beyond the bins are made to weigh alike,
        which is the estimate with the least wMAE (Rivoir et al., MICCAI 2020).
        """
        later = (1 - hazards).clamp(min=1e-9).log().sum(-1).exp()
        middle = (1 - later + self.beyond * later) / 2
        levels = torch.stack([0 * middle + self.tail, middle, 0 * middle + 1 - self.tail], -1)
        return self.quantiles(hazards, levels[:, :, None])

    def quantiles(self, hazards: Tensor, levels: Tensor) -> Tensor:
        """The minutes (n, E, L) by which each event has happened with probabilities `levels`.

        Those are (L,), or (n, E, 1, L).
        """
        after = (1 - hazards).clamp(min=1e-9).log().cumsum(-1).exp()
        before = torch.cat([torch.ones_like(after[..., :1]), after[..., :-1]], -1)
        # The share of each bin that passes first. Within a bin, any time is as likely.
        shares = (before[..., None] - 1 + levels) / (before - after).clamp(min=1e-9)[..., None]
        widths = self.edges[1:] - self.edges[:-1]
        return (shares.clamp(0, 1) * widths[:, None]).sum(-2).clamp(max=self.edges[-1])
