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
# Until they are fitted, they have these values.
_DEFAULTS = {
    **dict.fromkeys(DIRECT_SHARES.values(), 0.5),
    # System 2's share of each answer that it corrects.
    **{
        f"trust_{name}": 0.0
        for name in ("step", "action", "risk", "next_step", "soon", "remaining")
    },
    "evidence_seconds": 1.0,  # the time after which a sample counts as new evidence on the step
    "step_memory": 1.0,  # as the setting of that name
    "temperature": 1.0,  # of the step's probabilities
    "temperature_offline": 1.0,
    "is_fitted": 0.0,
}


class Calibration(nn.Module):
    """Numbers by name. They are buffers, so weights files and checkpoints keep them."""

    def __init__(self, values: dict[str, float] | None = None) -> None:
        super().__init__()
        for name, value in (values or _DEFAULTS).items():
            self.register_buffer(name, torch.tensor(value))

    def __getitem__(self, name: str) -> float:
        return float(self.get_buffer(name))

    def __setitem__(self, name: str, value: float) -> None:
        self.get_buffer(name).fill_(value)
