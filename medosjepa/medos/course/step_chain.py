"""The step chain: the order and the pace of steps, as a hidden semi-Markov model.

Each step is a run of stages in a Markov chain in continuous time, so its duration follows an Erlang
distribution (Russell and Cook, ICASSP 1987). Filtering and smoothing are the forward and backward
algorithms (Rabiner, Proceedings of the IEEE 1989).
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medosjepa.medos.calibration import Calibration

USUAL_EVIDENCE = 1 / 8  # of a typical step's duration, after which a sample counts as new
_STAGES = 3  # in each step
_MAX_STAGED_STEPS = 60  # with more classes, each is one stage, which keeps the chain small
_PSEUDOCOUNT = 0.05  # of every change of step, so that one which training lacked stays possible
_JUMPS = 0.1  # expected jumps to an arbitrary stage, over the training videos' total duration
_TINY = 1e-30  # it keeps a belief from being all zeros


def stages_in_each(steps: int) -> int:
    return _STAGES if steps <= _MAX_STAGED_STEPS else 1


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
        self.stages = stages_in_each(steps)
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
    """Inference in a `StepChain`. The work is small and sequential, so it is done on the CPU.

    A belief is (..., N), a distribution over the stages. All tensors are float64.

    Args:
        memory: the exponent on the past belief. 1 is Bayes' rule, and 0 is no filter.
    """

    def __init__(self, chain: StepChain, memory: float) -> None:
        self._stages = chain.stages
        self._memory = memory
        self.rates, self._first, self._anywhere, self.prior = (
            each.cpu().double() for each in (chain.rates, chain.first, chain.anywhere, chain.prior)
        )
        over = _transitions(self.rates.numpy().tobytes())
        # For (n,) durations, the probabilities of going from the row's stage to the column's.
        self.transitions: Callable[[Tensor], list[Tensor]] = lambda seconds: [
            over(round(each, 3)) for each in seconds.tolist()
        ]

    def start(self, seconds: Tensor) -> Tensor:
        """The belief before any picture, so many seconds into an operation, or NaN for anywhere."""
        (transition,) = self.transitions(seconds.nan_to_num()[None])
        known = _normalised(self._first @ transition + _TINY * self._anywhere)
        return torch.where(seconds.isnan(), self._anywhere, known)

    def likelihoods(
        self,
        log_probs: Tensor,
        gaps: Tensor,
        evidence_seconds: Tensor | float,
        total: Tensor | float = 0.0,
        count: Tensor | int = 0,
    ) -> Tensor:
        """The evidence of n samples on each stage, (..., n, N).

        Neighbouring frames repeat each other's mistakes, so a sample counts for less the sooner it
        follows the one before. The first sample's full weight is then spread over the mean of all
        samples so far, so that one frame cannot decide a whole clip.

        Args:
            log_probs: (..., n, C), from the step head.
            gaps: (n,), the seconds since the previous sample, and infinity for a video's first.
            evidence_seconds: a scalar or (..., 1): the time after which a sample counts as new.
            total, count: the sum of the video's earlier log-probabilities, and their number.
        """
        sums = total + torch.cat([0 * log_probs[..., :1, :], log_probs], -2).cumsum(-2)
        means = sums / (count + torch.arange(len(gaps) + 1)).clamp(min=1)[:, None]
        weights = (1 - (-gaps / evidence_seconds).exp()).clamp(min=1 - self._memory)[..., None]
        # The head's probabilities already include the prior, so it is divided out here.
        own = log_probs - self.prior.log()
        logits = own * weights + (means[..., 1:, :] - means[..., :-1, :]) * (1 - weights)
        return self._by_stage((logits - logits.amax(-1, keepdim=True)).exp()) + 1e-12

    def filtered(self, belief: Tensor, likelihoods: Tensor, gaps: Tensor) -> Tensor:
        """The beliefs (..., n, N) after each sample, given the belief before the first."""
        transitions = self.transitions(gaps.nan_to_num(posinf=0))
        floor = _TINY * self._anywhere
        if self._memory < 1:
            likelihoods = likelihoods * self._by_stage(self.prior) ** (1 - self._memory)
        beliefs = []
        for transition, likelihood in zip(transitions, likelihoods.unbind(-2), strict=True):
            belief = belief @ transition + floor
            belief = _normalised((self._faded(belief) if self._memory < 1 else belief) * likelihood)
            beliefs.append(belief)
        return torch.stack(beliefs, -2)

    def smoothed(self, beliefs: Tensor, likelihoods: Tensor, gaps: Tensor) -> Tensor:
        """A whole video's `filtered` beliefs (n, N), each given the later samples too."""
        future = [torch.ones_like(beliefs[0])]
        pairs = zip(self.transitions(gaps[1:]), likelihoods[1:], strict=True)
        for transition, likelihood in reversed(list(pairs)):
            future.append(
                _normalised((transition @ (future[-1] * likelihood) + _TINY) ** self._memory)
            )
        return _normalised(beliefs * torch.stack(future[::-1]) + _TINY * self._anywhere)

    def steps(self, beliefs: Tensor) -> Tensor:
        """The probability of each step, (..., C)."""
        return beliefs.unflatten(-1, (-1, self._stages)).sum(-1)

    def _faded(self, belief: Tensor) -> Tensor:
        """The belief with less certainty of the step, but as much of how far that step has come.

        What the other steps gain goes to their first stages, since they would only now begin.
        """
        steps = self.steps(belief)
        likeliest = steps.amax(-1, keepdim=True)
        gains = (steps / likeliest) ** self._memory - steps / likeliest
        return belief / likeliest + F.pad(gains[..., None], (0, self._stages - 1)).flatten(-2)

    def _by_stage(self, values: Tensor) -> Tensor:
        return values[..., None].expand(*values.shape, self._stages).flatten(-2)


