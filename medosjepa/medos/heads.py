"""The action module (paper, 2.3): read-outs of labels, waypoints and the heatmap."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medosjepa.core.constants import MOVEMENT, POSE, TOOL_STATE, WAYPOINT_SECONDS
from medosjepa.core.settings.medos import Vocabulary
from medosjepa.medos.layers import zero_linear

# Values of `Readout.emphasis` in the waypoints' direct path.
_OWN_PAST_EMPHASIS = 5.0  # on the past movement of the coordinate that is predicted
_OTHER_EMPHASIS = 0.3  # on the rest of the robot's state
_SHARPNESS = 2.0  # the kernel is exp(_SHARPNESS * (cosine - 1))
_FREQUENCIES = 1024
_KERNEL_LENGTH = 35.0  # of its feature vector. The longer, the less the penalty holds it back
KERNEL_FEATURES = 2 * _FREQUENCIES


class Readout(nn.Module):
    """An output layer with a deep path and a direct path, each trained by its own loss.

    The deep path reads System 1's state. The direct path is a linear map straight
    from the inputs, with an L2 penalty, and is the steadier when labelled videos are few.

    Args:
        state: The width of the deep path's input.
        features: The width of the direct path's input.
        emphasis: (outputs, features) or a scalar. It multiplies the direct path's weights, so
            the larger it is, the less the penalty holds a weight back.
    """

    emphasis: Tensor

    def __init__(
        self, state: int, features: int, outputs: int, emphasis: Tensor | float = 1.0
    ) -> None:
        super().__init__()
        self.register_buffer("emphasis", torch.as_tensor(emphasis), persistent=False)
        self.deep = zero_linear(state, outputs)
        self.direct = zero_linear(features, outputs)

    def forward(self, state: Tensor, features: Tensor) -> Tensor:
        """Both paths' outputs.

        Args:
            state: (B, state), from System 1.
            features: (B, features), the standardised inputs.

        Returns:
            (2, B, outputs) in float32: the deep path's, then the direct path's.
        """
        direct = F.linear(features, self.direct.weight * self.emphasis, self.direct.bias)
        return torch.stack([self.deep(state), direct]).float()

    @torch.no_grad()
    def init_bias(self, output: Tensor) -> None:
        """Set both biases to `output` (outputs,), which an untrained read-out then gives."""
        self.deep.bias.copy_(output)
        self.direct.bias.copy_(output)


class KernelFeatures(nn.Module):
    """Random Fourier features (Rahimi and Recht, NeurIPS 2007) of a token's direction.

    A linear read-out of them is a Gaussian kernel machine: it names a frame by the training frames
    that resemble it, and says little of one that resembles none. A line through the token itself
    grows surer the stranger a frame is. No training frame is kept in the model.
    """

    frequencies: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", _SHARPNESS**0.5 * torch.randn(width, _FREQUENCIES))

    def forward(self, tokens: Tensor) -> Tensor:
        """(B, KERNEL_FEATURES), from standardised tokens (B, width)."""
        with torch.autocast(tokens.device.type, enabled=False):
            phases = F.normalize(tokens.float()) @ self.frequencies
        return _KERNEL_LENGTH / _FREQUENCIES**0.5 * torch.cat([phases.cos(), phases.sin()], 1)


def waypoint_readout(state: int, tools: int) -> Readout:
    """The read-out of the first tool's waypoints: six coordinates for each horizon.

    Its direct path is penalised least on each coordinate's own past movement, because the rest of
    the robot's state fits the habits of the training surgeons.
    """
    emphasis = torch.full((6, tools * TOOL_STATE), _OTHER_EMPHASIS)
    for coordinate, row in enumerate(emphasis):
        row[POSE + coordinate : TOOL_STATE : MOVEMENT] = _OWN_PAST_EMPHASIS
    emphasis = emphasis.repeat(len(WAYPOINT_SECONDS), 1)
    return Readout(state, emphasis.shape[1], len(emphasis), emphasis)


def instrument_of(vocabulary: Vocabulary) -> Tensor | None:
    """The index of each action's instrument, (actions,). None unless the actions are triplets."""
    if "ap_ivt" not in vocabulary.action_groups:
        return None
    return torch.tensor(vocabulary.action_groups["ap_i"]).unique(return_inverse=True)[1]


def instrument_count(vocabulary: Vocabulary) -> int:
    """The number of instruments among the triplets, each of which has an output of its own."""
    groups = vocabulary.action_groups
    return len(set(groups["ap_i"])) if "ap_ivt" in groups else 0


def recognised_width(vocabulary: Vocabulary) -> int:
    """How many recognised instruments or actions the world model takes in place of a robot's."""
    if vocabulary.tools or "action" not in vocabulary.heads:
        return 0
    return instrument_count(vocabulary) or len(vocabulary.actions)


def triplet_probs(probs: Tensor, instruments: Tensor) -> Tensor:
    """The probability of each triplet (instrument, verb, target), (B, actions).

    An instrument in view is always doing something, so its triplets are scaled until the likeliest
    has the instrument's own probability.

    Args:
        probs: P(triplet | its instrument) for each action, and then P(instrument) for each.
        instruments: from `instrument_of`.
    """
    conditional = probs[:, : len(instruments)] + 1e-9
    instrument_probs = probs[:, len(instruments) :]
    index = instruments.expand_as(conditional)
    likeliest = torch.zeros_like(instrument_probs).scatter_reduce(1, index, conditional, "amax")
    return conditional * (instrument_probs / likeliest)[:, instruments]


class HeatmapHead(nn.Module):
    """The XR heatmap: for each patch, the logit that an instrument is there."""

    def __init__(self, encoder_width: int, state: int, width: int = 32) -> None:
        super().__init__()
        self.project = nn.Linear(encoder_width, width)
        self.condition = zero_linear(state, width)
        self.look_around = nn.Conv2d(width, width, 3, padding=1)
        self.out = nn.Conv2d(width, 1, 1)

    def forward(self, tokens: Tensor, state: Tensor) -> Tensor:
        """The heatmap's logits.

        Args:
            tokens: (B, h, w, encoder_width), the patch tokens.
            state: (B, state), from System 1.

        Returns:
            (B, 1, h, w) in float32.
        """
        hidden = self.project(tokens) + 0.1 * self.condition(state)[:, None, None]
        hidden = F.gelu(hidden).permute(0, 3, 1, 2)
        return self.out(hidden + F.gelu(self.look_around(hidden))).float()


def heatmap_peaks(heatmaps: Tensor) -> Tensor:
    """The position of each heatmap's maximum, to a quarter of a patch.

    Args:
        heatmaps: (B, 1, h, w).

    Returns:
        (B, 2), x and y as fractions of the image's width and height.
    """
    fine = F.interpolate(heatmaps, scale_factor=4, mode="bicubic")
    height, width = fine.shape[-2:]
    index = fine.flatten(1).argmax(1)
    return torch.stack([(index % width + 0.5) / width, (index // width + 0.5) / height], 1)
