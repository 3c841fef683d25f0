"""`verify`: does this installation work on this device?"""

import platform
import time
from dataclasses import dataclass
from importlib import metadata

import torch

import medosjepa
from medosjepa.config import MedOSConfig, PretrainConfig
from medosjepa.config_files import build_config, read_preset
from medosjepa.data.batches import random_batch
from medosjepa.devices import choose_device, device_name, uses_bfloat16
from medosjepa.models.mcjepa import MCJEPA
from medosjepa.models.medos import MedOS
from medosjepa.observer import Observer
from medosjepa.training.pretraining_objective import pretraining_losses
from medosjepa.workflows.suite import SuiteResult, run_suite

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
    losses: dict[str, float]
    shapes: dict[str, list[int]]
    forward_seconds: float
    tests: SuiteResult | None
    problems: list[str]


def verify(
    *, quick: bool = False, device: str | None = None, observer: Observer | None = None
) -> VerifyResult:
    """Run the mini model forward and backward on random pictures, then the test suite."""
    target, observer = choose_device(device), observer or Observer()
    config = build_config(PretrainConfig, read_preset("mini"), {"batch_size": 2})
    model, batch = MCJEPA(config.model).to(target), random_batch(config, target)

    started = time.perf_counter()
    with torch.autocast(target.type, torch.bfloat16, enabled=uses_bfloat16(target, "auto")):
        terms = pretraining_losses(model, batch, config, progress=0)
    losses = {name: term.item() for name, term in terms.items()}
    seconds = time.perf_counter() - started
    terms["loss"].backward()
    with torch.no_grad():
        first, second = torch.rand(2, 2, 3, 64, 64, device=target)
        outputs = {"encode": model.encode(first), "flow": model.flow(first, second)}
        judged = MedOS(MedOSConfig(backbone=config.model)).to(target).eval()(first)
        outputs |= {name: getattr(judged, name) for name in ("risk_score", "robot_waypoints")}
    shapes = {name: list(output.shape) for name, output in outputs.items()}

    problems = [
        f"{n} is not finite" for n, t in (terms | outputs).items() if not t.isfinite().all()
    ]
    problems += [f"{n} has shape {s}" for n, s in shapes.items() if s != _PAPER_SHAPES[n]]
    problems += _gradient_problems(model)
    tests = None
    if not quick:
        observer.note(f"Running the test suite on {device_name(target)}. This takes a few minutes.")
        tests = run_suite(target, observer)
        problems += [f"{name}: {cause}" for name, cause in tests.failed.items()]
        if not tests.on_device:
            problems.append(f"no test ran on {target}")
    return VerifyResult(
        not problems, device_name(target), _versions(), losses, shapes, seconds, tests, problems
    )


def _gradient_problems(model: torch.nn.Module) -> list[str]:
    problems = []
    for name, part in model.named_children():
        gradients = [p.grad for p in part.parameters() if p.grad is not None]
        if not 0 < torch.nn.utils.get_total_norm(gradients).item() < float("inf"):
            problems.append(f"the gradient of the {name} is zero or not finite")
    return problems


def _versions() -> dict[str, str]:
    versions = {"medosjepa": medosjepa.__version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        for found in metadata.distributions(name=name):
            versions[name] = found.version
    return versions | ({"cuda": torch.version.cuda} if torch.version.cuda else {})
