"""Pretraining steps on noise, to learn a run's memory and speed before it starts."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from medosjepa.compute.devices import free_bytes, release_memory, uses_bfloat16
from medosjepa.compute.distributed import SINGLE_PROCESS
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.pretraining.adaptation import Adaptation, starting_model
from medosjepa.pretraining.data.batches import PretrainBatch
from medosjepa.pretraining.data.loader import noise_batches
from medosjepa.pretraining.loss import branches_of, pretraining_losses
from medosjepa.training.optimiser import Optimiser
from medosjepa.training.steps.agreement import StepCheck
from medosjepa.training.steps.cpu_streams import TwoStreamStep, has_spare_cores
from medosjepa.training.steps.guarded_step import COMPILED, GuardedStep, fast_ways_for
from medosjepa.training.steps.step import Terms, TrainStep

# At the end of a run the ViT has thawed and the occlusion masks are on, so its steps are largest.
_PROGRESS = 1.0
# The first step allocates the optimiser's state, and the second is the first to hold it.
_STEPS_TO_PEAK = 2
# cuBLAS, NCCL and kernels that load late take memory outside torch's allocator. If they find none
# they fail with errors of their own, so a trial leaves them the rest.
_MAX_FRACTION_OF_FREE = 0.95
_ESTIMATE_SECONDS = 3  # for which steps are timed, to tell the user how long a run will take


class Trial:
    """One model on a GPU, tried with any batch size. No other rank takes part."""

    def __init__(
        self, config: PretrainConfig, device: torch.device, teacher: MCJEPA | None = None
    ) -> None:
        self._device = device
        self._model: MCJEPA = starting_model(config, None, teacher)
        self._teacher = teacher
        release_memory()
        self._baseline_bytes = torch.cuda.memory_allocated(device)
        free, total = torch.cuda.mem_get_info(device)
        self._own_limit = torch.cuda.get_per_process_memory_fraction(device)
        self.available_bytes = free_bytes(device)
        usable_bytes = self._baseline_bytes + _MAX_FRACTION_OF_FREE * free
        self._trial_limit = min(self._own_limit, usable_bytes / total)

    def peak_bytes(self, config: PretrainConfig, world_size: int = 1) -> int | None:
        """The memory of one rank's largest step, uncompiled. None if it runs out."""
        torch.cuda.reset_peak_memory_stats(self._device)
        torch.cuda.set_per_process_memory_fraction(self._trial_limit, self._device)
        try:
            self._take_steps(config, world_size)
            peak = self._peak_so_far()
        except torch.OutOfMemoryError:
            peak = None
        finally:
            torch.cuda.set_per_process_memory_fraction(self._own_limit, self._device)
        self._model.zero_grad()
        if self._teacher is not None:
            self._teacher.cpu()
        release_memory()
        return peak

    def speed(
        self,
        config: PretrainConfig,
        seconds: float,
        fast_ways: Sequence[str],
        report: Callable[[StepCheck], None],
    ) -> tuple[float, int]:
        """Pairs a second and peak bytes, without decoding, over about `seconds`.

        `fast_ways` and `report` are as for `GuardedStep`.
        """
        torch.cuda.reset_peak_memory_stats(self._device)
        steps = _steps_on_noise(
            self._model, self._teacher, config, self._device, 1, fast_ways, report
        )
        step_seconds = _seconds_per_step(steps, self._device, seconds)
        return config.samples_per_step / step_seconds, self._peak_so_far()

    def _take_steps(self, config: PretrainConfig, world_size: int) -> None:
        steps = _steps_on_noise(self._model, self._teacher, config, self._device, world_size)
        for _ in itertools.islice(steps, _STEPS_TO_PEAK):
            pass

    def _peak_so_far(self) -> int:
        return torch.cuda.max_memory_allocated(self._device) - self._baseline_bytes


def expected_seconds(
    config: PretrainConfig, device: torch.device, teacher: MCJEPA | None, world_size: int
) -> float:
    """Roughly how long a run's steps take on this device, without compiling or decoding."""
    assert config.steps is not None
    model = starting_model(config, None, teacher)
    fast_ways = [way for way in fast_ways_for(config, device, True, 0.0) if way != COMPILED]
    steps = _steps_on_noise(model, teacher, config, device, world_size, fast_ways)
    step_seconds = _seconds_per_step(steps, device, _ESTIMATE_SECONDS)
    del model, steps
    if device.type == "cuda":
        release_memory()
    return config.steps * step_seconds


def _seconds_per_step(steps: Iterator[None], device: torch.device, seconds: float) -> float:
    """The mean time of the steps in about `seconds`, after a first one that chooses kernels."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    next(steps)
    started = now()
    count = 0
    while count == 0 or time.perf_counter() - started < seconds:
        next(steps)
        count += 1
    return (now() - started) / count


def _steps_on_noise(
    model: MCJEPA,
    teacher: MCJEPA | None,
    config: PretrainConfig,
    device: torch.device,
    world_size: int,
    fast_ways: Sequence[str] = (),
    report: Callable[[StepCheck], None] = lambda _: None,
) -> Iterator[None]:
    """Take one rank's steps, without end. They change `model`."""
    config = config.model_copy(update={"batch_size": config.batch_size // world_size})
    model = model.to(device)
    model.encoder.recompute = config.recompute
    adaptation = Adaptation(model, config, teacher)
    optimiser = Optimiser(model, config, adaptation.schedule_of)
    plain_step = TrainStep[PretrainBatch](
        model,
        lambda batch, progress: pretraining_losses(model, batch, config, progress, adaptation),
        SINGLE_PROCESS,
        bfloat16=uses_bfloat16(device, config.precision),
    )
    train_step: Callable[[PretrainBatch, float], Terms] = plain_step
    branches = branches_of(model, config)
    if fast_ways:
        train_step = GuardedStep(plain_step, fast_ways, None, report)
    elif branches and world_size == 1 and has_spare_cores(device):
        train_step = TwoStreamStep(plain_step, model, branches)
    # DDP keeps a second copy of the gradients in its buckets.
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    _buckets = [torch.empty_like(weight) for weight in trained if world_size > 1]
    for batch in noise_batches(config, device, adaptation.teach):
        optimiser.step(train_step(batch, _PROGRESS)["loss"], _PROGRESS)
        adaptation.average.update(1)
        yield
