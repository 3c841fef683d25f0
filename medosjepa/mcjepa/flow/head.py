"""The pyramidal flow head (paper, section 2.1), after PWC-Net (Sun et al., CVPR 2018).

Its levels are the ViT's taps, from the deepest to the shallowest. They all lie on the patch grid,
so the flow is not upsampled between levels.
"""

import torch
from torch import Tensor, nn

from medosjepa.compute.ops import box_blur, cost_volume, pixel_grid, warp, windows
from medosjepa.compute.precision import working_copy
from medosjepa.core.constants import TAPS
from medosjepa.mcjepa.flow.decoder import Decoder
from medosjepa.mcjepa.flow.matching import Guide

RADIUS = 4  # search radius of the cost volume, in patches: the paper's D
_SPAN = 2 * RADIUS + 1  # side of the search window, in patches
_WINDOW = 9  # patches whose flows are candidates
# In the choice among neighbours' flows: the weight of the tokens' support for a flow, and the most
# that the decoder can add. So a patch takes only a flow that it matches nearly as well as its own.
_SUPPORT_WEIGHT = 40
_MAX_LOGIT = 4


class FlowLevel(nn.Module):
    """One level's update: f = f + Decoder(features, cost volume of the warped features, f)."""

    offsets: Tensor  # (2, shifts, 1, 1), those of the cost volume, in patches
    nearness: Tensor  # (shifts, 1, 1), the logits that favour short ones

    def __init__(self, encoder_width: int, width: int, guided: bool) -> None:
        """With `guided`, the decoder chooses among neighbours' flows, and adds none.

        That mends a stray match. A free residual learns its training scenes' habits instead.
        """
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(encoder_width), nn.Linear(encoder_width, width))
        self.log_sharpness = nn.Parameter(torch.tensor(2.5))  # log of the inverse temperature
        offsets = (pixel_grid(_SPAN, _SPAN, torch.device("cpu")) - RADIUS).view(2, -1, 1, 1)
        self.register_buffer("offsets", offsets, persistent=False)
        self.register_buffer("nearness", -0.05 * offsets.square().sum(0), persistent=False)
        # The 8 channels are the flow's roughness (2), and two offsets with their confidence (3).
        outputs = 2 + (_WINDOW if guided else 2)
        self.decoder = Decoder(_SPAN**2 + width + 8, width, outputs, dilations=(1, 2))

    def features(self, tap: Tensor) -> Tensor:
        """Features for matching, (B, width, h, w), from one tap's tokens, (B, h, w, C).

        Each image's mean feature is subtracted, and each patch is scaled to unit mean square.
        """
        features = self.project(tap).float().permute(0, 3, 1, 2)
        features = features - features.mean((2, 3), keepdim=True)
        return features * (features.square().mean(1, keepdim=True) + 1e-6).rsqrt()

    def forward(self, first: Tensor, second: Tensor, flow: Tensor, guide: Guide | None) -> Tensor:
        """Update the flow, (N, 2, h, w) in patches, between two feature maps, (N, width, h, w)."""
        warped = warp(second, flow)
        volume = cost_volume(first, warped, RADIUS).float().contiguous()
        # A decoder is slow to discover what the volume's channels mean. Handing it the expected
        # offsets, for a narrow and a wide window, lets the ViT get a useful gradient at once.
        offsets, confidences = self._soft_argmax(
            torch.stack([box_blur(volume, 3), box_blur(volume, 7)], 1)
        )
        roughness = flow - box_blur(flow, 3)
        if guide:
            roughness = roughness.asinh()  # a stray match can be a whole image away

        expected = torch.cat([offsets, confidences], 2).flatten(1, 2)
        decoder = working_copy(self.decoder, flow)
        change, gates = decoder(volume, first, roughness, expected).tensor_split([-2], 1)
        step = ((gates - 2).sigmoid()[:, :, None] * offsets).sum(1)
        if guide is None:
            return flow + step + 0.25 * change
        candidates = windows(flow + step).flatten(2, 3).transpose(1, 2)
        with torch.no_grad():
            prior = _SUPPORT_WEIGHT * guide.support(candidates)
        kernels = (prior + _MAX_LOGIT * change.tanh()).softmax(1)
        return (kernels[:, :, None] * candidates).sum(1)

    def _soft_argmax(self, volumes: Tensor) -> tuple[Tensor, Tensor]:
        """Of V volumes: expected offsets, (N, V, 2, h, w), and top probabilities, with 1 for 2."""
        logits = torch.addcmul(self.nearness, volumes, self.log_sharpness.exp())
        probs = logits.softmax(2)
        return (probs[:, :, None] * self.offsets).sum(3), probs.amax(2, keepdim=True)


class PyramidalFlowHead(nn.Module):
    """One `FlowLevel` for each tap."""

    def __init__(self, encoder_width: int, width: int, guided: bool = False) -> None:
        super().__init__()
        self.levels = nn.ModuleList(FlowLevel(encoder_width, width, guided) for _ in range(TAPS))

    def forward(
        self, taps: list[Tensor], target_index: Tensor, guide: Guide | None = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Flow on the patch grid for N pairs among B images.

        Args:
            taps: The encoder's taps, shallowest first, each (B, h, w, encoder_width).
            target_index: (N,). Pair i runs from image i to image `target_index[i]`.
            guide: Its matches start the flow. With None that starts at 0.

        Returns:
            Each level's flow, (N, 2, h, w) in patches, and each level's features of all images,
            (B, width, h, w). Both lists start at the deepest tap, so the last flow is the best.
        """
        num_pairs = len(target_index)
        flow = guide.flow if guide else taps[0].new_zeros(num_pairs, 2, *taps[0].shape[1:3])
        flows = []
        level_features = []
        for level, tap in zip(self.levels, reversed(taps), strict=True):
            assert isinstance(level, FlowLevel)
            features = level.features(tap)
            first = features[:num_pairs]
            second = features.index_select(0, target_index)
            flow = level(first, second, flow, guide)
            flows.append(flow)
            level_features.append(features)
        return flows, level_features
