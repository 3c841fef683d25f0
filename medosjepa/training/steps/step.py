"""The forward and backward pass of a training step, with DDP and autocast."""

import warnings
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from medosjepa.compute.compilation import compile_enabled
from medosjepa.compute.distributed import SINGLE_PROCESS, DistContext

Batch = TypeVar("Batch")
Terms = dict[str, Tensor]  # scalar loss terms by name; the one called `loss` is minimised


class _Objective(nn.Module):
    """The loss function as a module, because DDP hooks into a module's forward pass."""

    def __init__(self, model: nn.Module, losses: Callable[[Any, float], Terms]) -> None:
        super().__init__()
        self.model = model
        self._losses = losses

    def forward(self, batch: object, progress: float) -> Terms:
        return self._losses(batch, progress)


class TrainStep(Generic[Batch]):
    """Computes a batch's loss terms and the model's gradients. It updates no parameter."""

    def __init__(
        self,
        model: nn.Module,
        losses: Callable[[Batch, float], Terms],
        dist_ctx: DistContext,
        *,
        bfloat16: bool,
        compiled: bool = False,
        has_unused_parameters: bool = True,
    ) -> None:
        """Wrap the model in DDP if there are several ranks.

        Args:
            losses: maps a batch and the run's progress, from 0 to 1, to the loss terms.
            bfloat16: whether the forward pass runs under autocast.
            compiled: whether the regions marked `@compile_region` are compiled.
            has_unused_parameters: whether a trainable parameter may get no gradient in a step.
        """
        self.model = model
        self.device = next(model.parameters()).device
        self._losses = losses
        self.dist_ctx = dist_ctx
        self.bfloat16 = bfloat16
        self.compiled = compiled
        self._objective: nn.Module = _Objective(model, losses)
        if dist_ctx.world_size > 1:
            # A 1x1 convolution's weight has two equivalent layouts, and DDP warns if they differ.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
            # Newer versions of torch deprecate `broadcast_buffers`; older ones lack its new name.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                self._objective = DistributedDataParallel(
                    self._objective,
                    find_unused_parameters=has_unused_parameters,
                    broadcast_buffers=False,
                )

    def alone(self) -> "TrainStep[Batch]":
        """The eager step on the same model and this rank's batch, without any collective."""
        return TrainStep(self.model, self._losses, SINGLE_PROCESS, bfloat16=self.bfloat16)

    @torch.enable_grad()  # a caller's no_grad() must not reach the training
    def forward(self, batch: Batch, progress: float) -> Terms:
        """The forward pass alone. The terms are this rank's, and carry their autograd graph."""
        # A CUDA graph must cast the weights again on each replay, so the casts are not cached.
        autocast = torch.autocast(
            self.device.type, torch.bfloat16, enabled=self.bfloat16, cache_enabled=False
        )
        with autocast, compile_enabled(self.compiled), self.dist_ctx.sync_batch_statistics():
            return self._objective(batch, progress)

    def __call__(self, batch: Batch, progress: float) -> Terms:
        """Replace the model's gradients with this batch's.

        Returns:
            The loss terms, detached, in float32 and averaged over the ranks.
        """
        self._objective.zero_grad()
        terms = self.forward(batch, progress)
        terms["loss"].backward()
        values = torch.stack([term.detach().float() for term in terms.values()])
        return dict(zip(terms, self.dist_ctx.mean(values), strict=True))
