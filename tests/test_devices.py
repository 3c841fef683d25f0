"""Several processes, here on the CPU, and running out of memory."""

import json
import os
import subprocess
import sys
import time

import pytest
import torch

import medosjepa
from medosjepa.config import PretrainConfig
from medosjepa.config_files import build_config
from medosjepa.data.prepared import open_prepared_folder
from medosjepa.data.sampling import ClipSampler
from medosjepa.distributed import Team
from medosjepa.io.weights import read_card

from .samples import MICRO, AtStep, Killed, kill, log_rows

TIMES = {"seconds", "samples_per_second", "data_wait_share"}


def start_on_two(*arguments):
    command = [sys.executable, "-m", "medosjepa", *map(str, arguments), "--json"]
    command += ["--devices", "2", "--device", "cpu"]
    quiet = os.environ | {"OMP_NUM_THREADS": "1"}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env=quiet)


def on_two(*arguments):
    process = start_on_two(*arguments)
    try:
        output = process.communicate(timeout=300)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def gradients(run, step):
    """Their sum over the steps, slightly faded: ten times AdamW's running average."""
    state = torch.load(run / f"checkpoints/step-{step:09d}.pt")["optimiser"]["state"]
    return torch.cat([10 * each["exp_avg"].flatten() for each in state.values()])


def assert_same_training(first, second, step):
    rows = [
        [{key: row[key] for key in row.keys() - TIMES} for row in log_rows(run)]
        for run in (first, second)
    ]
    for one, other in zip(*rows, strict=True):
        assert one["step"] == other["step"]
        losses = [key for key in one if key.endswith(("loss", "norm", "vicreg", "photometric"))]
        assert [one[k] for k in losses] == pytest.approx([other[k] for k in losses], rel=1e-5)
    torch.testing.assert_close(*(gradients(r, step) for r in (first, second)), atol=1e-5, rtol=0)


def test_two_processes_go_on_from_one_as_one_would(prepared, micro_preset, tmp_path):
    settings = {"checkpoint_every": 1, "log_every": 1, "loss.occlusion_start": 0}
    options = {"preset": micro_preset, "batch_size": 8, "steps": 3, "device": "cpu"}
    medosjepa.pretrain(prepared, out="one", settings=settings, **options)
    with pytest.raises(Killed):
        medosjepa.pretrain(
            prepared, out="two", settings=settings, observer=AtStep(1, kill), **options
        )
    done = on_two("pretrain", prepared, "--out", "two", "--preset", "two/config.yaml")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["steps"] == 3
    assert done.stderr.count("Resuming") == 1 and "and 1 more" in done.stderr
    assert_same_training(tmp_path / "one", tmp_path / "two", 3)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_a_killed_launcher_leaves_nothing_training(prepared, micro_preset, tmp_path):
    flags = ["--out", "run", "--preset", micro_preset, "--batch-size", 8, "--max-minutes", 2]
    launcher = start_on_two("pretrain", prepared, *flags)
    while launcher.poll() is None and not (tmp_path / "run/model.safetensors").exists():
        time.sleep(0.1)
    launcher.kill()
    printed, _ = launcher.communicate(timeout=300)  # until all that share its pipes have ended
    assert launcher.returncode == -9 and not printed
    options = {"preset": micro_preset, "batch_size": 8, "steps": 2, "device": "cpu"}
    assert medosjepa.pretrain(prepared, out="run", **options).finished


def test_two_processes_fine_tune_as_one(episodes, run, tmp_path):
    settings = {"heads.dropout": 0, "precision": "float32", "log_every": 1}
    shared = {"test": "op4", "steps": 2, "batch_size": 8}
    medosjepa.finetune(
        episodes, model=run, out="one", freeze=False, settings=settings, device="cpu", **shared
    )
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in shared.items()]
    flags += [f"--set={key}={value}" for key, value in settings.items()]
    done = on_two("finetune", episodes, "--model", run, "--out", "two", "--no-freeze", *flags)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["metrics"]["step_accuracy"] >= 0
    assert_same_training(tmp_path / "one", tmp_path / "two", 2)


def test_processes_split_each_read_with_no_repeats(prepared, monkeypatch):
    config, copies = build_config(PretrainConfig, MICRO), open_prepared_folder(prepared)
    whole, shares = ClipSampler(copies, config)[3].frames, []
    for rank in range(2):
        monkeypatch.setattr("medosjepa.distributed._JOINED", [Team(rank, 2)])
        shares.append(ClipSampler(copies, config)[3].frames)
    assert torch.equal(torch.cat(shares), whole)


def test_a_batch_that_cannot_be_shared_is_refused_with_one_that_can(prepared, micro_preset):
    done = on_two("pretrain", prepared, "--preset", micro_preset)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "Use --batch-size 6." in done.stderr


def test_out_of_memory_names_a_smaller_batch_and_loses_nothing(prepared, micro_preset, device):
    def run_out():
        raise torch.OutOfMemoryError

    options = {"out": "run", "preset": micro_preset, "steps": 4, "device": str(device)}
    with pytest.raises(
        medosjepa.TrainingError, match=r"memory at batch size 8\. --batch-size [46] "
    ):
        medosjepa.pretrain(prepared, batch_size=8, observer=AtStep(1, run_out), **options)
    assert read_card("run").steps == 0
    assert medosjepa.pretrain(prepared, batch_size=4, **options).finished


def test_the_batch_that_is_named_does_fit(prepared, device):
    if device.type != "cuda":
        pytest.skip("only a GPU's memory can be limited")
    options = {"out": "run", "preset": "small", "steps": 2, "workers": 2, "device": str(device)}
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(4e9 / total, 1.0), device)
    try:
        with pytest.raises(medosjepa.TrainingError, match="should fit") as refusal:
            medosjepa.pretrain(prepared, batch_size=64, **options)
        named = int(str(refusal.value).split("--batch-size ")[1].split()[0])
        assert medosjepa.pretrain(prepared, batch_size=named, **options).finished
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
