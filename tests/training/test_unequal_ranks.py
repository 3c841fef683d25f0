"""Ranks whose machines differ must still take the same decisions."""

import os
import warnings

import pytest
import torch

import medosjepa
from medosjepa.compute import devices
from medosjepa.compute.distributed import init_distributed
from medosjepa.pretraining.objectives.teacher import TeacherHeads
from medosjepa.pretraining.reference_step import ReferenceStep
from medosjepa.workflows import device_checks, pretrain_start

from ..ranks import on_ranks


def pretrain_on_unequal_machines(prepared, preset, teacher):
    """Rank 1's card would choose another preset, and its teacher's components have other signs."""
    is_main = os.environ["RANK"] == "0"
    pretrain_start.default_preset = lambda _: str(preset) if is_main else "mini"
    fit = TeacherHeads.fit_whitening
    fitted = []

    def fit_and_flip(heads, batches):
        fit(heads, batches)
        heads.whitening *= 1 if is_main else -1
        fitted.append(heads)

    TeacherHeads.fit_whitening = fit_and_flip
    options = {"batch_size": 8, "steps": 1, "teacher": teacher, "device": "cpu"}
    with warnings.catch_warnings(action="ignore"):
        result = medosjepa.pretrain(prepared, **options)
    return result.steps, fitted[-1].whitening.tolist()


def test_all_ranks_take_one_preset_and_one_whitening(prepared, micro_preset, run):
    main, other = on_ranks(2, pretrain_on_unequal_machines, prepared, micro_preset, run)
    assert main[0] == 1 and main == other


def test_each_rank_checks_its_own_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(devices, "_why_unusable", lambda index: "Too old" if index else None)
    assert devices.choose_device("cuda").type == "cuda"
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(medosjepa.UserError, match="Too old"):
        devices.choose_device("cuda")


def check_a_shared_step_that_crashes(preset):
    def run(step, device):
        if step._dist_ctx.world_size > 1:
            raise RuntimeError("NCCL error: unhandled system error")
        return {}

    device_checks._CHECKED_PRESET = preset
    ReferenceStep.run = run
    with init_distributed(torch.device("cpu")) as (_, device):
        return device_checks.check_collective_step(device, medosjepa.Observer())


def test_a_rank_whose_shared_step_crashes_in_verify_ends_with_the_cause(micro_preset):
    _, error = on_ranks(2, check_a_shared_step_that_crashes, micro_preset)
    assert isinstance(error, medosjepa.TrainingError)
    assert "On rank 1" in str(error) and "unhandled system error. Use --devices 1" in str(error)
