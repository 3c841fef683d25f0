"""Planning with the world model, by the cross-entropy method."""

import torch
from torch import Tensor

from medosjepa.medos.world_model import WorldModel

_CANDIDATES = 256  # action sequences sampled in each iteration
_ELITES = 32  # the cheapest candidates, to which the next Gaussian is fitted
_ITERATIONS = 12
# The bound on a candidate, in units of the training actions' root mean square. The world model
# cannot be trusted far beyond the actions that it was trained on.
_MAX_ACTION = 3.0
# The weight of ||actions||^2 in the cost. It keeps an action that has no visible effect at zero.
_ACTION_PENALTY = 0.002


@torch.no_grad()
def plan(world: WorldModel, start: Tensor, goal: Tensor, horizon: int, seed: int) -> Tensor:
    """The cross-entropy method (de Boer et al., Annals of Operations Research 2005).

    Each iteration samples action sequences from a Gaussian, rolls them out, and refits the
    Gaussian to those that end nearest the goal.

    Args:
        start: (B, state_width), the belief states to start from.
        goal: (B, state_width), the belief states to reach.
        horizon: The number of actions, one a sample.

    Returns:
        (B, horizon, actions), the last Gaussian's mean, in the units of `WorldModel.forward`.
    """
    if horizon < 1:
        raise ValueError(f"the horizon must be at least 1, not {horizon}")
    generator = torch.Generator(start.device).manual_seed(seed)
    unit = world.scale.deviation
    mean = start.new_zeros(len(start), 1, horizon, len(unit))
    deviation = torch.ones_like(mean)
    shape = (len(start), _CANDIDATES, *mean.shape[2:])
    starts = start.repeat_interleave(_CANDIDATES, 0)
    for _ in range(_ITERATIONS):
        noise = torch.randn(shape, generator=generator, device=start.device)
        candidates = (mean + deviation * noise).clamp(-_MAX_ACTION, _MAX_ACTION)
        ends = world.rollout(starts, candidates.flatten(0, 1) * unit)[:, -1]
        distance = (ends.unflatten(0, shape[:2]) - goal[:, None]).square().sum(2)
        cost = distance + _ACTION_PENALTY * candidates.square().sum((2, 3))
        best = cost.topk(_ELITES, largest=False).indices
        elites = candidates.take_along_dim(best[..., None, None], 1)
        mean = elites.mean(1, keepdim=True)
        deviation = elites.std(1, keepdim=True)
    return mean[:, 0] * unit
