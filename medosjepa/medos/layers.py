"""Layers that the systems, the action module and the world model share."""

import torch
from torch import Tensor, nn


class Standardise(nn.Module):
    """Standardisation of each column by the training data's mean and standard deviation.

    An absent value (NaN) becomes zero, and outliers are clamped to 8 standard deviations.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))

    def fit(self, values: Tensor, centred: bool = True) -> None:
        """Measure the statistics. A column that never varied gives zero from then on.

        Args:
            values: (N, width), with NaN where a value is absent.
            centred: If false, the mean stays zero and the deviation is the root mean square.
        """
        if centred:
            self.mean.copy_(values.nanmean(0).nan_to_num())
        deviation = (values - self.mean).square().nanmean(0).sqrt().nan_to_num()
        self.deviation.copy_(deviation * (deviation > 1e-6 * (1 + self.mean.abs())))

    def forward(self, values: Tensor) -> Tensor:
        return self.of_difference(values - self.mean)

    def of_difference(self, difference: Tensor) -> Tensor:
        """A difference of values, in standard deviations.

        Args:
            difference: (..., k), in the first k columns, which may be all of them.

        Returns:
            (..., k).
        """
        deviation = self.deviation[: difference.shape[-1]]
        # A division by zero would give a trained backbone NaN for its gradient.
        deviation = deviation.masked_fill(deviation == 0, torch.inf)
        return (difference / deviation).nan_to_num(0, 0, 0).clamp(-8, 8)


def transformer(width: int, layers: int, dropout: float) -> nn.TransformerEncoder:
    """A pre-norm transformer encoder with four heads, for tokens shaped (B, T, width)."""
    layer = nn.TransformerEncoderLayer(
        width, 4, 2 * width, dropout, "gelu", batch_first=True, norm_first=True
    )
    return nn.TransformerEncoder(layer, layers, nn.LayerNorm(width), enable_nested_tensor=False)


def first_output(
    encoder: nn.TransformerEncoder, tokens: Tensor, absent: Tensor | None = None
) -> Tensor:
    """A `transformer`'s output (B, width) at the first token. Its last layer computes no other.

    Args:
        tokens: (B, T, width).
        absent: (B, T) bool, the tokens that none may attend to.
    """
    *layers, last = encoder.layers
    assert isinstance(last, nn.TransformerEncoderLayer) and encoder.norm is not None
    for layer in layers:
        tokens = layer(tokens, src_key_padding_mask=absent)
    normed = last.norm1(tokens)
    found, _ = last.self_attn(normed[:, :1], normed, normed, key_padding_mask=absent)
    first = tokens[:, 0] + last.dropout1(found[:, 0])
    hidden = last.dropout(last.activation(last.linear1(last.norm2(first))))
    return encoder.norm(first + last.dropout2(last.linear2(hidden)))


def zero_linear(inputs: int, outputs: int) -> nn.Linear:
    """A linear layer whose weight and bias start at zero."""
    layer = nn.Linear(inputs, outputs)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
