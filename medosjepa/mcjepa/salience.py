"""The salience head, an addition to the paper: it finds what moves by itself in a still frame."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medosjepa.compute.distributed import all_reduce_mean_with_grad

_MOMENTUM = 0.05  # of the running mean and variance
_ATTENTION_SHARPNESS = 2.0  # the factor on a frame's standardised salience, before the softmax


class SalienceHead(nn.Module):
    """A linear map from standardised patch tokens to each patch's own motion."""

    mean: Tensor
    variance: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))
        self.bias = nn.Parameter(torch.zeros(()))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def coefficients(self) -> Tensor:
        """The map's (width,) coefficients. The scale makes one learning rate suit every width."""
        return self.weight * len(self.weight) ** -0.5

    def forward(self, patches: Tensor) -> Tensor:
        """The salience, (B, h, w), of patch tokens, (B, h, w, width)."""
        patches = patches.float()
        mean, variance = (
            self._batch_moments(patches) if self.training else (self.mean, self.variance)
        )
        salience = ((patches - mean) * (self.coefficients() * (variance + 1e-5).rsqrt())).sum(-1)
        # An instrument covers several patches, so a patch's neighbours are evidence on it too.
        blurred = F.avg_pool2d(salience, 3, stride=1, padding=1, count_include_pad=False)
        return (salience + blurred) / 2 + self.bias

    def _batch_moments(self, patches: Tensor) -> tuple[Tensor, Tensor]:
        """Each channel's mean and variance over all ranks, which also update the running ones."""
        own_variance, own_mean = torch.var_mean(patches, (0, 1, 2), correction=0)
        mean = all_reduce_mean_with_grad(own_mean)
        variance = all_reduce_mean_with_grad(own_variance + (own_mean - mean).square())
        with torch.no_grad():
            for running, new in ((self.mean, mean), (self.variance, variance)):
                # A step that is not finite is skipped, and must leave no trace here either.
                running.lerp_(torch.where(new.isfinite(), new, running), _MOMENTUM)
        return mean, variance


def salience_attention(salience: Tensor) -> Tensor:
    """Weights, (B, h, w), that sum to 1 in each frame and favour its most salient patches."""
    scores = salience.detach().flatten(1)
    standardised = (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-6)
    return (_ATTENTION_SHARPNESS * standardised).softmax(1).view_as(salience)
