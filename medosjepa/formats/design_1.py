"""The memory and the step filter of MedOS's first design, which models of format 1 have."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from medosjepa.core.constants import LAGS
from medosjepa.mcjepa.frame_features import FrameFeatures, appearance_of
from medosjepa.medos.memory import Recall

# This is added to the count of every transition, so that one which training lacked stays possible.
_PSEUDOCOUNT = 0.05


def gather_history(
    visual: Tensor, times: Tensor, lags: Tensor, rows: Tensor, first_rows: Tensor | int
) -> tuple[Tensor, Tensor]:
    """The features of earlier samples, at fixed lags behind each of `rows`.

    Args:
        visual: (N, features), the samples of one or more videos, laid end to end.
        times: (N,), seconds.
        lags: (K,), in samples.
        rows: (B,), the indices of the present samples.
        first_rows: (B,) or one int, the index at which each row's video starts.

    Returns:
        The features (B, K, features) and their ages (B, K) in seconds. Where a lag reaches back
        before the video's start, the age is NaN and the features are the present sample's.
    """
    earlier = rows[:, None] - lags
    exists = earlier >= (first_rows[:, None] if isinstance(first_rows, Tensor) else first_rows)
    earlier = torch.where(exists, earlier, rows[:, None])
    return visual[earlier], torch.where(exists, times[rows, None] - times[earlier], torch.nan)


def running_mean(values: Tensor, before: Tensor | float = 0.0, count: int = 0) -> Tensor:
    """The cumulative mean of rows, which can continue from an earlier call.

    Args:
        values: (N, C).
        before: (C,), the mean of the rows that came before `values`.
        count: The number of those rows.

    Returns:
        (N, C), the mean of all rows up to and including each one.
    """
    counts = count + torch.arange(1, len(values) + 1, device=values.device)
    return before + (values - before).cumsum(0) / counts[:, None]


class LaggedMemory:
    """The samples of one video at each of LAGS, and its mean. It is used as `LeakyMemory` is."""

    MOTION_SLOTS = (slice(0, 6), slice(6, 10))  # 0 to 5 samples back, and 6 to 16

    def __init__(self, device: torch.device) -> None:
        self._lags = torch.tensor(LAGS, device=device)
        self._visual = torch.zeros(0, device=device)
        self._times = torch.zeros(0, device=device)
        self._mean = torch.zeros(1, device=device)
        self._count = 0

    def add(self, features: FrameFeatures, times: Tensor) -> Recall:
        """Take in the next samples, at (n,) seconds. A shallow copy is unaffected."""
        visual = features.visual
        self._visual = torch.cat([self._visual[-LAGS[-1] :], visual])
        self._times = torch.cat([self._times[-LAGS[-1] :], times])
        rows = torch.arange(len(self._times) - len(times), len(self._times), device=times.device)
        means = running_mean(appearance_of(visual), self._mean, self._count)
        self._mean = means[-1]
        self._count += len(times)
        return Recall(*gather_history(self._visual, self._times, self._lags, rows, 0), means)

    @staticmethod
    def of_stills(features: FrameFeatures) -> Recall:
        """The memory of B videos, each of which has only this sample."""
        visual = features.visual
        ages = visual.new_full((len(visual), len(LAGS)), torch.nan)
        ages[:, 0] = 0
        return Recall(visual[:, None].expand(-1, len(LAGS), -1), ages, appearance_of(visual))


class StepFilter(nn.Module):
    """The forward algorithm of a hidden Markov model (Rabiner, Proceedings of the IEEE 1989).

    The chain runs in continuous time, so the samples need not be evenly spaced.

    Args:
        memory: The exponent on the evidence of earlier samples. A value under 1 discounts it,
            because neighbouring frames repeat each other's mistakes.
    """

    rates: Tensor  # (C, C), transitions a second from the row's class to the column's
    first: Tensor  # (C,), the distribution of a video's first class
    prior: Tensor  # (C,), the frequency of each class in training

    def __init__(self, classes: int, memory: float) -> None:
        super().__init__()
        self.memory = memory
        self.register_buffer("rates", torch.zeros(classes, classes))
        self.register_buffer("first", torch.full((classes,), 1 / classes))
        self.register_buffer("prior", torch.full((classes,), 1 / classes))

    def fit(self, videos: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Estimate the chain by counting.

        Args:
            videos: For each video, the times (n,) in seconds and the classes (n,) of its
                labelled samples.
        """
        classes = len(self.prior)
        transitions = torch.zeros(classes, classes)
        dwell_seconds = torch.ones(classes)
        first = torch.zeros(classes)
        counts = torch.zeros(classes)
        for times, steps in videos:
            transitions.index_put_((steps[:-1], steps[1:]), torch.tensor(1.0), accumulate=True)
            dwell_seconds.index_add_(0, steps[:-1], times.diff().float())
            first[steps[:1]] += 1
            counts += steps.bincount(minlength=classes)
        occurs = counts > 0  # the chain never enters a class that training lacked
        rates = ((transitions + _PSEUDOCOUNT) * occurs).fill_diagonal_(0) / dwell_seconds[:, None]
        self.rates.copy_(rates - rates.sum(1).diag())
        self.first.copy_(nn.functional.normalize((first + 0.1) * occurs, 1, 0))
        self.prior.copy_((counts + 1) / (counts + 1).sum())

    def forward(self, belief: Tensor | None, gaps: Tensor, evidence: Tensor) -> Tensor:
        """The filtered class probabilities of n successive samples.

        Args:
            belief: (C,), the last row of the previous call, or None at the start of a video.
            gaps: (n,), the seconds from the previous sample to each one.
            evidence: (n, C), the step head's probabilities for each sample.

        Returns:
            (n, C), with rows that sum to 1.
        """
        transitions = self._transitions(gaps)
        beliefs = [self.first if belief is None else belief]
        for transition, probs in zip(transitions, evidence, strict=True):
            # The head's probabilities already include the prior, so it is divided out here.
            updated = (beliefs[-1] @ transition / self.prior) ** self.memory * (probs + 1e-6)
            beliefs.append(updated / updated.sum())
        return torch.stack(beliefs[1:])

    def _transitions(self, gaps: Tensor) -> Tensor:
        """The transition matrix (n, C, C) over each of the gaps (n,), in seconds."""
        # On a GPU, every call of matrix_exp makes the host wait, so the CPU computes these.
        rates = self.rates.cpu()
        distinct, index = gaps.cpu().unique(return_inverse=True)
        matrices = torch.stack([torch.linalg.matrix_exp(rates * gap) for gap in distinct])
        return matrices.clamp_min(0)[index].to(self.rates.device)
