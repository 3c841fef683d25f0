"""Metrics of embeddings that need no labels: the order of frames, and signs of collapse."""

import torch
from torch import Tensor


def order_accuracy(lateness: Tensor, seconds: Tensor, min_apart: float) -> float:
    """The percent of one recording's pairs of frames that a score puts in order. Chance is 50.

    Args:
        lateness: (N,), which should grow with time. A tie counts half.
        seconds: (N,), the frames' times.
        min_apart: in seconds. Nearer pairs are not asked.
    """
    is_later = seconds[:, None] - seconds >= min_apart
    return 50 + 50 * (lateness[:, None] - lateness).sign()[is_later].mean().item()


def embedding_spread(embeddings: Tensor) -> float:
    """The embeddings' distance from their mean, relative to their length.

    Args:
        embeddings: (N, D).

    Returns:
        From 0 to 1, where 0 is complete collapse.
    """
    return ((embeddings - embeddings.mean(0)).norm() / embeddings.norm().clamp_min(1e-12)).item()


def effective_rank(embeddings: Tensor) -> float:
    """Effective rank (Roy and Vetterli, EUSIPCO 2007) of the centred embeddings.

    Args:
        embeddings: (N, D).

    Returns:
        The exponential of the normalised singular values' entropy, which counts the directions
        in use: from 1 to min(N, D). NaN if the embeddings are not finite.
    """
    if not embeddings.isfinite().all():
        return float("nan")
    singular = torch.linalg.svdvals(embeddings - embeddings.mean(0))
    return torch.special.entr(singular / singular.sum().clamp_min(1e-12)).sum().exp().item()
