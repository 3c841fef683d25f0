"""The checks of `verify`, in their order, and what they found."""

import platform
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import metadata

import torch

from medosjepa.checks.device_checks import (
    DefaultStart,
    Speed,
    check_against_cpu,
    check_default_step,
)
from medosjepa.checks.pytest_runner import SuiteResult, run_suite
from medosjepa.compute.devices import uses_bfloat16
from medosjepa.core.errors import BatchTooLarge
from medosjepa.core.observer import Observer
from medosjepa.core.settings.medos import MedOSConfig
from medosjepa.core.text import first_line
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.medos.model import MedOS
from medosjepa.pretraining.data.loader import random_batch
from medosjepa.pretraining.loss import pretraining_losses
from medosjepa.pretraining.recipe import recipe_config
from medosjepa.training.steps.agreement import StepCheck

# The output shapes of the paper's synthetic forward pass (section 3.2).
_PAPER_SHAPES = {
    "encode": [2, 192],
    "flow": [2, 2, 64, 64],
    "risk_score": [2, 1],
    "robot_waypoints": [2, 3, 6],
}
_LIBRARIES = ("torch", "timm", "decord", "decord2", "av", "opencv-python-headless", "numpy")


@dataclass(frozen=True)
class VerifyResult:
    ok: bool
    device: str
    versions: dict[str, str]
    losses: dict[str, float]  # the mini model's loss terms, on noise
    shapes: dict[str, list[int]]  # its outputs' shapes
    forward_seconds: float  # its training forward pass
    tests: SuiteResult | None  # None if the suite was not run
    problems: list[str]
    checks: list[StepCheck] = field(default_factory=list)  # on a GPU, or on several processes
    speed: Speed | None = None  # on a GPU


@dataclass
class Findings:
    """The results so far. Each is announced at once, so a stopped `verify` has shown them all."""

    observer: Observer
    checks: list[StepCheck] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def add(self, what: str, problems: Sequence[str] = ()) -> None:
        self.problems += problems
        for problem in problems:
            self.observer.note(f"Failed: {problem}.")
        if not problems:
            self.observer.note(f"Passed: {what}.")

    def add_check(self, check: StepCheck) -> None:
        self.checks.append(check)
        if check.skipped:
            self.observer.note(f"Not checked, {check.name}: {check.skipped}.")
        elif check.problem:
            self.add(check.name, [check.problem])
        else:
            self.add(f"the step ({check.name}) is within {max(check.errors.values()):.1e}")


def run_checks(
    device: torch.device, name: str, findings: Findings, quick: bool, start: DefaultStart
) -> VerifyResult:
    """Every check that one process makes alone. `name` describes the device."""
    observer = findings.observer
    checks = findings.checks
    problems = findings.problems
    if device.type == "cuda":
        for check in check_against_cpu(device):
            findings.add_check(check)
    # If a step crashed, the same fault would end the checks below with a traceback.
    if not all(check.errors for check in checks):
        return VerifyResult(False, name, _versions(), {}, {}, 0.0, None, problems, checks)
    losses, shapes, seconds, paper_problems = _check_the_papers_example(device)
    findings.add("the mini models have the paper's shapes, and finite gradients", paper_problems)

    speed = None
    if device.type == "cuda":
        try:
            speed = check_default_step(device, start, quick, observer, findings.add_check)
            findings.add(f"the default step fits, at {speed.pairs_per_second:.1f} pairs a second")
        except (BatchTooLarge, torch.OutOfMemoryError) as error:
            cause = first_line(error).rstrip(".")
            findings.add("the default step", [f"the default preset cannot train. {cause}"])
    tests = None
    if not quick:
        tests = run_suite(device, observer)
        problems += [f"{test}: {cause}" for test, cause in tests.failed.items()]
        if not tests.on_device:
            problems.append(f"no test ran on {device}")
    return VerifyResult(
        not problems, name, _versions(), losses, shapes, seconds, tests, problems, checks, speed
    )


def _check_the_papers_example(
    device: torch.device,
) -> tuple[dict[str, float], dict[str, list[int]], float, list[str]]:
    """The paper's synthetic forward pass: the mini MC-JEPA and MedOS on noise.

    Returns:
        The loss terms, the output shapes, the training forward pass's seconds, and any problems.
    """
    config = recipe_config("mini", {"batch_size": 2})
    model = MCJEPA(config.model).to(device)
    batch = random_batch(config, device)

    started = time.perf_counter()
    with torch.autocast(device.type, torch.bfloat16, enabled=uses_bfloat16(device, "auto")):
        terms = pretraining_losses(model, batch, config, progress=0)
    losses = {name: term.item() for name, term in terms.items()}
    seconds = time.perf_counter() - started
    terms["loss"].backward()
    with torch.no_grad():
        first, second = torch.rand(2, 2, 3, 64, 64, device=device)
        outputs = {"encode": model.encode(first), "flow": model.flow(first, second)}
        medos_outputs = MedOS(MedOSConfig(backbone=config.model)).to(device).eval()(first)
        outputs["risk_score"] = medos_outputs.risk_score
        outputs["robot_waypoints"] = medos_outputs.robot_waypoints
    shapes = {name: list(output.shape) for name, output in outputs.items()}

    problems = []
    for name, tensor in (terms | outputs).items():
        if not tensor.isfinite().all():
            problems.append(f"{name} is not finite")
    for name, shape in shapes.items():
        if shape != _PAPER_SHAPES[name]:
            problems.append(f"{name} has shape {shape}")
    return losses, shapes, seconds, problems + _gradient_problems(model)


def _gradient_problems(model: torch.nn.Module) -> list[str]:
    problems = []
    for name, part in model.named_children():
        gradients = [p.grad for p in part.parameters() if p.grad is not None]
        if not 0 < torch.nn.utils.get_total_norm(gradients).item() < float("inf"):
            problems.append(f"the gradient of the {name} is zero or not finite")
    return problems


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("medosjepa", *_LIBRARIES):
        for distribution in metadata.distributions(name=name):
            versions[name] = distribution.version
    return versions | ({"cuda": torch.version.cuda} if torch.version.cuda else {})
