from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Exit, Option

import medosjepa

from . import options
from .running import run

if TYPE_CHECKING:
    from medosjepa.workflows.verify import VerifyResult


def verify(
    quick: Annotated[bool, Option("--quick", help="Stop before the test suite.")] = False,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Check this installation on a device: a forward and backward pass, then the test suite."""
    result = run(
        lambda display: medosjepa.verify(quick=quick, device=device, observer=display),
        _show,
        as_json,
    )
    if not result.ok:
        raise Exit(1)


def _show(result: "VerifyResult", console: Console) -> None:
    console.print(f"Device: {result.device}")
    console.print(", ".join(f"{name} {version}" for name, version in result.versions.items()))
    console.print(f"\nThe mini model's training forward pass took {result.forward_seconds:.2f} s.")
    for name, value in result.losses.items():
        console.print(f"  {name:<26}{value:8.4f}")
    for name, shape in result.shapes.items():
        console.print(f"  {name:<26}{shape}")
    if suite := result.tests:
        console.print(
            f"\nTests: {suite.passed} passed, {suite.on_device} of them on the device; "
            f"{len(suite.failed)} failed; {len(suite.skipped)} skipped."
        )
        for name, reason in suite.skipped.items():
            console.print(f"  skipped {name}: {reason}")
    for problem in result.problems:
        console.print(f"Failed: {problem}", style="red")
    console.print("\nOK" if result.ok else "\nFAILED", style="green" if result.ok else "red")
