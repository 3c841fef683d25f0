"""`verify` on the pretend GPU: it passes a working one, and names a remedy for each fault."""

import re

import pytest
import torch

import medosjepa
from medosjepa.checks import device_checks, verification
from medosjepa.checks.pytest_runner import SuiteResult
from medosjepa.compute import compilation
from medosjepa.pretraining import loss
from medosjepa.weights.default_start import default_start_shape

from ..pretend_gpu import pretend_gpu, why_no_pretend_gpu

pytestmark = pytest.mark.skipif(bool(why_no_pretend_gpu()), reason=str(why_no_pretend_gpu()))


def plant(monkeypatch, fault):
    """Passes the loss on a GPU through `fault`."""
    original = loss.weighted_loss

    def planted(*arguments):
        loss = original(*arguments)
        return fault(loss) if loss.is_cuda else loss

    monkeypatch.setattr(loss, "weighted_loss", planted)


def problems(**options):
    with pretend_gpu():
        checks = medosjepa.verify(device="cuda:1", **options).checks
    return {check.name: check.problem for check in checks if check.problem}


@pytest.fixture
def no_suite(monkeypatch):
    monkeypatch.setattr(verification, "run_suite", lambda *_: SuiteResult(passed=1, on_device=1))


def test_a_working_gpu_passes_and_its_speed_and_memory_are_printed(command, small_checks, no_suite):
    with pretend_gpu() as machine:
        result = command("verify", "--device", "cuda:1")
    assert result.exit_code == 0, result.stdout
    rows = [line.split()[0] for line in result.stdout.splitlines() if re.search(r"e[-+]0", line)]
    assert rows == ["float32", "bfloat16", "compiled", "CUDA"]
    assert "(compiled, CUDA graph) at batch size 4: " in result.stdout
    assert machine.gpus[0].kernels == 0 < machine.gpus[1].kernels


def test_rounding_alone_does_not_fail_the_model_that_users_check():
    with pretend_gpu():  # its attention rounds otherwise than the CPU's
        exact, rounded = device_checks.check_against_cpu(torch.device("cuda:0"))
    assert max(exact.errors.values()) < 1e-3 and max(rounded.errors.values()) < 0.25


def test_a_quick_check_compiles_nothing_and_a_stopped_one_has_shown_its_results(
    command, small_checks, monkeypatch
):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("it compiled"))
    monkeypatch.setattr(verification, "_versions", stop)  # the last thing that it does
    with pretend_gpu():
        result = command("verify", "--quick", "--device", "cuda")
    assert result.exit_code == 130
    for check in ("float32", "bfloat16", "CUDA graph"):
        assert f"Passed: the step ({check})" in result.stderr
    assert "Not checked, compiled" in result.stderr and "pairs a second" in result.stderr


@pytest.mark.parametrize(("preset", "width"), [("small", 384), ("base", 768)])
def test_the_step_that_is_checked_adapts_dinov2(preset, width):
    config = device_checks.default_config(
        device_checks.DefaultStart(preset, "", default_start_shape(preset))
    )
    assert (config.model.width, config.model.patch_size, config.model.depth) == (width, 14, 12)
    assert config.has_teacher and config.adapt.trained_blocks is None and config.cuda_graph


def test_a_wrong_gradient_in_bfloat16_names_the_precision(monkeypatch, small_checks):
    def doubled_gradient(loss):
        return 2 * loss - loss.detach() if torch.is_autocast_enabled("cuda") else loss

    plant(monkeypatch, doubled_gradient)
    by_check = problems(quick=True)
    assert "float32" not in by_check
    assert (
        "refiner by" in by_check["bfloat16"] and "--set precision=float32" in by_check["bfloat16"]
    )


def test_a_compiler_that_fails_names_its_setting(monkeypatch, small_checks, no_suite):
    def crash(loss):
        if compilation._COMPILE_ENABLED.get():
            raise AssertionError("No such kernel.\nAnd a page of code")
        return loss

    plant(monkeypatch, crash)
    ((name, problem),) = problems().items()
    assert name == "compiled" and "failed: No such kernel. " in problem
    assert problem.endswith("--set compile=false")


def test_a_gpu_that_cannot_take_a_step_fails_without_a_traceback(
    monkeypatch, command, small_checks
):
    def crash(_):
        raise RuntimeError("CUDA error: unspecified launch failure")

    plant(monkeypatch, crash)
    with pretend_gpu():
        result = command("verify", "--device", "cuda")
    assert result.exit_code == 1 and "launch failure. Use --device cpu" in result.stdout
