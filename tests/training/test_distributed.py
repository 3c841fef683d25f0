"""Several ranks, here on the CPU, train as one process does."""

import json
import os
import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch
import yaml
from torch.autograd.graph import saved_tensors_hooks

import medosjepa
from medosjepa.archive.store import open_prepared_folder
from medosjepa.checks import device_checks
from medosjepa.compute.distributed import DistContext, init_distributed
from medosjepa.core.settings.loading import build_config
from medosjepa.core.settings.presets import PRESETS
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa import projector
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.mcjepa.vicreg import variance_covariance_losses
from medosjepa.pretraining.data.loader import random_batch
from medosjepa.pretraining.data.sampler import ClipSampler
from medosjepa.pretraining.data.timelines import Timelines
from medosjepa.pretraining.loss import pretraining_losses
from medosjepa.pretraining.recipe import recipe_config
from medosjepa.training.steps.step import TrainStep

from ..ranks import on_ranks
from ..samples import MICRO, AtStep, Killed, kill, log_rows

TIMING_KEYS = {"seconds", "samples_per_second", "data_wait_share"}


def run_on_two_ranks(*arguments):
    command = [sys.executable, "-m", "medosjepa", *map(str, arguments), "--json"]
    command += ["--devices", "2", "--device", "cpu"]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, capture_output=True, text=True, env=one_thread, timeout=300)


def gradients(run, step):
    """The decayed sum of a run's gradients: AdamW's first moment, divided by 1 - beta1."""
    state = torch.load(run / f"checkpoints/step-{step:09d}.pt")["optimiser"]["state"]
    return torch.cat([10 * each["exp_avg"].flatten() for each in state.values()])


def assert_same_training(first, second, step):
    rows = [
        [{key: row[key] for key in row.keys() - TIMING_KEYS} for row in log_rows(run)]
        for run in (first, second)
    ]
    for one, other in zip(*rows, strict=True):
        assert one["step"] == other["step"]
        losses = [key for key in one if key.endswith(("loss", "norm", "vicreg", "photometric"))]
        assert [one[k] for k in losses] == pytest.approx([other[k] for k in losses], rel=1e-5)
    # After a step, rounding can tip a ReLU or a choice of pixel, which moves a few gradients more.
    differences = (gradients(first, step) - gradients(second, step)).abs()
    assert differences.quantile(0.999) < 1e-5 and differences.max() < 2e-4


def test_two_processes_resume_a_run_as_one_process_would(prepared, micro_preset, tmp_path):
    settings = {"checkpoint_every": 1, "log_every": 1, "loss.occlusion_start": 0}
    options = {"preset": micro_preset, "batch_size": 8, "steps": 3, "device": "cpu"}
    medosjepa.pretrain(prepared, out="one", settings=settings, **options)
    with pytest.raises(Killed):
        medosjepa.pretrain(
            prepared, out="two", settings=settings, observer=AtStep(1, kill), **options
        )
    done = run_on_two_ranks("pretrain", prepared, "--out", "two", "--preset", "two/config.yaml")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["steps"] == 3
    assert done.stderr.count("Resuming") == 1 and "and 1 more" in done.stderr
    assert_same_training(tmp_path / "one", tmp_path / "two", 3)


def test_two_processes_learn_from_a_teacher_as_one(prepared, micro_preset, run, tmp_path):
    settings = {"log_every": 1, "drop_path": 0.3}
    options = {"teacher": run, "preset": micro_preset, "batch_size": 8, "steps": 2, "device": "cpu"}
    distil = partial(medosjepa.pretrain, prepared, settings=settings, **options)
    distil(out="one")
    assert [result.steps for result in on_ranks(2, partial(distil, out="two"))] == [2, 2]
    assert_same_training(tmp_path / "one", tmp_path / "two", 2)


