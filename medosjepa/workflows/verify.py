"""`verify`: check that this installation works on a device."""

from typing import cast

from medosjepa.checks.device_checks import DefaultStart, check_collective_step
from medosjepa.checks.verification import Findings, VerifyResult, run_checks
from medosjepa.compute.devices import choose_device, default_preset, device_name, without_tf32
from medosjepa.compute.distributed import init_distributed, single_process
from medosjepa.core.observer import Observer, Silent
from medosjepa.weights.default_start import default_start_name, default_start_shape


@without_tf32()
def verify(
    *, quick: bool = False, device: str | None = None, observer: Observer | None = None
) -> VerifyResult:
    """Check the models on a device, then run the test suite there.

    On a GPU, also compare a training step with the CPU's, and check and time the step that the
    bare `pretrain` takes there. Under torchrun, also compare a data-parallel step with the same
    step in one process. `observer` is told of each check as it ends.
    """
    with init_distributed(choose_device(device)) as (dist_ctx, torch_device):
        observer = (observer or Observer()) if dist_ctx.is_main else Silent()
        name = device_name(torch_device)
        observer.note(f"Checking {name}.")
        findings = Findings(observer)
        if dist_ctx.world_size > 1:
            findings.add_check(check_collective_step(torch_device, observer))
        result = None
        if dist_ctx.is_main:
            preset = default_preset(torch_device)
            start = DefaultStart(preset, default_start_name(preset), default_start_shape(preset))
            with single_process():
                result = run_checks(torch_device, name, findings, quick, start)
        return dist_ctx.broadcast(cast(VerifyResult, result))
