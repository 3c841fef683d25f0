"""The forecasts of format 2's step chain, which is rolled out from each of its stages."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from medosjepa.core.constants import STEP_CHANGE_CAP
from medosjepa.medos.course.step_chain import StepChain

HORIZONS = np.geomspace(0.25, 86_400, 160)  # seconds, to which the chain is rolled out
_TAYLOR_TERMS = 18  # they reach double precision for a matrix whose norm is at most 1


def rollouts_of(chain: StepChain, beliefs: Tensor) -> dict[str, Tensor]:
    """The next step's probabilities, and the median minutes, from beliefs (n, N)."""
    rates = chain.rates.cpu().double().numpy()
    next_steps, in_step, in_operation = _rollouts(rates.tobytes(), chain.stages)

    def median_minutes(survival: np.ndarray) -> np.ndarray:
        passed = (beliefs.numpy() @ survival > 0.5).sum(1)
        return HORIZONS[passed.clip(max=len(HORIZONS) - 1)] / 60

    forecasts = {
        "next_step": beliefs.numpy() @ next_steps,
        "step_change": median_minutes(in_step).clip(max=STEP_CHANGE_CAP),
        "remaining": median_minutes(in_operation),
    }
    return {name: torch.from_numpy(values).float() for name, values in forecasts.items()}


@lru_cache(2)
def _rollouts(content: bytes, stages: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From each stage: the next step's probabilities, and the step's and operation's survival."""
    values = np.frombuffer(content)
    rates = values.reshape(math.isqrt(len(values)), -1)
    step_of = np.arange(len(rates)) // stages
    within = rates * (step_of[:, None] == step_of)
    to_steps = (rates - within).reshape(len(rates), -1, stages).sum(-1)
    exits = np.column_stack([to_steps, -rates.sum(1)])
    next_steps = np.linalg.solve(1e-12 * np.eye(len(within)) - within, exits.clip(min=0))
    return next_steps, _survival(within), _survival(rates)


def _survival(rates: np.ndarray) -> np.ndarray:
    """The row sums of exp(rates * t) for each t of HORIZONS: (N, horizons).

    Each horizon is a whole number of short ticks and a rest. A Taylor series covers the rest, and
    the ticks take one squaring of a matrix for each binary digit, which all horizons share.
    """
    tick = 1 / max(abs(rates).sum(1).max(), 1 / HORIZONS[-1])
    ticks, rest = np.divmod(HORIZONS, tick)
    term = np.ones((len(rates), len(HORIZONS)))
    survival = term.copy()
    for order in range(1, _TAYLOR_TERMS + 1):
        term = rates @ term * (rest / order)
        survival += term
    power = torch.linalg.matrix_exp(torch.from_numpy(rates * tick)).numpy().clip(min=0)
    for _ in range(math.frexp(ticks[-1])[1]):
        ticks, digit = np.divmod(ticks, 2)
        survival[:, digit == 1] = power @ survival[:, digit == 1]
        power = power @ power
    return survival
