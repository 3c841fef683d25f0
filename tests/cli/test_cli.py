import json
import os
import subprocess
import sys

import pytest
import torch

import medosjepa
from medosjepa.checks import verification
from medosjepa.checks.pytest_runner import SuiteResult, run_suite

from ..samples import save_image, texture


def test_help_does_not_import_torch():
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "medosjepa", "pretrain", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "Usage" in shown.stdout and "typer" in shown.stderr and "torch" not in shown.stderr


def test_tables_need_no_torch():
    script = "import sys, medosjepa; medosjepa.table; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("given", "spins"),
    [({}, "1000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, "None")],
)
def test_importing_shortens_openmps_spin_unless_the_user_chose_one(given, spins):
    environment = {k: v for k, v in os.environ.items() if "OMP_" not in k} | given
    script = "import medosjepa, os; print(os.environ.get('GOMP_SPINCOUNT'))"
    shown = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert shown.strip() == spins


def test_every_public_name_can_be_imported():
    assert all(getattr(medosjepa, name).__name__ == name for name in medosjepa.__all__)


def test_pretrain_needs_no_folder_and_prints_its_preset(command, videos, micro_preset, tmp_path):
    result = command("pretrain", videos, "--preset", micro_preset, "--steps", 1, "--json")
    assert json.loads(result.stdout)["out"] == f"runs/pretrain-{videos.name}"
    assert f"Preset {micro_preset}" in result.stderr
    assert "epe_patch_grid" in command("pretrain", videos, "--preset", micro_preset).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing"], "missing does not exist"),
        (["notes"], "No video was found in notes"),
        (["notes/read-me.txt"], "notes/read-me.txt"),
        (["notes", "--preset", "huge"], "Unknown preset 'huge'. Use mini, tiny"),
        (["notes", "--set", "batchsize=4"], "Did you mean batch_size"),
        (["notes", "--set", "steps"], "key=value"),
        (["notes", "--batch-size", "1"], "batch_size cannot be 1"),
        (["notes", "--device", "tpu"], "Unknown device"),
        (["notes", "--out", "notes"], "not a run folder"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(command, tmp_path, arguments, cause):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/read-me.txt").write_text("text")
    assert cause in command.refusal("pretrain", "--device", "cpu", *arguments)
    assert not list(tmp_path.glob("runs/pretrain*"))


def test_an_error_is_json_too(command):
    assert "does not exist" in json.loads(command("prepare", "missing", "--json").stdout)["error"]


def test_missing_cuda_is_an_error_that_says_why(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "CUDA is not available: " in command.refusal("verify", "--device", "cuda")


def test_verify_runs_the_papers_check(command, device, small_checks):
    result = command.json("verify", "--quick", "--device", device)
    assert result["ok"] and result["tests"] is None
    assert result["shapes"]["encode"] == [2, 192] and result["shapes"]["flow"] == [2, 2, 64, 64]
    assert result["shapes"]["risk_score"] == [2, 1]
    assert result["shapes"]["robot_waypoints"] == [2, 3, 6]
    assert result["losses"]["photometric"] > 0 and result["losses"]["vicreg"] > 0


@pytest.mark.parametrize(
    ("suite", "problem"),
    [(SuiteResult(passed=9), "no test ran on"), (SuiteResult(9, 9, {"test_x": "no"}), "test_x")],
)
def test_verify_fails_with_the_suite(command, monkeypatch, suite, problem):
    monkeypatch.setattr(verification, "run_suite", lambda *_: suite)
    monkeypatch.setattr(verification, "_check_the_papers_example", lambda _: ({}, {}, 0.0, []))
    result = command("verify", "--device", "cpu")
    assert result.exit_code == 1 and problem in result.stdout


def test_the_suites_report_is_read(tmp_path):
    (tmp_path / "test_some.py").write_text(
        "import pytest\n"
        "def test_plain(): pass\n"
        "def test_there(request): request.node.user_properties.append(('device', 'cpu'))\n"
        "def test_wrong(): raise ValueError('bad')\n"
        "def test_absent(): pytest.skip('no data')\n"
    )
    assert run_suite(torch.device("cpu"), medosjepa.Observer(), tmp_path) == SuiteResult(
        2, 1, {"test_some::test_wrong": "ValueError: bad"}, {"test_some::test_absent": "no data"}
    )


TERMINATED = """
import os, signal, time
import medosjepa
from medosjepa.cli.app import main

def work(*_, **__):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)

medosjepa.encode = work
main()
"""


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_sigterm_stops_a_command_that_saves_nothing_as_ctrl_c_does():
    command = [sys.executable, "-c", TERMINATED, "encode", ".", "--json"]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 130 and json.loads(done.stdout) == {"error": "Stopped."}


def test_our_own_models_load_no_slow_library_that_they_do_not_need(tmp_path):
    picture = str(save_image(tmp_path / "a.png", texture(32, 32)))
    script = (
        f"import sys, medosjepa as m; m.flow({picture!r}, {picture!r}, device='cpu');"
        f"m.encode({picture!r}, device='cpu'); m.predict, m.segment, m.track, m.instruments;"
        "sys.exit(' '.join({'timm', 'torch._dynamo', 'sklearn'} & {*sys.modules}) or 0)"
    )
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
