"""A segmenter's loss: the cross-entropy, and soft Dice (Milletari, Navab and Ahmadi, 3DV 2016)."""

import torch
from torch import Tensor

from medosjepa.compute.distributed import all_reduce_mean, all_reduce_mean_with_grad
from medosjepa.compute.ops import masked_mean
from medosjepa.segmenter.model import Segmenter
from medosjepa.segmenter.views import MaskBatch
from medosjepa.training.steps.step import Terms

_RARE_SHARE = 0.1  # of the pixels
_MAX_WEIGHT = 10


def class_weights(pixels: Tensor) -> Tensor:
    """From each class's count of pixels, (classes, 1, 1) weights that favour the rare classes."""
    return (_RARE_SHARE * pixels.sum() / pixels).sqrt().clamp(1, _MAX_WEIGHT).view(-1, 1, 1)


def mask_losses(segmenter: Segmenter, batch: MaskBatch, weights: Tensor | float = 1.0) -> Terms:
    """The terms over the global batch. Unknown pixels count in neither."""
    tokens = segmenter.tokens(batch.images) if batch.tokens is None else batch.tokens
    log_chances = segmenter.mask_decoder(batch.images, tokens, batch.noise).log_softmax(1)
    known = batch.shares.sum(1, keepdim=True)
    errors = -(weights * batch.shares * log_chances).sum(1, keepdim=True) / known.clamp(min=1e-6)
    cross_entropy = masked_mean(errors, known)
    # Dice counts every class alike, however small it is.
    chances = log_chances.exp()
    true = all_reduce_mean(batch.shares.mean((0, 2, 3)))
    sums = torch.stack([chances * batch.shares, chances * known]).mean((1, 3, 4))
    hits, predicted = all_reduce_mean_with_grad(sums)
    is_present = true > 0
    dice = ((1 - 2 * hits / (true + predicted + 1e-9)) * is_present).sum() / is_present.sum().clamp(
        1
    )
    return {"loss": cross_entropy + dice, "mask_entropy": cross_entropy, "mask_dice": dice}
