"""Choosing which of a run's scorings is its model."""

import copy
import math

from torch import nn

from medosjepa.mcjepa.model import MCJEPA
from medosjepa.training.run_record import Kept, TrainState

# In points of `frame_order`. With one held-out operation it has swung by 8 between the scorings of
# a run that improved throughout. It shrinks with the root of their number.
_NOISE = 15.0


def kept_step_and_scores(train_state: TrainState) -> tuple[int, dict[str, float | None]]:
    """The step of the run's model, and its held-out scores."""
    kept = train_state.kept
    if kept and kept.is_the_model:
        return kept.step, kept.scores
    return train_state.step, train_state.scores


class Keeper:
    """Keeps the latest weights that order the held-out frames about as well as any before.

    Instruments, patches and flow go on improving after the order has levelled off, so the best
    score alone would choose too early, and by chance.

    Args:
        averaged: the model that is scored.
        held_out_operations: with none, the model is always the latest.
    """

    def __init__(self, averaged: MCJEPA, held_out_operations: int) -> None:
        self._averaged = averaged
        self._operations = held_out_operations
        # The weights of the kept scoring, which checkpoints must hold too.
        self.earlier = copy.deepcopy(averaged).cpu() if held_out_operations else nn.Module()

    def consider(
        self, train_state: TrainState, scores: dict[str, float | None], is_sound: bool
    ) -> None:
        """Keep the weights that have these `scores`, unless they are clearly worse.

        Args:
            is_sound: whether they neither collapsed nor diverged.
        """
        order = scores.get("frame_order") if is_sound else None
        kept = train_state.kept
        best = kept.best_order if kept else -math.inf
        if order is not None and order >= best - _NOISE / math.sqrt(self._operations):
            self.earlier.load_state_dict(self._averaged.state_dict())
            best = max(best, order)
            train_state.kept = Kept(step=train_state.step, scores=scores, best_order=best)
        elif kept:
            train_state.kept = kept.model_copy(update={"is_the_model": True})

    def model_and_step(self, train_state: TrainState) -> tuple[MCJEPA, int]:
        """The run's model. Unless the last scoring was rejected, that is the present one."""
        kept = train_state.kept
        if not (kept and kept.is_the_model):
            return self._averaged, train_state.step
        assert isinstance(self.earlier, MCJEPA)
        return self.earlier, kept.step
