"""An exponential moving average of a model's weights (Polyak and Juditsky, 1992)."""

import copy
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

_MOMENTUM = 0.99
_SHORT_RUN_SHARE = 0.1  # of the steps so far: the most that the average lags behind

Model = TypeVar("Model", bound=nn.Module)


class WeightAverage(Generic[Model]):
    """A frozen copy of `source`, in evaluation mode, that follows its weights and statistics."""

    def __init__(self, source: Model) -> None:
        self.model = copy.deepcopy(source).requires_grad_(False).eval()
        self._averaged = _floats(self.model)
        self._followed = _floats(source)

    @torch.no_grad()
    def update(self, steps: int) -> None:
        """Move towards the source, after its step number `steps`, counted from 1."""
        share = max(1 - _MOMENTUM, 1 / (1 + _SHORT_RUN_SHARE * (steps - 1)))
        torch._foreach_lerp_(self._averaged, self._followed, share)


def _floats(model: nn.Module) -> list[Tensor]:
    return [each for each in model.state_dict().values() if each.is_floating_point()]
