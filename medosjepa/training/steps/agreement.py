"""Whether two ways of taking a training step give the same loss and gradients."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from medosjepa.core.text import first_line

# The scalar `loss`, and the flattened gradient of each top-level module, all on the CPU.
StepResult = dict[str, Tensor]


class Limits(NamedTuple):
    """The largest relative errors that rounding explains."""

    loss: float
    gradient: float  # of each top-level module


FLOAT32_LIMITS = Limits(1e-3, 0.01)  # rounding alone moves a gradient by up to 1e-4
# Here by up to 0.3, since it also tips the choice between two patches that match nearly as well.
BFLOAT16_LIMITS = Limits(0.01, 0.4)
PINNED_BFLOAT16_LIMITS = Limits(0.01, 0.08)  # where both forward passes have the same values


@dataclass(frozen=True)
class StepCheck:
    """One training step, compared with a reference step."""

    name: str
    errors: dict[str, float] = field(default_factory=dict)  # relative, of the loss and gradients
    problem: str | None = None  # what failed
    skipped: str | None = None  # why the check was not run


def step_result(model: nn.Module, loss: Tensor) -> StepResult:
    """What the step that gave `loss` has left in `model`. A module with no gradient is absent."""
    result = {"loss": loss.to("cpu", copy=True)}
    for name, module in model.named_children():
        if gradients := [p.grad.cpu().flatten() for p in module.parameters() if p.grad is not None]:
            result[name] = torch.cat(gradients)
    return result


def is_finite(result: StepResult) -> bool:
    return all(values.isfinite().all() for values in result.values())


def relative_errors(result: StepResult, reference: StepResult) -> dict[str, float]:
    """||result - reference|| / ||reference|| for each entry. Lost gradients give infinity."""
    errors = {}
    for name, expected in reference.items():
        if name not in result or result[name].shape != expected.shape:
            errors[name] = math.inf
        else:
            # A new head may pass no gradient at all, and two zeros agree.
            errors[name] = ((result[name] - expected).norm() / (expected.norm() + 1e-12)).item()
    return errors


def check_step(
    name: str, run: Callable[[], StepResult], reference: StepResult, limits: Limits
) -> StepCheck:
    """Run a step, and compare it with `reference`. A crash is reported as a problem."""
    try:
        result = run()
    except Exception as error:  # drivers and compilers fail with errors of many classes
        return StepCheck(name, problem=f"the step ({name}) {failure(error)}")
    errors = relative_errors(result, reference)
    if not is_finite(result):
        return StepCheck(name, errors, f"the step ({name}) gave values that are not finite")
    over_limit = [
        f"{part} by {error:.2g}"
        for part, error in errors.items()
        if not error <= (limits.loss if part == "loss" else limits.gradient)
    ]
    if not over_limit:
        return StepCheck(name, errors)
    problem = f"the step ({name}) differs from the reference: {', '.join(over_limit)}"
    return StepCheck(name, errors, problem)


def failure(error: Exception) -> str:
    """A step's crash in one line."""
    cause = first_line(error).rstrip(".:")
    return f"failed: {cause[:200]}"
