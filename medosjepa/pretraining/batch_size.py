"""Fitting a pretraining batch to the GPU, by trying the run's largest step before step 0."""

import bisect
from collections.abc import Callable, Collection

import torch

from medosjepa.compute.devices import release_memory
from medosjepa.compute.distributed import current_dist_context
from medosjepa.core.errors import BatchTooLarge
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.pretraining.trial import Trial

# A size that we choose leaves the rest for scoring, NCCL and gaps between the allocator's blocks.
_USABLE_FRACTION = 0.85
_ROUND_SIZE = 8  # pairs a rank


def fit_to_gpu(
    config: PretrainConfig,
    device: torch.device,
    user_keys: Collection[str],
    resuming: bool,
    note: Callable[[str], None],
    teacher: MCJEPA | None = None,
) -> PretrainConfig:
    """`config`, with `recompute` and then a smaller batch if it needs them. All ranks call this.

    Args:
        user_keys: the settings that the user gave, which are never changed.
        resuming: whether the run has taken steps, so that its batch size must stay.
        teacher: the model that `--teacher` names, which shares the GPU.

    Raises:
        BatchTooLarge: if nothing that may be changed makes it fit.
    """
    try:
        return _Fit(config, device, teacher).choose(user_keys, resuming, note)
    finally:
        release_memory()


class _Fit:
    def __init__(
        self, config: PretrainConfig, device: torch.device, teacher: MCJEPA | None
    ) -> None:
        self._config = config
        self._dist_ctx = current_dist_context()
        self._trial = Trial(config, device, teacher)
        self._room = f"the {self._trial.available_bytes / 1e9:.1f} GB that {device} has free"

    def choose(
        self, user_keys: Collection[str], resuming: bool, note: Callable[[str], None]
    ) -> PretrainConfig:
        config = self._config
        recomputed = config.model_copy(update={"recompute": True})
        if "batch_size" in user_keys:
            if self._fits(config, 1.0):
                return config
            raise self._refusal(recomputed, resuming)

        candidate = config if "recompute" in user_keys else recomputed
        if candidate != config and self._fits(config, _USABLE_FRACTION):
            return config
        if not self._fits(candidate, 1.0 if resuming else _USABLE_FRACTION):
            smaller = None if resuming else self._largest_that_fits(candidate)
            if smaller is None:
                raise self._refusal(recomputed, resuming)
            candidate = smaller

        changes = []
        if candidate.recompute != config.recompute:
            changes.append("activations are recomputed in the backward pass (recompute=true)")
        if candidate.batch_size != config.batch_size:
            changes.append(f"the batch size is {candidate.batch_size}, not {config.batch_size}")
        if changes:
            note(f"To fit {self._room}, {' and '.join(changes)}.")
        return candidate

    def _fits(self, config: PretrainConfig, fraction: float) -> bool:
        """Whether every rank's step stays within this fraction of its GPU's free memory."""
        peak = self._trial.peak_bytes(config, self._dist_ctx.world_size)
        too_large = peak is None or peak > fraction * self._trial.available_bytes
        return not self._dist_ctx.all_reduce_max(too_large)[0]

    def _largest_that_fits(self, config: PretrainConfig) -> PretrainConfig | None:
        """Among the smaller batches that the ranks can share."""
        world_size = self._dist_ctx.world_size
        limit = config.batch_size // world_size
        per_rank = [*range(2, min(_ROUND_SIZE, limit)), *range(_ROUND_SIZE, limit, _ROUND_SIZE)]
        resized = [config.model_copy(update={"batch_size": n * world_size}) for n in per_rank]
        candidates = [each for each in resized if each.num_shards % world_size == 0]
        first_too_large = bisect.bisect_left(
            candidates, True, key=lambda each: not self._fits(each, _USABLE_FRACTION)
        )
        return candidates[first_too_large - 1] if first_too_large else None

    def _refusal(self, recomputed: PretrainConfig, resuming: bool) -> BatchTooLarge:
        config = self._config
        remedies = []
        if not resuming and (smaller := self._largest_that_fits(config)):
            remedies.append(f"--batch-size {smaller.batch_size} should fit.")
        if not config.recompute and self._fits(recomputed, 1.0):
            remedies.append("With --set recompute=true the present size fits.")
        elif not (remedies or resuming or config.recompute) and (
            smaller := self._largest_that_fits(recomputed)
        ):
            remedies.append(f"With --set recompute=true, --batch-size {smaller.batch_size} fits.")
        if not remedies and resuming:
            remedies.append("A run keeps its batch size, so free the GPU, or use more --devices.")
        elif not remedies:
            remedies.append(
                "No batch size does: free the GPU, or use a smaller --preset or --init."
            )
        return BatchTooLarge(
            f"A batch of {config.batch_size} does not fit {self._room}. {' '.join(remedies)}"
        )
