"""The step chain: the order and the pace of steps, as a hidden semi-Markov model.

Each step is a run of stages in a Markov chain in continuous time, so its duration follows an Erlang
distribution (Russell and Cook, ICASSP 1987). Filtering and smoothing are the forward and backward
algorithms (Rabiner, Proceedings of the IEEE 1989), and rolling the chain out gives the forecasts.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from medosjepa.core.constants import STEP_CHANGE_CAP
from medosjepa.medos.calibration import Calibration
from medosjepa.medos.chain_dynamics import HORIZONS, dynamics_of

_STAGES = 3  # in each step
_MAX_STAGED_STEPS = 60  # with more classes, each is one stage, which keeps the chain small
_PSEUDOCOUNT = 0.05  # of every change of step, so that one which training lacked stays possible
_JUMPS = 0.1  # expected jumps to an arbitrary stage, over the training videos' total duration
_TINY = 1e-30  # it keeps a belief from being all zeros
Evidence = tuple[np.ndarray | float, int]  # the sum of a video's log-probabilities, and their count
# It is called with one video's samples in order: the step head's log-probabilities (n, C), the gaps
# (n,) in seconds since each one's predecessor, and the times (n,). It gives probabilities (n, C).
StepFilter = Callable[[Tensor, np.ndarray, np.ndarray], Tensor]


class StepChain(nn.Module):
    """The chain's parameters, for C steps and N stages in all."""

    # (N, N), transitions a second from the row's stage to the column's. A row's sum, negated,
    # is the rate at which the operation ends there.
    rates: Tensor
    first: Tensor  # (N,), the distribution at an operation's start
    anywhere: Tensor  # (N,), the distribution at a random moment
    prior: Tensor  # (C,), the frequency of each step among the training labels
    typical_seconds: Tensor  # a scalar: the median duration of a step

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.stages = _STAGES if steps <= _MAX_STAGED_STEPS else 1
        states = steps * self.stages
        self.register_buffer("rates", torch.zeros(states, states))
        self.register_buffer("first", torch.full((states,), 1 / states))
        self.register_buffer("anywhere", torch.full((states,), 1 / states))
        self.register_buffer("prior", torch.full((steps,), 1 / steps))
        self.register_buffer("typical_seconds", torch.tensor(60.0))

    def fit(self, videos: Sequence[tuple[np.ndarray, np.ndarray, bool]], period: float) -> None:
        """Estimate the chain by counting.

        Args:
            videos: for each, the times (n,) in seconds and the classes (n,) of its labelled
                samples, and whether those reach the operation's end.
            period: the seconds that one sample lasts.
        """
        count = len(self.prior)
        changes = np.zeros((count, count + 1))  # the last column is the end
        first = np.zeros(count)
        labels = np.zeros(count)
        durations: list[list[float]] = [[] for _ in range(count)]
        for times, steps, reaches_end in videos:
            starts = np.flatnonzero(np.diff(steps, prepend=-1))
            order = steps[starts]
            seconds = np.diff(times[starts], append=times[-1:] + period)
            for step, duration in zip(order, seconds, strict=True):
                durations[step].append(max(duration, period))
            visited = np.append(order, count) if reaches_end else order
            np.add.at(changes, (visited[:-1], visited[1:]), 1)
            first[order[:1]] += 1
            labels += np.bincount(steps, minlength=count)
        occurs = labels > 0  # the chain never enters a class that training lacked
        # Durations have a long tail, and one slow operation must not set the pace of all.
        pace = np.array([np.exp(np.log(each or [period]).mean()) for each in durations])
        visits = np.array([len(each) for each in durations])
        may_follow = np.append(occurs, changes[:, -1].any()) * (1 - np.eye(count, count + 1))
        changes += _PSEUDOCOUNT * may_follow
        exits = changes.sum(1).clip(min=_PSEUDOCOUNT)
        # A step that was cut off by its video's end lasts longer than it was seen to.
        speed = self.stages / pace * np.minimum(exits / visits.clip(min=1), 1)
        anywhere = np.repeat(visits * pace, self.stages)
        anywhere /= anywhere.sum()

        rates = np.kron(np.diag(speed), np.eye(self.stages, k=1))
        leaving = changes / exits[:, None] * speed[:, None]
        last_stages = slice(self.stages - 1, None, self.stages)
        rates[last_stages, :: self.stages] += leaving[:, :count]
        rates += _JUMPS / sum(map(sum, durations)) * anywhere
        np.fill_diagonal(rates, 0)
        outflow = rates.sum(1)
        outflow[last_stages] += leaving[:, count]
        start = np.kron((first + _PSEUDOCOUNT) * occurs, np.eye(self.stages)[0])
        self.rates.copy_(torch.tensor(rates - np.diag(outflow)))
        self.first.copy_(torch.tensor(start / start.sum()))
        self.anywhere.copy_(torch.tensor(anywhere))
        self.prior.copy_(torch.tensor((labels + 1) / (labels + 1).sum()))
        self.typical_seconds.fill_(float(np.median(np.concatenate(durations))))


