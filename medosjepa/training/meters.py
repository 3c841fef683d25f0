"""Averages of the loss terms and the throughput between two rows of the log."""

import time

import torch
from torch import Tensor

from medosjepa.core.errors import TrainingError

MAX_SKIPPED_IN_A_ROW = 5  # this many consecutive non-finite steps end the run


class LossMeter:
    """Collects each step's loss terms. They stay on the device until `read` is called."""

    def __init__(self, device: torch.device, samples_per_step: int) -> None:
        self._samples_per_step = samples_per_step
        self._skip_streak = torch.zeros((), device=device)
        self._longest_skip_streak = torch.zeros((), device=device)
        self._names: list[str] = []
        self.restart()

    def restart(self) -> None:
        """Begin a new interval. A streak of skipped steps carries over."""
        self._rows: list[Tensor] = []
        self._data_wait_seconds = 0.0
        self._started = time.perf_counter()

    def add(
        self, terms: dict[str, Tensor], gradient_norm: Tensor, data_wait_seconds: float
    ) -> None:
        """Record one step's scalars. A non-finite `gradient_norm` marks a skipped step."""
        self._names = [*terms, "gradient_norm"]
        scalars = [*terms.values(), gradient_norm]
        self._rows.append(torch.stack([scalar.detach().float() for scalar in scalars]))
        self._skip_streak = (self._skip_streak + 1) * ~gradient_norm.isfinite()
        self._longest_skip_streak = self._longest_skip_streak.maximum(self._skip_streak)
        self._data_wait_seconds += data_wait_seconds

    def skips_often(self) -> bool:
        """Whether enough steps were skipped, in a row or since `restart`, to suspect a fault."""
        skipped = (~torch.stack(self._rows)[:, -1].isfinite()).sum()
        return skipped.maximum(self._longest_skip_streak).item() >= MAX_SKIPPED_IN_A_ROW

    def forget_streak(self) -> None:
        self._skip_streak.zero_()
        self._longest_skip_streak.zero_()

    def read(self, step: int) -> tuple[dict[str, float], int]:
        """Summarise the steps since `restart`. This waits for the device.

        Returns:
            Each term's mean over the steps that were not skipped, with the throughput; and the
            number of skipped steps.

        Raises:
            TrainingError: if the run has diverged.
        """
        if self._longest_skip_streak.item() >= MAX_SKIPPED_IN_A_ROW:
            raise TrainingError(
                f"The run diverged: by step {step} the loss or its gradient was not finite "
                f"{MAX_SKIPPED_IN_A_ROW} times in a row. The last checkpoint is kept. Start a new "
                "run with a lower learning_rate and head_learning_rate."
            )
        rows = torch.stack(self._rows).cpu()
        gradient_norms = rows[:, -1]
        finite_rows = rows[gradient_norms.isfinite()]
        elapsed = time.perf_counter() - self._started
        means = dict(zip(self._names, finite_rows.mean(0).tolist(), strict=True))
        means["samples_per_second"] = len(rows) * self._samples_per_step / elapsed
        means["data_wait_share"] = min(self._data_wait_seconds / elapsed, 1.0)
        return means, len(rows) - len(finite_rows)
