"""Random numbers that depend only on a seed and a step, so that a resumed run repeats them."""

import numpy as np
import torch
from torch import Tensor


class Dice:
    """Draws on the device itself, so that no step waits for a copy from the host."""

    def __init__(self, device: torch.device, *seeds: int) -> None:
        self.device = device
        mixed = int(np.random.SeedSequence(seeds).generate_state(1)[0])
        self._generator = torch.Generator(device).manual_seed(mixed)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self.device) * (high - low) + low

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device)

    def chance(self, probability: float, *shape: int) -> Tensor:
        """1 with this probability, else 0."""
        return (self.uniform(0, 1, *shape) < probability).float()

    def sign(self, *shape: int) -> Tensor:
        return 2 * self.chance(0.5, *shape) - 1