class ChainInference:
    """Inference in a `StepChain`. The work is small and sequential, so it is done in NumPy.

    A belief is (..., N), a distribution over the stages.

    Args:
        memory: the exponent on the past belief. 1 is Bayes' rule, and 0 is no filter.
    """

    def __init__(self, chain: StepChain, memory: float) -> None:
        self._stages = chain.stages
        self._memory = memory
        rates, self._first, self._anywhere, self._prior = (
            each.cpu().double().numpy()
            for each in (chain.rates, chain.first, chain.anywhere, chain.prior)
        )
        self._dynamics = dynamics_of(rates.tobytes(), chain.stages)
        self._transition = self._dynamics.transition

    def start(self, starts_at: float | None) -> np.ndarray:
        """The belief before any picture, so many seconds into an operation, or at any moment."""
        if starts_at is None:
            return self._anywhere
        return _normalised(self._first @ self._transition(starts_at) + _TINY * self._anywhere)

    def likelihoods(
        self,
        log_probs: np.ndarray,
        gaps: np.ndarray,
        evidence_seconds: np.ndarray | float,
        past: Evidence = (0.0, 0),
    ) -> np.ndarray:
        """The evidence of n samples on each stage, (..., n, N).

        Neighbouring frames repeat each other's mistakes, so a sample counts for less the sooner it
        follows the one before. The first sample's full weight is then spread over the mean of all
        samples so far, so that one frame cannot decide a whole clip.

        Args:
            log_probs: (n, C), from the step head.
            gaps: (n,), the seconds since the previous sample, and infinity for a video's first.
            evidence_seconds: a scalar or (..., 1): the time after which a sample counts as new.
            past: of the video's earlier samples.
        """
        total, count = past
        sums = total + np.vstack([np.zeros_like(log_probs[:1]), log_probs]).cumsum(0, np.float64)
        means = sums / np.arange(count, count + len(sums)).clip(min=1)[:, None]
        weights = np.maximum(-np.expm1(-gaps / evidence_seconds), 1 - self._memory)[..., None]
        # The head's probabilities already include the prior, so it is divided out here.
        own = log_probs - np.log(self._prior)
        logits = own * weights + np.diff(means, axis=0) * (1 - weights)
        return np.exp(logits - logits.max(-1, keepdims=True)).repeat(self._stages, -1) + 1e-12

    def filtered(self, belief: np.ndarray, likelihoods: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        """The beliefs (..., n, N) after each sample, given the belief before the first."""
        beliefs = np.empty_like(likelihoods)
        for row, gap in enumerate(gaps.round(3).tolist()):
            if gap < np.inf:
                belief = belief @ self._transition(gap) + _TINY * self._anywhere
            if self._memory < 1:
                prior = self._prior.repeat(self._stages)
                belief = belief**self._memory * prior ** (1 - self._memory)
            belief = beliefs[..., row, :] = _normalised(belief * likelihoods[..., row, :])
        return beliefs

    def smoothed(
        self, beliefs: np.ndarray, likelihoods: np.ndarray, gaps: np.ndarray
    ) -> np.ndarray:
        """A whole video's `filtered` beliefs (n, N), each given the later samples too."""
        future = np.ones_like(beliefs)
        for row in range(len(gaps) - 1, 0, -1):
            backward = self._transition(round(gaps[row], 3)) @ (future[row] * likelihoods[row])
            future[row - 1] = _normalised((backward + _TINY) ** self._memory)
        return _normalised(beliefs * future + _TINY * self._anywhere)

    def steps(self, beliefs: np.ndarray) -> np.ndarray:
        """The probability of each step, (..., C)."""
        return beliefs.reshape(*beliefs.shape[:-1], -1, self._stages).sum(-1)

    def forecasts(self, beliefs: np.ndarray) -> dict[str, np.ndarray]:
        """Roll beliefs (n, N) out.

        Returns:
            "next_step" (n, C + 1), the probability of each step and then of the operation's end,
            and the median minutes (n,) until the "step_change" and "remaining" until that end.
        """
        next_steps, in_step, in_operation = self._dynamics.rollouts

        def median_minutes(survival: np.ndarray) -> np.ndarray:
            passed = (beliefs @ survival > 0.5).sum(1)
            return HORIZONS[passed.clip(max=len(HORIZONS) - 1)] / 60

        return {
            "next_step": beliefs @ next_steps,
            "step_change": median_minutes(in_step).clip(max=STEP_CHANGE_CAP),
            "remaining": median_minutes(in_operation),
        }


class ChainFilter:
    """The `StepFilter` of a step chain, which also forecasts and smooths.

    Args:
        starts_at: the seconds of the operation that have passed at the video's time 0, if known.
    """

    def __init__(
        self, chain: ChainInference, calibration: Calibration, starts_at: float | None
    ) -> None:
        self._chain = chain
        self._calibration = calibration
        self._starts_at = starts_at
        self._beliefs = np.empty(0)  # (n, N), after each sample of the last call
        self._evidence: Evidence = (0.0, 0)

    def __call__(self, log_probs: Tensor, gaps: np.ndarray, times: np.ndarray) -> Tensor:
        evidence = log_probs.cpu().numpy()
        seconds = self._calibration["evidence_seconds"]
        likelihoods = self._chain.likelihoods(evidence, gaps, seconds, self._evidence)
        total, count = self._evidence
        self._evidence = total + evidence.sum(0, np.float64), count + len(evidence)
        before = self._beliefs[-1] if count else self._first_belief(times[0])
        self._beliefs = self._chain.filtered(before, likelihoods, gaps)
        steps = tempered(self._chain.steps(self._beliefs), self._calibration["temperature"])
        return torch.from_numpy(steps).float()

    def forecasts(self) -> dict[str, np.ndarray]:
        """`ChainInference.forecasts` for the samples of the last call."""
        return self._chain.forecasts(self._beliefs)

    def smoothed(self, times: np.ndarray, log_probs: np.ndarray) -> np.ndarray:
        """The steps' probabilities (n, C) of a whole video, each given its past and its future."""
        chain = self._chain
        gaps = np.diff(times, prepend=-np.inf)
        likelihoods = chain.likelihoods(log_probs, gaps, self._calibration["evidence_seconds"])
        beliefs = chain.filtered(self._first_belief(times[0]), likelihoods, gaps)
        steps = chain.steps(chain.smoothed(beliefs, likelihoods, gaps))
        return tempered(steps, self._calibration["temperature_offline"]).astype(np.float32)

    def _first_belief(self, time: float) -> np.ndarray:
        return self._chain.start(None if self._starts_at is None else self._starts_at + time)


def tempered(probs: np.ndarray, temperature: float) -> np.ndarray:
    """Temperature scaling (Guo et al., ICML 2017) of probabilities (..., C)."""
    return _normalised(probs ** (1 / temperature))


def _normalised(values: np.ndarray) -> np.ndarray:
    return values / values.sum(-1, keepdims=True)
