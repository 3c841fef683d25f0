"""What MedOS answers. Its call and its stream convert this to their documented types."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class Answers:
    """The answers for n samples. Those of a head that was not trained are None."""

    # `Network.answers` gives these for each sample by itself.
    step_evidence: Tensor | None = None  # (n, steps), log-probabilities, before the step filter
    action_logits: Tensor | None = None  # (n, actions)
    action: Tensor | None = None  # (n, actions), probabilities
    risk: Tensor | None = None  # (n,), from 0 to 1
    waypoints: Tensor | None = None  # (n, 3, 6), mm and radians
    heatmap: Tensor | None = None  # (n, h, w), from 0 to 1
    salience: Tensor | None = None  # the same, in the heatmap's place if there were no box labels
    peak: Tensor | None = None  # (n, 2), that map's maximum, as fractions of the width and height
    state: Tensor | None = None  # (n, state_width), the belief state D_t
    world_action: Tensor | None = None  # (n, actions), the action that led to that state
    observed: Tensor | None = None  # (n, columns), the inputs that System 2 sees too
    switches: Tensor | None = None  # (n, switches), the signals among them that are 0 or 1

    # `Operation.answer` adds these, which depend on the earlier samples.
    step: Tensor | None = None  # (n, steps), probabilities
    step_prior: Tensor | None = None  # the same from the step chain, before System 2
    surprise: Tensor | None = None  # (n,), the world model's error, in standard deviations
    next_step: Tensor | None = None  # (n, steps + 1), probabilities; the last is of the end
    step_change: Tensor | None = None  # (n,), minutes until the step ends, up to STEP_CHANGE_CAP
    # (n, anticipated), minutes until each begins, up to that cap, and 0 while it is present.
    until: Tensor | None = None
    until_low: Tensor | None = None  # the ends of its 80% interval
    until_high: Tensor | None = None
    remaining: Tensor | None = None  # (n,), minutes until the operation ends
    remaining_low: Tensor | None = None
    remaining_high: Tensor | None = None

    def arrays(self) -> dict[str, np.ndarray]:
        """The answers that are not None, by name."""
        return {name: each.cpu().numpy() for name, each in vars(self).items() if each is not None}
