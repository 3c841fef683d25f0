"""Action triplets (instrument, verb, target), which are predicted given their instrument."""

import torch
from torch import Tensor

from medosjepa.core.settings.medos import Vocabulary


def instrument_of(vocabulary: Vocabulary) -> Tensor | None:
    """The index of each action's instrument, (actions,). None unless the actions are triplets."""
    if "ap_ivt" not in vocabulary.action_groups:
        return None
    return torch.tensor(vocabulary.action_groups["ap_i"]).unique(return_inverse=True)[1]


def triplet_probs(probs: Tensor, instruments: Tensor) -> Tensor:
    """The probability of each triplet, (B, actions).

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