def test_two_processes_adapt_to_operations_as_one(operations, micro_preset, run, tmp_path):
    settings = {"log_every": 1, "adapt.frozen_share": 0}
    options = {"init": run, "preset": micro_preset, "batch_size": 8, "steps": 2, "device": "cpu"}
    adapt = partial(medosjepa.pretrain, operations, settings=settings, **options)
    with pytest.warns(match="apart"):
        assert log_rows(adapt(out="one").out)[-1]["order"] > 0
    assert [result.steps for result in on_ranks(2, partial(adapt, out="two"))] == [2, 2]
    assert_same_training(tmp_path / "one", tmp_path / "two", 2)


def test_two_processes_fine_tune_as_one(episodes, run, tmp_path):
    settings = {"heads.dropout": 0, "precision": "float32", "log_every": 1}
    options = {"test": "op4", "steps": 2, "batch_size": 8, "freeze": False, "device": "cpu"}
    tune = partial(medosjepa.finetune, episodes, model=run, settings=settings, **options)
    alone = tune(out="one")
    first, second = on_ranks(2, partial(tune, out="two"))
    assert first == second
    assert first.metrics["step_accuracy"] == pytest.approx(alone.metrics["step_accuracy"], abs=3)
    assert first.metrics["waypoint_mm"] == pytest.approx(alone.metrics["waypoint_mm"], rel=1e-3)
    assert_same_training(tmp_path / "one", tmp_path / "two", 2)


def test_processes_split_each_read_into_shards_with_no_repeats(prepared, monkeypatch):
    config = build_config(PretrainConfig, MICRO)
    timelines = Timelines.of(open_prepared_folder(prepared), {})
    whole = ClipSampler(timelines, config)[3].frames
    shards = []
    for rank in range(2):
        monkeypatch.setattr("medosjepa.compute.distributed._DIST_CONTEXTS", [DistContext(rank, 2)])
        shards.append(ClipSampler(timelines, config)[3].frames)
    assert torch.equal(torch.cat(shards), whole)


@pytest.mark.parametrize("world_size", [2, 4, 8])
@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_splits_over_ranks_with_no_other_flag(preset, world_size, monkeypatch):
    def stop_before_training(_run, _inputs, config):
        raise Killed(config)

    contexts = [DistContext(0, world_size)]
    monkeypatch.setattr("medosjepa.compute.distributed._DIST_CONTEXTS", contexts)
    monkeypatch.setattr(DistContext, "all_reduce_max", lambda _, *values: values)
    monkeypatch.setattr(DistContext, "broadcast", lambda _, value: value)
    monkeypatch.setattr("medosjepa.workflows.pretrain.find_footage", lambda *_: None)
    monkeypatch.setattr("medosjepa.pretraining.run.PretrainRun._final_state", stop_before_training)
    with pytest.raises(Killed) as stopped:
        medosjepa.pretrain([] if preset == "starter" else "videos", preset=preset, device="cpu")
    (config,) = stopped.value.args
    counts = (config.real_pairs, config.known_pairs, config.content_frames, config.clips_per_read)
    assert all(count > 0 and count % world_size == 0 for count in counts)
    assert config.batch_size >= recipe_config(preset).batch_size


def pretrain_on_a_packaged_preset(prepared, steps):
    settings = {key: value for key, value in MICRO.items() if key != "batch_size"}
    return medosjepa.pretrain(
        prepared, out="run", preset="mini", settings=settings, steps=steps, device="cpu"
    ).steps


def test_a_raised_batch_trains_and_resumes_on_another_number_of_processes(prepared, tmp_path):
    assert on_ranks(4, pretrain_on_a_packaged_preset, prepared, 1) == [1] * 4
    assert pretrain_on_a_packaged_preset(prepared, 2) == 2
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["batch_size"] == 16


def test_a_users_batch_that_cannot_be_split_is_refused_with_one_that_can(prepared, micro_preset):
    refusals = on_ranks(2, partial(medosjepa.pretrain, prepared, preset=micro_preset, device="cpu"))
    assert all(isinstance(refusal, medosjepa.UserError) for refusal in refusals)
    assert "Use --batch-size 6." in str(refusals[0])


def test_verify_compares_a_distributed_step_with_one_process(small_checks):
    first, second = on_ranks(2, partial(medosjepa.verify, quick=True, device="cpu"))
    (check,) = first.checks
    assert first == second and first.ok
    assert check.name == "2 processes" and max(check.errors.values()) < 1e-3


