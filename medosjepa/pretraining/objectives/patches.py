"""What the patch tokens learn by themselves: to fill in hidden patches, and to find their place."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medosjepa.compute.ops import masked_mean, pixel_grid

_PLACE_WIDTH = 128  # of the projection in which patches are compared
_PLACE_TEMPERATURE = 0.15


def patch_mlp(width: int, outputs: int = _PLACE_WIDTH) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, outputs))


def hidden_patch_loss(
    predicted: Tensor, targets: Tensor, hidden: Tensor, same_timeline: Tensor
) -> Tensor:
    """The error of predicting an averaged model's tokens, as in I-JEPA (Assran et al., CVPR 2023).

    A timeline's mean token, which is mostly the patient and the lamp, is taken from the targets.

    Args:
        predicted: (N, h, w, width), from frames in which some patches are hidden.
        targets: (N, h, w, width), the averaged model's tokens of the whole frames.
        hidden: (N, h, w), 1 on those patches.
        same_timeline: (N, N) bool.
    """
    weights = same_timeline / same_timeline.sum(1, keepdim=True)
    means = (weights[..., None] * targets.mean((1, 2))).sum(1)
    targets = F.layer_norm(targets - means[:, None, None], targets.shape[-1:])
    errors = F.smooth_l1_loss(predicted.float(), targets, reduction="none").mean(3)
    return masked_mean(errors, hidden)


def place_loss(crop: Tensor, frame: Tensor, places: Tensor) -> Tensor:
    """The cross-entropy of each patch of a crop picking its own place among its frame's patches.

    It is a dense contrastive loss whose matches are known (Pinheiro et al., NeurIPS 2020).

    Args:
        crop: (N, k, k, C), projected patch tokens.
        frame: (N, h, w, C).
        places: (N, 2, k, k), the (x, y) of the crop's patches, counted in the frame's patches.
    """
    grid = pixel_grid(frame.shape[1], frame.shape[2], frame.device).flatten(2)
    squared_distances = (places.flatten(2)[..., None] - grid[:, :, None]).square().sum(1)
    queries, keys = (F.normalize(each.flatten(1, 2).float(), dim=2) for each in (crop, frame))
    with torch.autocast(frame.device.type, enabled=False):
        logits = queries @ keys.mT / _PLACE_TEMPERATURE
        return F.cross_entropy(logits.flatten(0, 1), (-squared_distances).softmax(2).flatten(0, 1))
