"""`medosjepa verify`: its options, and the report of each check."""

from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Exit, Option

from .. import options
from ..forwarding import run_workflow
from ..running import is_main_process
from ..tables import new_table

if TYPE_CHECKING:
    from medosjepa.checks.verification import VerifyResult


def verify(
    quick: Annotated[
        bool, Option("--quick", help="Leave out compiling and the test suite.")
    ] = False,
    device: options.Device = None,
    devices: Annotated[
        int, Option(min=1, help="Also check a step that this many GPUs of this machine share.")
    ] = 1,
    as_json: options.Json = False,
) -> None:
    """Check this installation on a device: a training step, its speed, then the test suite.

    On a GPU it also compares the loss and gradients with the CPU's, and checks
    and times the default step of pretrain. With --devices, a shared step must
    equal one process's. On a GPU in exclusive-process mode, add --quick.
    """
    result = run_workflow("verify", locals(), _show)
    # Another rank's failure status would make torchrun end rank 0 before it has printed.
    if not result.ok and is_main_process():
        raise Exit(1)


def _show(result: "VerifyResult", console: Console) -> None:
    console.print(f"Device: {result.device}")
    console.print(", ".join(f"{name} {version}" for name, version in result.versions.items()))
    if result.losses:
        seconds = result.forward_seconds
        console.print(f"\nThe mini model's training forward pass took {seconds:.2f} s.")
    for name, value in result.losses.items():
        console.print(f"  {name:<26}{value:8.4f}")
    for name, shape in result.shapes.items():
        console.print(f"  {name:<26}{shape}")
    _show_checks(result, console)
    if speed := result.speed:
        ways = ", ".join(speed.fast_ways) or "eager"
        recomputed = ", recomputing activations" if speed.recompute else ""
        console.print(
            f"\nAdapting {speed.start} with preset {speed.preset} ({ways}{recomputed}) at batch "
            f"size {speed.batch_size}: {speed.pairs_per_second:.1f} pairs a second without "
            f"decoding, with a peak of {speed.peak_memory_gb:.1f} GB."
        )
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


def _show_checks(result: "VerifyResult", console: Console) -> None:
    if compared := [check for check in result.checks if check.errors]:
        console.print(
            "\nRelative errors of one step's loss and gradients. A precision is compared with "
            "float32 on the CPU, a speed-up with the eager step, and several processes with one."
        )
        parts = list(dict.fromkeys(part for check in compared for part in check.errors))
        table = new_table("step", *parts)
        for check in compared:
            errors = check.errors
            table.add_row(check.name, *(f"{errors[p]:.1e}" if p in errors else "" for p in parts))
        console.print(table)
    for check in result.checks:
        if check.skipped:
            console.print(f"Not checked, {check.name}: {check.skipped}.", style="yellow")
