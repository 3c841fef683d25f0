"""What `verify` checks on a GPU and on several processes: one step's results, speed and memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from medosjepa.checks.reference_step import ReferenceStep
from medosjepa.compute.compilation import why_no_compiler
from medosjepa.compute.devices import release_memory, uses_bfloat16
from medosjepa.compute.distributed import current_dist_context, single_process
from medosjepa.core.errors import TrainingError
from medosjepa.core.observer import Observer
from medosjepa.core.settings.config import ModelConfig
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.pretraining.batch_size import fit_to_gpu
from medosjepa.pretraining.recipe import recipe_config
from medosjepa.pretraining.trial import Trial
from medosjepa.training.batch_size import fit_batch_to_world_size
from medosjepa.training.steps.agreement import (
    BFLOAT16_LIMITS,
    FLOAT32_LIMITS,
    StepCheck,
    check_step,
)
from medosjepa.training.steps.guarded_step import COMPILED, CUDA_GRAPH

_CHECKED_PRESET = "mini"
_TIMED_SECONDS = 3.0  # for how long `check_default_step` trains
_REMEDIES = {
    "float32": "Use --device cpu, or another driver or torch",
    "bfloat16": "Add --set precision=float32",
    COMPILED: "A run finds that by itself and goes on uncompiled, as with --set compile=false",
    CUDA_GRAPH: "A run finds that by itself and goes on without, as with --set cuda_graph=false",
}


class DefaultStart(NamedTuple):
    """What the bare `pretrain` starts from on a device."""

    preset: str
    name: str  # of the public model
    shape: ModelConfig


@dataclass(frozen=True)
class Speed:
    """Throughput and memory of the bare `pretrain` on one GPU, without decoding."""

    preset: str
    batch_size: int
    recompute: bool
    pairs_per_second: float
    peak_memory_gb: float
    start: str  # the public model that has this shape
    fast_ways: list[str]  # those that passed their checks, and were timed


def _compared_config() -> PretrainConfig:
    """The step that two devices, which round differently, must agree on.

    It has no global matching. Untrained, that turns float32's rounding into a change of 5% in the
    refiner's gradient, so that a sound GPU would fail.
    """
    smooth = {"model": {"global_matching": False}}
    return recipe_config(_CHECKED_PRESET, smooth)


def check_against_cpu(device: torch.device) -> Iterator[StepCheck]:
    """One step on the GPU in float32 and in bfloat16, against float32 on the CPU."""
    step = ReferenceStep(_compared_config())
    reference = step.run(torch.device("cpu"))
    for name in ("float32", "bfloat16") if uses_bfloat16(device, "auto") else ("float32",):
        bfloat16 = name == "bfloat16"
        limits = BFLOAT16_LIMITS if bfloat16 else FLOAT32_LIMITS
        check = check_step(name, partial(step.run, device, bfloat16), reference, limits)
        yield _with_remedy(check, _REMEDIES[name])


def check_collective_step(device: torch.device, observer: Observer) -> StepCheck:
    """A data-parallel step, against the same step in one process. Every rank must call this."""
    dist_ctx = current_dist_context()
    config = _compared_config()
    config = fit_batch_to_world_size(config, dist_ctx.world_size, (), note=lambda _: None)
    with single_process():
        reference = ReferenceStep(config).run(device)
    remedy = "Use --devices 1"
    if device.type == "cuda":
        remedy = "Set the environment variable NCCL_P2P_DISABLE=1, or use --devices 1"
    observer.note(f"Sharing a step among {dist_ctx.world_size} processes. If this hangs: {remedy}.")
    run = partial(ReferenceStep(config).run, device)
    check = check_step(f"{dist_ctx.world_size} processes", run, reference, FLOAT32_LIMITS)
    check = _with_remedy(check, remedy)
    if not check.errors:
        # The step crashed, so the other ranks wait in a collective until this one exits.
        raise TrainingError(f"On rank {dist_ctx.rank}, {check.problem}.")
    return check


def default_config(start: DefaultStart) -> PretrainConfig:
    """The settings of the bare `pretrain`."""
    return recipe_config(start.preset, start=start.shape)


def check_default_step(
    device: torch.device,
    start: DefaultStart,
    quick: bool,
    observer: Observer,
    report: Callable[[StepCheck], None],
) -> Speed:
    """Take the largest step of the bare `pretrain` under a run's own guard, and time it.

    The weights are random and the frames noise, so nothing is downloaded or read.

    Args:
        quick: whether to leave out compiling, which takes minutes.
    """
    config = fit_to_gpu(default_config(start), device, (), resuming=False, note=observer.note)
    fast_ways = [CUDA_GRAPH]
    if quick:
        report(StepCheck(COMPILED, skipped="it takes minutes. Leave out --quick to check it"))
    elif cause := why_no_compiler(device):
        report(StepCheck(COMPILED, skipped=f"{cause.rstrip('.')}. Runs will go on uncompiled"))
    else:
        observer.note("Compiling the ViT. The first time, this takes minutes.")
        fast_ways.insert(0, COMPILED)
    passed: list[str] = []

    def on_check(check: StepCheck) -> None:
        if not check.problem:
            passed.append(check.name)
        report(_with_remedy(check, _REMEDIES.get(check.name, _REMEDIES[COMPILED])))

    rate, peak_bytes = Trial(config, device).speed(config, _TIMED_SECONDS, fast_ways, on_check)
    release_memory()
    peak_gb = peak_bytes / 1e9
    return Speed(
        start.preset, config.batch_size, config.recompute, rate, peak_gb, start.name, passed
    )


def _with_remedy(check: StepCheck, remedy: str) -> StepCheck:
    return replace(check, problem=f"{check.problem}. {remedy}") if check.problem else check
