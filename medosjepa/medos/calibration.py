"""The few numbers of a MedOS that are fitted on held-out videos, and not by gradients."""

import torch
from torch import nn

# The name of each linear read-out's weight in its blend with the deep one.
DIRECT_SHARES = {
    "step": "direct_share_step",
    "action": "direct_share_action",
    "risk": "direct_share_risk",
    "waypoints": "direct_share_waypoints",
}
# The name of the step chain's weight in each forecast, beside the forecast head's.
CHAIN_SHARES = {
    "next_step": "chain_share_next_step",
    "step_change": "chain_share_step_change",
    "remaining": "chain_share_remaining",
}
# Until they are fitted, they have these values.
_DEFAULTS = {
    **dict.fromkeys([*DIRECT_SHARES.values(), *CHAIN_SHARES.values()], 0.5),
    "slow_share": 0.25,  # System 2's weight in the step's deep path, beside System 1's own answer
    "evidence_seconds": 1.0,  # the time after which a sample counts as new evidence on the step
    "step_memory": 1.0,  # as the setting of that name
    "temperature": 1.0,  # of the step's probabilities
    "temperature_offline": 1.0,
    "is_fitted": 0.0,
}


class Calibration(nn.Module):
    """Numbers by name. They are buffers, so weights files and checkpoints keep them."""

    def __init__(self) -> None:
        super().__init__()
        for name, value in _DEFAULTS.items():
            self.register_buffer(name, torch.tensor(value))

    def __getitem__(self, name: str) -> float:
        return float(self.get_buffer(name))

    def __setitem__(self, name: str, value: float) -> None:
        self.get_buffer(name).fill_(value)
