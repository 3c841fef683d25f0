"""The world model (paper, 2.3): the belief state D_t, D_t+1 = f(D_t, a_t), and planning."""

import torch
from torch import Tensor, nn

from medosjepa.core.settings.medos import HeadsConfig
from medosjepa.medos.layers import Standardise, first_output, transformer, zero_linear

_KEYPOINTS = 16  # image positions that the belief state learns to locate
# The rest are the planner's.
_CANDIDATES = 256  # action sequences sampled in each iteration
_ELITES = 32  # the cheapest candidates, to which the next Gaussian is fitted
_ITERATIONS = 12
# The bound on a candidate, in units of the training actions' root mean square. The world model
# cannot be trusted far beyond the actions that it was trained on.
_MAX_ACTION = 3.0
# The weight of ||actions||^2 in the cost. It keeps an action that has no visible effect at zero.
_ACTION_PENALTY = 0.002


class BeliefState(nn.Module):
    """The encoder of D_t: a projection of the CLS token, plus one of learned keypoints.

    The paper starts D_t from the CLS token alone. Pretraining teaches that token to ignore
    position, which is what an action changes, so a spatial softmax (Finn et al., ICRA 2016) adds
    keypoints from the patch tokens. Their projection starts at zero.
    """

    def __init__(self, encoder_width: int, width: int) -> None:
        super().__init__()
        self.content = nn.Linear(encoder_width, width)
        self.attend = nn.Sequential(
            nn.Linear(encoder_width, 32), nn.GELU(), nn.Linear(32, _KEYPOINTS)
        )
        self.places = zero_linear(2 * _KEYPOINTS, width)

    def forward(self, cls: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        """The belief state D_t.

        Args:
            cls: (B, encoder_width), the CLS token, standardised.
            tokens: (B, K, encoder_width), patch tokens.
            places: (B, K, 2) or (1, K, 2), their positions from -0.5 to 0.5.

        Returns:
            (B, width) in float32.
        """
        attention = self.attend(tokens).float().softmax(1)
        keypoints = (attention[..., None] * places[:, :, None]).sum(1)
        # This stays in float32, because one action changes a state by less than bfloat16 resolves.
        with torch.autocast(cls.device.type, enabled=False):
            return self.content(cls) + self.places(20 * keypoints.flatten(1))


class WorldModel(nn.Module):
    """The latent predictor f: it adds a linear term and a transformer's output to the state."""

    def __init__(self, actions: int, config: HeadsConfig) -> None:
        super().__init__()
        state = config.state_width
        width = config.world_width
        self.scale = Standardise(actions)
        self.state_token = nn.Linear(state, width)
        self.action_token = nn.Linear(actions, width)
        self.transformer = transformer(width, 1, dropout=min(config.dropout, 0.1))
        self.change = zero_linear(width, state)
        self.push = zero_linear(actions, state)
        # The inverse dynamics loss reads the action back from a change of state. Without it the
        # state settles on what stands still, which is easy to predict and of no use to a planner.
        self.inverse = nn.Linear(state, actions, bias=False)

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """D_t+1, the belief state one sample later.

        Args:
            state: (B, state_width), D_t.
            action: (B, actions), a_t, as `MedOS.rollout` describes it.

        Returns:
            (B, state_width).
        """
        action = self.scale(action)
        tokens = torch.stack([self.state_token(state), self.action_token(action)], 1)
        return state + self.push(action) + 0.1 * self.change(first_output(self.transformer, tokens))

    def rollout(self, state: Tensor, actions: Tensor) -> Tensor:
        """The autoregressive rollout of a sequence of actions.

        Args:
            state: (B, state_width), the state before the first action.
            actions: (B, T, actions), in the units of `forward`.

        Returns:
            (B, T, state_width), the state after each action.
        """
        states = [state]
        for action in actions.unbind(1):
            states.append(self(states[-1], action))
        return torch.stack(states, 1)[:, 1:]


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
