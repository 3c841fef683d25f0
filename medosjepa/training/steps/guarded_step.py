"""The fast ways to take a step, compiling and a CUDA graph, each trusted only once it is checked.

A compiler can crash on our step, give NaN, or give wrong gradients without a sign. None of these
may end or spoil a run, so each fast way must first repeat the eager step on one batch.

The check is repeated when the ViT thaws and when the occlusion masks start. The flow's network and
losses are never compiled, because the losses crash torch 2.11's compiler.
"""

import copy
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Generic

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from medosjepa.compute.compilation import pinned_to_eager
from medosjepa.compute.devices import release_memory
from medosjepa.compute.distributed import current_dist_context
from medosjepa.core.errors import TrainingError
from medosjepa.core.settings.config import TrainingConfig
from medosjepa.training.steps.agreement import (
    BFLOAT16_LIMITS,
    FLOAT32_LIMITS,
    PINNED_BFLOAT16_LIMITS,
    StepCheck,
    StepResult,
    check_step,
    failure,
    is_finite,
    step_result,
)
from medosjepa.training.steps.cuda_graph import CudaGraphStep
from medosjepa.training.steps.step import Batch, Terms, TrainStep

COMPILED = "compiled"
CUDA_GRAPH = "CUDA graph"
_UNCHECKED = object()  # it equals no phase
_MIN_STEPS_TO_COMPILE = 5000  # with fewer ahead, a run is compiled only if its settings say so
_STEPS_PER_MINUTE = 400  # about what an H100 makes, for that decision in a run that is timed


def fast_ways_for(
    config: TrainingConfig, device: torch.device, is_static: bool, progress: float
) -> list[str]:
    """The fast ways that are worth trying for the rest of this command.

    Args:
        is_static: whether the steps of each phase of the run do the same work.
        progress: the fraction of the run that is done.
    """
    static_on_gpu = is_static and device.type == "cuda"
    steps_in_time = _STEPS_PER_MINUTE * (config.max_minutes or math.inf)
    length = steps_in_time if config.steps is None else config.steps
    is_long = min(length * (1 - progress), steps_in_time) >= _MIN_STEPS_TO_COMPILE
    fast_ways = []
    if config.compile or (config.compile is None and static_on_gpu and is_long):
        fast_ways.append(COMPILED)
    # DDP's hooks run on the host, so a graph cannot record them.
    if config.cuda_graph and static_on_gpu and current_dist_context().world_size == 1:
        fast_ways.append(CUDA_GRAPH)
    return fast_ways


