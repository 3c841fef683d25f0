"""MedOS's first design, for inference only. Models of format 1 have it.

It remembers samples at fixed lags, filters the step with a plain Markov chain, and takes a video's
start for the operation's. It has no forecasts, surprise or calibration.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from medosjepa.core.errors import UserError
from medosjepa.core.settings.medos import MedOSConfig
from medosjepa.formats.design_2 import (
    TIME_FEATURES,
    Design2,
    design_2_parts,
    time_features,
    with_wider_readouts,
)
from medosjepa.mcjepa.frame_features import FrameFeatures, appearance_of
from medosjepa.medos.answers import Answers
from medosjepa.medos.course.learned import Course
from medosjepa.medos.memory import Recall
from medosjepa.medos.network import EMPHASIS, Observation

_LAGS = (0, 1, 2, 3, 4, 5, 6, 8, 12, 16, 32, 64)  # of the memory's slots, in samples
_MOTION_SLOTS = (slice(0, 6), slice(6, 10))  # 0 to 5 samples back, and 6 to 16


class Design1(Design2):
    """A MedOS with the first design's memory and step filter."""

    shows_salience = False
    shows_surprise = False

    def __init__(self, config: MedOSConfig, layers: int) -> None:
        parts = replace(design_2_parts(config), memory=LaggedMemory, step_chain=None)
        super().__init__(config, layers, with_wider_readouts(parts, ["step"], TIME_FEATURES))
        if "step" in self.readouts:
            steps = len(config.vocabulary.steps)
            self.step_filter = MarkovChain(steps, config.heads.step_memory or 0.0)
        # Its files hold no calibration. Its settings fix every share that it uses.
        for name, value in list(self.calibration.named_buffers()):
            self.calibration.register_buffer(name, value, persistent=False)
        # With relative appearance a single picture is its own mean, so nothing is left of it.
        self.tells_stills_apart = not config.heads.relative_appearance

    def checked_start(self, starts_at: float | None) -> float:
        if super().checked_start(starts_at):
            raise UserError(
                "This model is from an earlier release, and takes every video's start for the "
                "operation's. Fine-tune again into a new folder."
            )
        return 0.0

    def new_course(self, start: Tensor) -> Course:
        if "step" not in self.readouts:
            return super().new_course(start)
        return MarkovFilter(self.step_filter)

    def _direct_inputs(self, visual: Tensor, observation: Observation) -> dict[str, Tensor]:
        """The step's linear read-out also sees the clock."""
        inputs = super()._direct_inputs(visual, observation)
        clock = EMPHASIS * time_features(observation.time)
        return inputs | {"step": torch.cat([inputs["step"], clock], 1)}

    def _trust_in_mean(self, recall: Recall) -> Tensor:
        """The video's whole mean is taken off, from its first sample on."""
        return torch.ones_like(recall.mean_age[:, None])


class LaggedMemory:
    """A `Memory` of one video's samples at each of _LAGS, and of their mean."""

    def __init__(self, device: torch.device) -> None:
        self._lags = torch.tensor(_LAGS, device=device)
        self._visual = torch.zeros(0, device=device)
        self._times = torch.zeros(0, device=device)
        self._mean = torch.zeros(1, device=device)
        self._count = 0

    def add(self, features: FrameFeatures, times: Tensor) -> Recall:
        self._visual = torch.cat([self._visual[-_LAGS[-1] :], features.visual])
        self._times = torch.cat([self._times[-_LAGS[-1] :], times])
        new = torch.arange(len(times), device=times.device)
        counts = self._count + 1 + new[:, None]
        means = self._mean + (appearance_of(features.visual) - self._mean).cumsum(0) / counts
        self._mean = means[-1]
        self._count += len(times)
        rows = len(self._times) - len(times) + new[:, None]
        exists = rows >= self._lags  # a lag may reach back before the video's start
        earlier = torch.where(exists, rows - self._lags, rows)
        ages = torch.where(exists, self._times[rows] - self._times[earlier], torch.nan)
        return Recall(self._visual[earlier], ages, means, ages[:, 0], _MOTION_SLOTS)

    def of_stills(self, features: FrameFeatures) -> Recall:
        visual = features.visual
        ages = visual.new_full((len(visual), len(_LAGS)), torch.nan)
        ages[:, 0] = 0
        slots = visual[:, None].expand(-1, len(_LAGS), -1)
        return Recall(slots, ages, appearance_of(visual), ages[:, 0], _MOTION_SLOTS)


class MarkovChain(nn.Module):
    """A Markov chain of C steps in continuous time, so samples need not be evenly spaced.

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

    def transitions(self, gaps: Tensor) -> Tensor:
        """The transition matrix (n, C, C) over each of the gaps (n,), in seconds."""
        # On a GPU, every call of matrix_exp makes the host wait, so the CPU computes these.
        rates = self.rates.cpu()
        distinct, index = gaps.cpu().unique(return_inverse=True)
        matrices = torch.stack([torch.linalg.matrix_exp(rates * gap) for gap in distinct])
        return matrices.clamp_min(0)[index].to(self.rates.device)


class MarkovFilter:
    """A `Course`: the forward algorithm (Rabiner, Proceedings of the IEEE 1989)."""

    def __init__(self, chain: MarkovChain) -> None:
        self._chain = chain
        self._belief = chain.first

    def __call__(self, answers: Answers, gaps: Tensor, times: Tensor) -> Answers:
        chain, log_probs = self._chain, answers.step_evidence
        assert log_probs is not None
        # The first sample has none before it, so its gap runs from the video's start.
        seconds = torch.where(gaps.isfinite(), gaps, times).float()
        beliefs = []
        for transition, probs in zip(chain.transitions(seconds), log_probs.exp(), strict=True):
            # The head's probabilities already include the prior, so it is divided out here.
            updated = (self._belief @ transition / chain.prior) ** chain.memory * (probs + 1e-6)
            self._belief = updated / updated.sum()
            beliefs.append(self._belief)
        return replace(answers, step=torch.stack(beliefs))