class ChainFilter:
    """The step filter of one video. `state` has all that it knows, and starts as zeros.

    Args:
        start: the seconds of the operation that have passed at the video's time 0, or NaN.
    """

    def __init__(self, chain: ChainInference, calibration: Calibration, start: Tensor) -> None:
        self.chain = chain
        self._seconds = calibration["evidence_seconds"]
        self._temperatures = calibration["temperature"], calibration["temperature_offline"]
        self.start = start
        self.state = {
            "belief": 0 * chain.rates[0],
            "total": 0 * chain.prior,
            "count": torch.tensor(0),
        }

    def __call__(self, log_probs: Tensor, gaps: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
        """The stages' beliefs (n, N) and the steps' probabilities (n, C), for the next samples.

        Args:
            log_probs: (n, C), from the step head.
            gaps: (n,), the seconds since each sample's predecessor, at (n,) `times`.
        """
        chain, state = self.chain, self.state
        evidence = log_probs.cpu().double()
        likelihoods = chain.likelihoods(
            evidence, gaps, self._seconds, state["total"], state["count"]
        )
        is_first = state["count"] == 0
        first = chain.start(torch.where(is_first, self.start + times[0], 0))
        beliefs = chain.filtered(torch.where(is_first, first, state["belief"]), likelihoods, gaps)
        state["belief"] = beliefs[-1]
        state["total"] = state["total"] + evidence.sum(0)
        state["count"] = state["count"] + len(evidence)
        return beliefs.float(), tempered(chain.steps(beliefs), self._temperatures[0]).float()

    def smoothed(self, times: Tensor, log_probs: Tensor) -> Tensor:
        """The steps' probabilities (n, C) of a whole video, each given its past and its future."""
        chain = self.chain
        gaps = times.diff(prepend=times[:1] - math.inf)
        likelihoods = chain.likelihoods(log_probs.double(), gaps, self._seconds)
        beliefs = chain.filtered(chain.start(self.start + times[0]), likelihoods, gaps)
        steps = chain.steps(chain.smoothed(beliefs, likelihoods, gaps))
        return tempered(steps, self._temperatures[1]).float()


def tempered(probs: Tensor, temperature: Tensor | float) -> Tensor:
    """Temperature scaling (Guo et al., ICML 2017) of probabilities (..., C)."""
    return _normalised(probs ** (1 / temperature))


def _normalised(values: Tensor) -> Tensor:
    return values / values.sum(-1, keepdim=True)


@lru_cache(4)
def _transitions(rates: bytes) -> Callable[[float], Tensor]:
    """A chain's transition over some seconds. All videos share them, by their rates' bytes."""
    values = torch.tensor(np.frombuffer(rates))
    matrix = values.view(math.isqrt(len(values)), -1)
    return lru_cache(64)(lambda seconds: torch.linalg.matrix_exp(matrix * seconds).clamp(min=0))
