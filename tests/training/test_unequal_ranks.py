"""Ranks whose machines differ must still take the same decisions."""

import os
from unittest import mock

import pytest
import torch

import medosjepa
from medosjepa.checks import device_checks
from medosjepa.checks.reference_step import ReferenceStep
from medosjepa.compute import devices
from medosjepa.compute.distributed import init_distributed
from medosjepa.pretraining.objectives.teacher import WhitenedTargets

from ..ranks import on_ranks


def pretrain_on_unequal_cards(prepared, preset):
    own = str(preset) if os.environ["RANK"] == "0" else "mini"
    with mock.patch("medosjepa.workflows.pretrain.default_preset", lambda _: own):
        return medosjepa.pretrain(
            prepared, init="random", batch_size=8, steps=1, device="cpu"
        ).steps


def test_all_ranks_take_the_first_ones_preset(prepared, micro_preset):
    assert on_ranks(2, pretrain_on_unequal_cards, prepared, micro_preset) == [1, 1]


def whitening_after_a_step(prepared, preset, teacher):
    """Rank 1 finds the teacher's components with other signs, as rounding may have it."""
    fit = WhitenedTargets.fit
    fitted = []

    def fit_and_flip(heads, *arguments):
        fit(heads, *arguments)
        heads.whitening *= 1 if os.environ["RANK"] == "0" else -1
        fitted.append(heads)

    WhitenedTargets.fit = fit_and_flip
    options = {"preset": preset, "teacher": teacher, "device": "cpu"}
    medosjepa.pretrain(prepared, batch_size=8, steps=1, **options)
    return fitted[-1].whitening.tolist()


def test_all_ranks_take_one_whitening(prepared, micro_preset, run):
    main, other = on_ranks(2, whitening_after_a_step, prepared, micro_preset, run)
    assert isinstance(main, list) and main == other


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
