"""A training step on the CPU in two threads ("streams"), each with half of the cores.

A small model's operations are too short to parallelise well: two cores run them only 1.4 times as
fast as one. Running whole branches of the step at the same time scales better.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor, nn

from medosjepa.compute.cpu_threads import new_workers
from medosjepa.training.steps.step import Batch, Terms, TrainStep


@dataclass(frozen=True)
class Branches(Generic[Batch]):
    """How a step divides into two independent branches."""

    # It splits a batch into a main and a side batch, whose losses add up to the whole loss.
    split: Callable[[Batch], tuple[Batch, Batch]]
    # Only the main branch uses this module, and no gradient passes through it to the rest.
    isolated: nn.Module


def has_spare_cores(device: torch.device) -> bool:
    """Whether `device` is a CPU on which torch may use more than one thread."""
    return device.type == "cpu" and torch.get_num_threads() > 1


class TwoStreamStep(Generic[Batch]):
    """A `TrainStep` whose work is divided between two threads.

    The main stream runs the main branch's forward pass, then the isolated module's backward pass.
    The side stream runs the whole side branch, then the rest of the main branch's backward pass.
    So one thread sums each parameter's gradient, in a fixed order, and runs repeat exactly.
    """

    def __init__(self, train_step: TrainStep[Batch], model: nn.Module, branches: Branches[Batch]):
        self._train_step = train_step
        self._model = model
        self._branches = branches
        threads = torch.get_num_threads()
        self._main_stream = new_workers(1, threads - threads // 2)
        self._side_stream = new_workers(1, threads // 2)

    def __call__(self, batch: Batch, progress: float) -> Terms:
        """Replace the model's gradients with this batch's, and return the detached loss terms."""
        self._model.zero_grad()
        main_batch, side_batch = self._branches.split(batch)
        side_job = self._side_stream.submit(self._forward_and_backward, side_batch, progress)
        main_job = self._main_stream.submit(self._train_step.forward, main_batch, progress)
        main_terms = main_job.result()

        isolated = set(self._branches.isolated.parameters())

        def backward(of_isolated: bool) -> None:
            trainable = (p for p in self._model.parameters() if p.requires_grad)
            inputs: list[Tensor] = [p for p in trainable if (p in isolated) == of_isolated]
            main_terms["loss"].backward(inputs=inputs, retain_graph=True)

        isolated_job = self._main_stream.submit(backward, of_isolated=True)
        rest_job = self._side_stream.submit(backward, of_isolated=False)
        isolated_job.result()
        rest_job.result()

        side_terms = side_job.result()
        terms = main_terms | side_terms | {"loss": main_terms["loss"] + side_terms["loss"]}
        return {name: term.detach().float() for name, term in terms.items()}

    def _forward_and_backward(self, batch: Batch, progress: float) -> Terms:
        terms = self._train_step.forward(batch, progress)
        if terms["loss"].requires_grad:  # all that this branch trains may be frozen for now
            terms["loss"].backward()
        return terms
