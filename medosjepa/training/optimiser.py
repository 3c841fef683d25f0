"""The optimiser: AdamW and Muon, with learning-rate schedules and gradient clipping."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from medosjepa.compute.devices import uses_bfloat16
from medosjepa.core.settings.config import TrainingConfig
from medosjepa.training.muon import Muon
from medosjepa.training.schedule import LRSchedule

_NO_WEIGHT_DECAY = ("pos_embed", "cls_token", "reg_token")  # besides biases and norms' scales


class Optimiser:
    """AdamW (Loshchilov and Hutter, ICLR 2019), and Muon where asked, that skip a non-finite step.

    The device decides whether to skip, so the host never waits for it.
    """

    def __init__(
        self, model: nn.Module, config: TrainingConfig, schedule_of: Callable[[str], LRSchedule]
    ) -> None:
        """`schedule_of` maps a parameter's name to its learning-rate schedule."""
        groups = defaultdict(list)  # by schedule and weight decay
        by_module = defaultdict(list)  # by top-level module
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                decays = parameter.ndim > 1 and not name.endswith(_NO_WEIGHT_DECAY)
                weight_decay = config.weight_decay if decays else 0.0
                groups[schedule_of(name), weight_decay].append(parameter)
                by_module[name.split(".")[0]].append(parameter)
        self._clip_groups = list(by_module.values())
        self._max_norm = config.gradient_clip
        self._warmup = config.warmup
        adam_groups: list[dict[str, Any]] = []
        muon_groups: list[dict[str, Any]] = []
        for (schedule, weight_decay), parameters in groups.items():
            group = {"params": parameters, "weight_decay": weight_decay}
            (muon_groups if schedule.is_muon else adam_groups).append(group)
        # In the order of AdamW's groups, and then Muon's.
        self._schedules = sorted((each for each, _ in groups), key=lambda each: each.is_muon)
        self._adam = torch.optim.AdamW(adam_groups, betas=(0.9, 0.98), fused=True)
        self._muon = Muon(muon_groups, {}) if muon_groups else None
        bfloat16 = uses_bfloat16(next(model.parameters()).device, config.precision)
        self._muon_dtype = torch.bfloat16 if bfloat16 else torch.float32

    def state_dict(self) -> dict[str, Any]:
        return self._adam.state_dict() | ({"muon": self._muon.state_dict()} if self._muon else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adam.load_state_dict(state)
        if self._muon:
            self._muon.load_state_dict(state["muon"])

    def step(self, loss: Tensor, progress: float) -> Tensor:
        """Clip the gradients and update the parameters.

        Args:
            loss: the scalar that the gradients came from. It is only checked for being finite.
            progress: the fraction of the run that is done, which sets the learning rates.

        Returns:
            The gradient's norm before clipping, a scalar. If it is not finite, the step was
            skipped.
        """
        groups = self._adam.param_groups + (self._muon.param_groups if self._muon else [])
        for group, schedule in zip(groups, self._schedules, strict=True):
            group["lr"] = schedule.at(progress, self._warmup)
        # Each top-level module is clipped by itself, so that one head's large gradient does not
        # shrink the others' steps.
        norms = [
            nn.utils.clip_grad_norm_(parameters, self._max_norm)
            for parameters in self._clip_groups
            if any(parameter.grad is not None for parameter in parameters)
        ]
        # Adding 0 * loss makes the norm NaN if the loss is not finite.
        norm = torch.stack(norms).norm() + 0 * loss.detach()
        # A fused optimiser skips its update if `found_inf` is 1. GradScaler uses the same hook.
        self._adam.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
        self._adam.step()
        if self._muon:
            self._muon.update(norm.isfinite(), self._muon_dtype)
        return norm
