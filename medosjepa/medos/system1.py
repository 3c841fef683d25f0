"""Feature fusion (paper, 2.2), and the fast System 1 (paper, 2.3)."""

import torch
from torch import Tensor, nn

from medosjepa.core.settings.medos import HeadsConfig


def fusion(inputs: int, config: HeadsConfig) -> nn.Sequential:
    """The paper's FusionMLP (2.2), from motion and content features (..., inputs) to d1."""
    width = config.fast_width
    return nn.Sequential(
        nn.Dropout(config.dropout),
        nn.Linear(inputs, width),
        nn.LayerNorm(width),
        nn.SiLU(),
        nn.Linear(width, width),
        nn.LayerNorm(width),
        nn.SiLU(),
    )


class System1(nn.Module):
    """The fast system: one layer over the present frame's features and the other inputs."""

    def __init__(self, fused: int, vitals: int, robot: int, facts: int, config: HeadsConfig):
        """`facts` is the number of the context's and the signals' columns."""
        super().__init__()
        width = config.fast_width
        # An absent input is all zeros. These layers have no bias, so its embedding is zero too.
        self.vitals = nn.Linear(vitals, width // 4, bias=False) if vitals else None
        self.robot = nn.Linear(robot, width, bias=False) if robot else None
        self.facts = nn.Linear(facts, width, bias=False) if facts else None
        layers = filter(None, (self.vitals, self.robot, self.facts))
        joined = fused + sum(layer.out_features for layer in layers)
        self.dropout = nn.Dropout(config.dropout)
        self.mix = nn.Sequential(nn.Linear(joined, width), nn.LayerNorm(width), nn.SiLU())

    def forward(self, fused: Tensor, vitals: Tensor, robot: Tensor, facts: Tensor) -> Tensor:
        """The fast state (B, d1), from the present frame's `fused` features (B, d1).

        The other inputs are (B, columns), standardised, and zero where absent.
        """
        pairs = ((self.vitals, vitals), (self.robot, robot), (self.facts, facts))
        embedded = [layer(values) for layer, values in pairs if layer is not None]
        return self.mix(torch.cat([self.dropout(fused), *embedded], 1))