def check_with_statistics_of_one_rank(preset):
    device_checks._CHECKED_PRESET = preset
    projector.batch_world_size = lambda: 1
    with init_distributed(torch.device("cpu")) as (_, device):
        return device_checks.check_collective_step(device, medosjepa.Observer())


def test_verify_finds_a_distributed_step_that_is_wrong(micro_preset):
    check, _ = on_ranks(2, check_with_statistics_of_one_rank, micro_preset)
    assert "content_head by" in check.problem and "--devices 1" in check.problem


def variance_terms_and_gradient(shape):
    rows = torch.randn(shape, generator=torch.Generator().manual_seed(0)).mul_(0.7).add_(3)
    with init_distributed(torch.device("cpu")) as (dist_ctx, _), dist_ctx.sync_batch_statistics():
        own = rows[dist_ctx.local_slice(len(rows))].requires_grad_()
        terms = torch.stack(variance_covariance_losses(own))
        (gradient,) = torch.autograd.grad(terms.sum(), own)
    return terms.tolist(), (gradient / dist_ctx.world_size).tolist()  # DDP divides by it too


@pytest.mark.parametrize("shape", [(12, 32), (60, 8)], ids=["wide", "tall"])
def test_variance_and_covariance_over_ranks_are_the_whole_batchs(shape):
    terms, gradient = variance_terms_and_gradient(shape)
    by_rank = on_ranks(3, variance_terms_and_gradient, shape)
    assert all(each == pytest.approx(terms, rel=1e-4) for each, _ in by_rank)
    rows = torch.tensor([row for _, part in by_rank for row in part])
    torch.testing.assert_close(rows, torch.tensor(gradient), atol=1e-6, rtol=1e-4)


def test_what_a_rank_keeps_for_the_backward_pass_does_not_grow_with_the_ranks(monkeypatch):
    def gather(parts, own):
        for part in parts:
            part.copy_(own)

    monkeypatch.setattr("torch.distributed.all_reduce", lambda *_: None)
    monkeypatch.setattr("torch.distributed.broadcast", lambda rows, _: rows.zero_())
    monkeypatch.setattr("torch.distributed.all_gather", gather)
    config = build_config(PretrainConfig, MICRO)
    model = MCJEPA(config.model)
    batch = random_batch(config, torch.device("cpu"))

    def kept_bytes(world_size):
        sizes = []
        counting = saved_tensors_hooks(lambda saved: sizes.append(saved.nbytes), lambda _: None)
        with DistContext(0, world_size).sync_batch_statistics(), counting:
            pretraining_losses(model, batch, config, 0)
        return sum(sizes)

    assert kept_bytes(64) == kept_bytes(2) > 0


def test_ddps_warning_about_strides_is_silenced(monkeypatch):
    monkeypatch.setattr("medosjepa.training.steps.step.DistributedDataParallel", lambda m, **_: m)
    with warnings.catch_warnings(record=True) as shown:
        TrainStep(torch.nn.Linear(1, 1), dict, DistContext(0, 2), bfloat16=False, compiled=False)
        for message in ("Grad strides do not match bucket view strides. This may", "Another"):
            warnings.warn(message, stacklevel=1)
    assert [str(warning.message) for warning in shown] == ["Another"]


def test_two_processes_thaw_a_recomputed_vit_in_bfloat16(prepared, micro_preset, run):
    settings = {"precision": "bfloat16", "recompute": True, "adapt.frozen_share": 0.3}
    options = {"init": run, "preset": micro_preset, "batch_size": 8, "steps": 4, "device": "cpu"}
    adapt = partial(medosjepa.pretrain, prepared, out="two", settings=settings, **options)
    first, second = on_ranks(2, adapt)
    assert first.steps == second.steps == 4
    before, after = (medosjepa.load(each).encoder.vit.blocks[0] for each in (run, "two"))
    assert not torch.equal(before.mlp.fc1.weight, after.mlp.fc1.weight)
    assert log_rows(first.out)[-1]["skipped_steps"] == 0
