"""Choosing among candidates by their losses on a few held-out patients."""

import numpy as np
from scipy.special import stdtrit


def clearly_best(losses: np.ndarray, default: int, confidence: float) -> int:
    """The candidate with the least mean loss, if it clearly beats the `default`. Otherwise that.

    Among three patients, some candidate wins by chance. So its gain must pass a paired t-test.

    Args:
        losses: (patients, candidates).
        confidence: the test's, one-sided.
    """
    best = int(losses.mean(0).argmin())
    if len(losses) == 1:  # the user has set this one patient aside to decide
        return best
    gains = losses[:, default] - losses[:, best]
    standard_error = gains.std(ddof=1) / len(gains) ** 0.5
    return best if gains.mean() > stdtrit(len(gains) - 1, confidence) * standard_error else default
