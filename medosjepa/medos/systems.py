"""Feature fusion (paper, 2.2), and the fast System 1 and the slow System 2 (paper, 2.3)."""

import torch
from torch import Tensor, nn

from medosjepa.core.settings.medos import HeadsConfig
from medosjepa.medos.layers import SlotDropout, first_output, transformer

TIME_FEATURES = 20  # the width of a duration's encoding


def time_features(seconds: Tensor) -> Tensor:
    """A soft thermometer code of durations, with log-spaced thresholds from zero to 3.7 hours.

    Args:
        seconds: (...), not negative.

    Returns:
        (..., TIME_FEATURES), from -1 well before each threshold to 1 well after it.
    """
    thresholds = torch.linspace(0, 9.5, TIME_FEATURES, device=seconds.device)
    return (2 * (seconds.log1p()[..., None] - thresholds)).tanh()


def fusion(inputs: int, config: HeadsConfig) -> nn.Sequential:
    """The paper's FusionMLP (2.2), from motion and content features (B, K, inputs) to d1."""
    width = config.fast_width
    return nn.Sequential(
        SlotDropout(config.dropout),
        nn.Linear(inputs, width),
        nn.LayerNorm(width),
        nn.SiLU(),
        nn.Linear(width, width),
        nn.LayerNorm(width),
        nn.SiLU(),
    )


class System1(nn.Module):
    """The fast system: one layer over the present frame's features, vitals and robot state."""

    def __init__(self, fused: int, vitals: int, robot: int, config: HeadsConfig) -> None:
        super().__init__()
        width = config.fast_width
        # An absent input is all zeros. These layers have no bias, so its embedding is zero too.
        self.vitals = nn.Linear(vitals, width // 4, bias=False) if vitals else None
        self.robot = nn.Linear(robot, width, bias=False) if robot else None
        joined = fused + sum(layer.out_features for layer in (self.vitals, self.robot) if layer)
        self.dropout = nn.Dropout(config.dropout)
        self.mix = nn.Sequential(nn.Linear(joined, width), nn.LayerNorm(width), nn.SiLU())

    def forward(self, fused: Tensor, vitals: Tensor, robot: Tensor) -> Tensor:
        """The fast state.

        Args:
            fused: (B, d1), the present frame's fused features.
            vitals: (B, vitals), standardised, and zero where absent.
            robot: (B, robot), standardised, and zero where absent.

        Returns:
            (B, d1).
        """
        parts = [self.dropout(fused)]
        if self.vitals is not None:
            parts.append(self.vitals(vitals))
        if self.robot is not None:
            parts.append(self.robot(robot))
        return self.mix(torch.cat(parts, 1))


class System2(nn.Module):
    """The slow system: a transformer over macro, meso and micro tokens.

    The macro tokens are the time and the case's context, the meso tokens are its memory, and
    the micro token is the present. It is causal because it is never given a later sample.

    Args:
        content: The width of the CLS token.
        context_sizes: The number of columns of each context variable, which gets one token.
    """

    def __init__(self, content: int, context_sizes: list[int], config: HeadsConfig) -> None:
        super().__init__()
        fast = config.fast_width
        width = config.slow_width
        self.context_sizes = context_sizes
        self.clock = nn.Linear(TIME_FEATURES, width)
        self.macro = nn.ModuleList(nn.Linear(size, width) for size in context_sizes)
        self.meso = nn.Linear(fast, width)
        self.age = nn.Linear(TIME_FEATURES, width)
        self.micro = nn.Linear(fast, width)
        self.content = nn.Sequential(nn.Dropout(config.dropout), nn.Linear(content, width))
        self.transformer = transformer(width, config.slow_layers, config.dropout / 3)

    def forward(
        self, fast: Tensor, cls: Tensor, past: Tensor, ages: Tensor, time: Tensor, context: Tensor
    ) -> Tensor:
        """The slow state, which is the transformer's output at the micro token.

        Args:
            fast: (B, d1), System 1's state.
            cls: (B, content), the present frame's CLS token, standardised.
            past: (B, K, d1), the fused features of the memory's K slots.
            ages: (B, K), their ages in seconds, and NaN where a slot is empty.
            time: (B,), seconds since the operation began, and NaN where that is unknown.
            context: (B, sum(context_sizes)), standardised.

        Returns:
            (B, d2).
        """
        columns = context.split(self.context_sizes, 1) if self.context_sizes else ()
        # The content features are projected to d2 and added to the micro input (paper, 2.2).
        micro = self.micro(fast) + self.content(cls)
        macro = [self.clock(time_features(time.nan_to_num()))]
        macro += [embed(column) for embed, column in zip(self.macro, columns, strict=True)]
        meso = self.meso(past) + self.age(time_features(ages.nan_to_num()))
        tokens = torch.cat([torch.stack([micro, *macro], 1), meso], 1)
        # Only the clock and the meso tokens can be absent.
        present = ages.new_zeros(len(ages), len(macro))
        absent = torch.cat([present[:, :1], time[:, None], present[:, 1:], ages], 1).isnan()
        return first_output(self.transformer, tokens, absent)
