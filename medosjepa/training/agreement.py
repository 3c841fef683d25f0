"""Whether two ways of taking a training step give the same loss and gradients."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

# The scalar `loss`, and the flattened gradient of each top-level module, all on the CPU.
StepResult = dict[str, Tensor]

# The largest relative errors allowed in the loss and in each module's gradient. Rounding alone
# moves a float32 gradient by up to 1e-4. In bfloat16 it moves one by up to 0.2, since it also tips
# the choice between two patches that match nearly as well.
_FLOAT32_LIMITS = (1e-3, 0.01)
_BFLOAT16_LIMITS = (0.01, 0.4)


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
    name: str, run: Callable[[], StepResult], reference: StepResult, bfloat16: bool
) -> StepCheck:
    """Run a step, and compare it with `reference`. A crash is reported as a problem."""
    try:
        result = run()
    except Exception as error:  # drivers and compilers fail with errors of many classes
        return StepCheck(name, problem=f"the step ({name}) {failure(error)}")
    errors = relative_errors(result, reference)
    if not is_finite(result):
        return StepCheck(name, errors, f"the step ({name}) gave values that are not finite")
    loss_limit, gradient_limit = _BFLOAT16_LIMITS if bfloat16 else _FLOAT32_LIMITS
    over_limit = [
        f"{part} by {error:.2g}"
        for part, error in errors.items()
        if not error <= (loss_limit if part == "loss" else gradient_limit)
    ]
    if not over_limit:
        return StepCheck(name, errors)
    problem = f"the step ({name}) differs from the reference: {', '.join(over_limit)}"
    return StepCheck(name, errors, problem)


def failure(error: Exception) -> str:
    """A step's crash in one line. A compiler's error goes on for pages."""
    cause = (str(error).strip() or repr(error)).splitlines()[0].rstrip(".:")
    return f"failed: {cause[:200]}"
