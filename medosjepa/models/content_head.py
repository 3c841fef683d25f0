"""The projector between the CLS token and VICReg."""

from torch import nn


def content_head(encoder_width: int, width: int) -> nn.Sequential:
    """Three layers, from (B, encoder_width) to (B, width)."""

    def hidden(inputs: int) -> list[nn.Module]:
        # The projector serves training alone, so running statistics would never be read.
        norm = nn.BatchNorm1d(width, track_running_stats=False)
        return [nn.Linear(inputs, width, bias=False), norm, nn.ReLU()]

    return nn.Sequential(
        *hidden(encoder_width), *hidden(width), nn.Linear(width, width, bias=False)
    )
