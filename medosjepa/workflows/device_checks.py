"""What `verify` checks on a GPU and on several processes: one step's results, speed and memory."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from medosjepa.compute.compilation import why_no_compiler
from medosjepa.compute.devices import default_preset, uses_bfloat16
from medosjepa.compute.distributed import current_dist_context, single_process
from medosjepa.core.config import PretrainConfig
from medosjepa.core.config_loader import build_config, read_preset
from medosjepa.core.errors import TrainingError
from medosjepa.core.observer import Observer
from medosjepa.pretraining.batch_size import fit_to_gpu
from medosjepa.pretraining.reference_step import ReferenceStep, relative_errors
from medosjepa.pretraining.trial import Trial, release_memory
from medosjepa.workflows.arguments import fit_batch_to_world_size

_CHECKED_PRESET = "mini"
_TIMED_SECONDS = 5.0  # for how long `measure_speed` trains
# The largest relative errors allowed in the loss and in each module's gradient. Rounding alone
# moves a float32 gradient by up to 1e-4. In bfloat16 it moves one by up to 0.2, since it also tips
# the choice between two patches that match nearly as well.
_MODULES = ("encoder", "flow_head", "refiner", "content_head", "salience_head")
_FLOAT32_LIMITS = {"loss": 1e-3} | dict.fromkeys(_MODULES, 0.01)
_BFLOAT16_LIMITS = {"loss": 0.01} | dict.fromkeys(_MODULES, 0.4)


@dataclass(frozen=True)
class StepCheck:
    """One training step, compared with a reference step."""

    name: str
    errors: dict[str, float] = field(default_factory=dict)  # relative, of the loss and gradients
    problem: str | None = None  # what failed, and the setting that avoids it
    skipped: str | None = None  # why the check was not run


@dataclass(frozen=True)
class Speed:
    """Throughput and memory of the default preset on one GPU, uncompiled and without decoding."""

    preset: str
    batch_size: int
    recompute: bool
    pairs_per_second: float
    peak_memory_gb: float


def check_against_cpu(device: torch.device, observer: Observer) -> list[StepCheck]:
    """One step on the GPU in float32, in bfloat16 and compiled, against float32 on the CPU."""
    step = ReferenceStep(build_config(PretrainConfig, read_preset(_CHECKED_PRESET)))
    reference = step.run(torch.device("cpu"))
    bfloat16 = uses_bfloat16(device, "auto")

    def check(name: str, remedy: str, bfloat16: bool, compiled: bool) -> StepCheck:
        limits = _BFLOAT16_LIMITS if bfloat16 else _FLOAT32_LIMITS
        return _check(name, lambda: step.run(device, bfloat16, compiled), reference, limits, remedy)

    remedy = "Use --device cpu, or another driver or torch"
    checks = [check("float32", remedy, bfloat16=False, compiled=False)]
    if bfloat16:
        remedy = "Add --set precision=float32"
        checks.append(check("bfloat16", remedy, bfloat16=True, compiled=False))
    if cause := why_no_compiler(device):
        reason = f"{cause}. Training will run uncompiled, as with --set compile=false"
        return [*checks, StepCheck("compiled", skipped=reason)]
    observer.note("Compiling a step. The first time, this takes minutes.")
    return [*checks, check("compiled", "Add --set compile=false", bfloat16, compiled=True)]


def check_collective_step(device: torch.device, observer: Observer) -> StepCheck:
    """A data-parallel step, against the same step in one process. Every rank must call this."""
    dist_ctx = current_dist_context()
    config = build_config(PretrainConfig, read_preset(_CHECKED_PRESET))
    config = fit_batch_to_world_size(config, dist_ctx.world_size, (), note=lambda _: None)
    with single_process():
        reference = ReferenceStep(config).run(device)
    remedy = "Use --devices 1"
    if device.type == "cuda":
        remedy = "Set the environment variable NCCL_P2P_DISABLE=1, or use --devices 1"
    observer.note(f"Sharing a step among {dist_ctx.world_size} processes. If this hangs: {remedy}.")
    step = ReferenceStep(config)
    name = f"{dist_ctx.world_size} processes"
    check = _check(name, lambda: step.run(device), reference, _FLOAT32_LIMITS, remedy)
    if not check.errors:
        # The step crashed, so the other ranks wait in a collective until this one exits.
        raise TrainingError(f"On rank {dist_ctx.rank}, {check.problem}.")
    return check


def measure_speed(device: torch.device, observer: Observer) -> Speed:
    """Time the default preset's training step, with its batch fitted to the GPU's memory."""
    preset = default_preset(device)
    config = build_config(PretrainConfig, read_preset(preset))
    config = fit_to_gpu(config, device, user_keys=(), resuming=False, note=observer.note)
    rate, peak_bytes = Trial(config, device).speed(config, _TIMED_SECONDS)
    release_memory()
    return Speed(str(preset), config.batch_size, config.recompute, rate, peak_bytes / 1e9)


def _check(
    name: str,
    run: Callable[[], dict[str, Tensor]],
    reference: dict[str, Tensor],
    limits: dict[str, float],
    remedy: str,
) -> StepCheck:
    """Run a step, and hold its relative errors to `limits`. A crash is reported as a problem."""
    try:
        errors = relative_errors(run(), reference)
    except Exception as error:  # drivers and compilers fail with errors of many classes
        cause = (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
        return StepCheck(name, problem=f"the step ({name}) failed: {cause}. {remedy}")
    # Unlike `error > limit`, this comparison also catches a NaN.
    over_limit = [
        f"{part} by {error:.2g}" for part, error in errors.items() if not error <= limits[part]
    ]
    if not over_limit:
        return StepCheck(name, errors)
    problem = f"the step ({name}) differs from the reference: {', '.join(over_limit)}. {remedy}"
    return StepCheck(name, errors, problem)