class GuardedStep(Generic[Batch]):
    """A `TrainStep` that goes as fast as it can while it gives the eager step's results.

    A fast way that fails is given up for the rest of the command. Every rank must make the same
    calls, and all give it up together.
    """

    def __init__(
        self,
        train_step: TrainStep[Batch],
        fast_ways: Sequence[str],
        phase_of: Callable[[float], Hashable] | None,
        report: Callable[[StepCheck], None],
    ) -> None:
        """Nothing is compiled or recorded before the first call.

        Args:
            fast_ways: those to try, of `COMPILED` and `CUDA_GRAPH`. A graph needs a single rank.
            phase_of: maps the run's progress to a phase, whose steps all do the same work. The
                fast ways are checked again in each. With None the run has one phase.
            report: it is given each check as it ends, and each later failure.
        """
        self.fast_ways = list(fast_ways)  # those that have not failed
        self._train_step = train_step
        self._phase_of = phase_of or (lambda _: None)
        self._report = report
        self._checked_phase: Hashable = _UNCHECKED
        self._graph: CudaGraphStep[Batch] | None = None

    @property
    def is_fast(self) -> bool:
        """Whether a fast way is in use."""
        return bool(self.fast_ways) and self._checked_phase is not _UNCHECKED

    @property
    def holds_graph(self) -> bool:
        return self._graph is not None

    def __call__(self, batch: Batch, progress: float) -> Terms:
        """As `TrainStep`, but the next call may overwrite the tensors that are returned."""
        if self.fast_ways and self._phase_of(progress) != self._checked_phase:
            self._check(batch, progress)
        if self.is_fast:
            try:
                return (self._graph or self._train_step)(batch, progress)
            except Exception as error:  # the compiler runs again whenever an input's layout changes
                fault = failure(error)
                if self._train_step.dist_ctx.world_size > 1:  # the others are in a collective
                    raise TrainingError(
                        f"On one rank, the compiled step {fault}. The last checkpoint is whole, "
                        "and the same command resumes. If this recurs, add --set compile=false."
                    ) from error
            self.give_up(fault)
        return self._train_step(batch, progress)

    def give_up(self, fault: str) -> None:
        """Take eager steps from now on. `fault` says what the fast step did."""
        name = ", ".join(self.fast_ways)
        self._report(StepCheck(name, problem=f"the step ({name}) {fault}"))
        self.fast_ways = []
        self.release()

    def release(self) -> None:
        """Go back to the eager step until the next check, and free a graph's memory."""
        self._checked_phase = _UNCHECKED
        self._train_step.compiled = False
        self._drop_graph()

    def _drop_graph(self) -> None:
        self._graph = None
        self._train_step.model.zero_grad()
        if self._train_step.device.type == "cuda":
            release_memory()

    def _check(self, batch: Batch, progress: float) -> None:
        """Compare each fast way with the eager step, and keep those that agree."""
        self.release()
        # Each rank checks alone, since a crash amid collectives would leave the others waiting.
        alone = self._train_step.alone()
        reference = self._result_of(alone, batch, progress)
        if self._on_any_rank(not is_finite(reference)):
            return  # this batch can judge nothing, so the next one is tried
        compiled_result: StepResult = {}

        def run_compiled() -> StepResult:
            compiled_result.update(self._result_of(alone, batch, progress))
            if not is_finite(compiled_result):
                return compiled_result
            with pinned_to_eager():
                return self._result_of(alone, batch, progress) | {"loss": compiled_result["loss"]}

        def record_and_replay(batch: Batch, progress: float) -> Terms:
            self._graph = CudaGraphStep(alone, batch, progress)
            return self._graph(batch, progress)

        if COMPILED in self.fast_ways:
            alone.compiled = True
            limits = PINNED_BFLOAT16_LIMITS if alone.bfloat16 else FLOAT32_LIMITS
            passed = self._keep_if_right(check_step(COMPILED, run_compiled, reference, limits))
            alone.compiled = self._train_step.compiled = passed
            if passed:
                reference = compiled_result  # a graph must repeat the step that it records
        if CUDA_GRAPH in self.fast_ways:
            run_graph = partial(self._result_of, record_and_replay, batch, progress)
            limits = BFLOAT16_LIMITS if alone.bfloat16 else FLOAT32_LIMITS
            if not self._keep_if_right(check_step(CUDA_GRAPH, run_graph, reference, limits)):
                self._drop_graph()
        self._checked_phase = self._phase_of(progress)

    def _keep_if_right(self, check: StepCheck) -> bool:
        """Report a fast way's check, and say whether it passed on every rank."""
        if self._on_any_rank(check.problem is not None):
            problem = check.problem or f"the step ({check.name}) failed on another rank"
            check = replace(check, problem=problem)
            self.fast_ways.remove(check.name)
        self._report(check)
        return check.problem is None

    def _on_any_rank(self, condition: bool) -> bool:
        return bool(self._train_step.dist_ctx.all_reduce_max(condition)[0])

    def _result_of(
        self, step: Callable[[Batch, float], Terms], batch: Batch, progress: float
    ) -> StepResult:
        """Take a trial step, which leaves no trace in running statistics or random generators."""
        model = self._train_step.model
        device = self._train_step.device
        buffers = {buffer: buffer.clone() for buffer in model.buffers()}
        # A batch may hold a generator, which the step advances. Its tensors need no copy.
        tensors = {id(leaf): leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)}
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                terms = step(copy.deepcopy(batch, tensors), progress)
            return step_result(model, terms["loss"])
        finally:
            for buffer, before in buffers.items():
                buffer.copy_(before)
