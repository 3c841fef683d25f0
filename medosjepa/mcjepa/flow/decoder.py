"""The convolutional decoder that the flow head and the refiner share."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Decoder(nn.Module):
    """A 1x1 convolution, a residual 3x3 convolution for each dilation, and a 1x1 output layer.

    The output layer starts at zero, so an untrained decoder outputs zeros.
    """

    def __init__(self, inputs: int, width: int, outputs: int, dilations: Sequence[int]) -> None:
        super().__init__()
        self.mix = nn.Conv2d(inputs, width, 1)
        self.context = nn.ModuleList(
            nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation)
            for dilation in dilations
        )
        self.out = nn.Conv2d(width, outputs, 1)
        for parameter in self.out.parameters():
            nn.init.zeros_(parameter)

    def forward(self, *feature_maps: Tensor) -> Tensor:
        """Decode the concatenation of the feature maps.

        Args:
            *feature_maps: Each (B, C, H, W), with `inputs` channels in all.

        Returns:
            (B, outputs, H, W), in float32.
        """
        joined = torch.cat([features.float() for features in feature_maps], 1)
        size = joined.shape[2:]
        assert self.mix.bias is not None and self.out.bias is not None
        # Convolutions are quickest with the channels last. As matrix products, the two 1x1 layers
        # change to that layout and back without a copy.
        weights = self.mix.weight.flatten(1).T.expand(joined.shape[0], -1, -1)
        hidden = F.leaky_relu_(torch.baddbmm(self.mix.bias, joined.flatten(2).mT, weights), 0.1)
        hidden = hidden.unflatten(1, size).permute(0, 3, 1, 2)
        for convolution in self.context:
            update = F.leaky_relu_(convolution(hidden), 0.1)
            hidden = hidden + update if update.requires_grad else update.add_(hidden)
        weights = self.out.weight.flatten(1).expand(joined.shape[0], -1, -1)
        decoded = torch.baddbmm(self.out.bias[:, None], weights, hidden.flatten(2))
        return decoded.unflatten(2, size).float()
