"""A step chain's transition matrices and survival curves. All videos share them, for speed."""

import math
from functools import cached_property, lru_cache

import numpy as np
import torch

HORIZONS = np.geomspace(0.25, 86_400, 160)  # seconds, to which the chain is rolled out
_TAYLOR_TERMS = 18  # they reach double precision for a matrix whose norm is at most 1


class ChainDynamics:
    """The exponentials of a chain's (N, N) `rates`, which has so many `stages` in each step."""

    def __init__(self, rates: np.ndarray, stages: int) -> None:
        self._rates = rates
        self._stages = stages
        # Given seconds, the (N, N) probabilities of going from the row's stage to the column's.
        self.transition = lru_cache(64)(lambda seconds: _exponential(rates * seconds))

    @cached_property
    def rollouts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """From each stage: the next step's probabilities, and the step's and operation's survival.

        Returns:
            (N, C + 1), and twice (N, horizons).
        """
        rates = self._rates
        step_of = np.arange(len(rates)) // self._stages
        within = rates * (step_of[:, None] == step_of)
        to_steps = (rates - within).reshape(len(rates), -1, self._stages).sum(-1)
        exits = np.column_stack([to_steps, -rates.sum(1)])
        next_steps = np.linalg.solve(1e-12 * np.eye(len(within)) - within, exits.clip(min=0))
        return next_steps, _survival(within), _survival(rates)


@lru_cache(2)
def dynamics_of(rates: bytes, stages: int) -> ChainDynamics:
    """The dynamics of float64 rates. The cache's key is their bytes, as fitting changes them."""
    values = np.frombuffer(rates)
    return ChainDynamics(values.reshape(math.isqrt(len(values)), -1), stages)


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
    power = _exponential(rates * tick)
    for _ in range(math.frexp(ticks[-1])[1]):
        ticks, digit = np.divmod(ticks, 2)
        survival[:, digit == 1] = power @ survival[:, digit == 1]
        power = power @ power
    return survival


def _exponential(matrix: np.ndarray) -> np.ndarray:
    return torch.linalg.matrix_exp(torch.from_numpy(matrix)).numpy().clip(min=0)
