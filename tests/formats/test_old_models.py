"""The cards and parts of old models. tests/test_stored.py checks those models' answers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import medosjepa
from medosjepa.formats.chain_rollouts import rollouts_of
from medosjepa.formats.design_1 import LaggedMemory, MarkovChain, MarkovFilter
from medosjepa.mcjepa.frame_features import FrameFeatures, appearance_of
from medosjepa.medos.answers import Answers
from medosjepa.medos.course.step_chain import StepChain
from medosjepa.training.saving import read_header


def unpack(version):
    shutil.unpack_archive(Path(__file__).parents[1] / f"format-{version}.zip")


def three_steps_in_order():
    chain = MarkovChain(3, memory=0.6)
    rates = (torch.eye(3).roll(1, 1).triu() + 0.01).fill_diagonal_(0) / 30
    chain.rates.copy_(rates - rates.sum(1).diag())
    return chain


def filtered(chain, evidence, gaps):
    seconds = torch.from_numpy(gaps)
    return MarkovFilter(chain)(Answers(step_evidence=evidence), seconds, seconds.cumsum(0)).step


@pytest.mark.parametrize(("steps", "period"), [(4, 0.04), (7, 30), (70, 1)])
def test_rollouts_equal_the_plain_exponentials(steps, period):
    rng = np.random.default_rng(steps)
    labels = [rng.permutation(steps).repeat(rng.integers(1, 90, steps)) for _ in range(3)]
    chain = StepChain(steps)
    chain.fit([(period * np.arange(len(each)), each, True) for each in labels], period)
    rates = chain.rates.double()
    beliefs = rng.dirichlet(np.full(len(rates), 0.05), 200)
    forecasts = rollouts_of(chain, torch.from_numpy(beliefs))
    horizons = np.geomspace(0.25, 86_400, 160)
    step_of = torch.arange(len(rates)) // chain.stages
    for name, kept, cap in (
        ("step_change", step_of[:, None] == step_of, 5),
        ("remaining", True, 1e9),
    ):
        survival = np.stack([torch.matrix_exp(rates * kept * t).sum(1) for t in horizons], 1)
        expected = horizons[(beliefs @ survival > 0.5).sum(1).clip(max=159)] / 60
        np.testing.assert_allclose(forecasts[name], expected.clip(max=cap), rtol=1e-6)


def test_the_step_filter_takes_one_matrix_exponential_a_distinct_gap_on_the_cpu(
    device, monkeypatch
):
    chain = three_steps_in_order()
    gaps = np.array([1.0, 7.0, 1.0, 0.5] * 9)
    evidence = torch.rand(36, 3).softmax(1)
    belief = chain.first
    expected = []
    for gap, probs in zip(gaps, evidence, strict=True):
        predicted = belief @ torch.linalg.matrix_exp(chain.rates * gap)
        belief = (predicted / chain.prior) ** 0.6 * (probs + 1e-6)
        belief = belief / belief.sum()
        expected.append(belief)
    device_types = []
    matrix_exp = torch.linalg.matrix_exp

    def recording(matrix):
        device_types.append(matrix.device.type)
        return matrix_exp(matrix)

    monkeypatch.setattr(torch.linalg, "matrix_exp", recording)
    beliefs = filtered(chain.to(device), evidence.log().to(device), gaps)
    torch.testing.assert_close(beliefs.cpu(), torch.stack(expected))
    assert device_types == ["cpu"] * 3


def test_the_step_filter_overrules_a_flicker_and_follows_a_change(device):
    predicted_classes = torch.tensor([0] * 5 + [2] + [0] * 4 + [1] * 5)
    evidence = (0.1 + 0.7 * torch.eye(3)[predicted_classes]).log().to(device)
    beliefs = filtered(three_steps_in_order().to(device), evidence, np.ones(15)).argmax(1)
    assert beliefs[:10].tolist() == [0] * 10 and beliefs[-2:].tolist() == [1, 1]


def test_the_lagged_memory_carries_over_from_chunk_to_chunk(device):
    values = torch.rand(90, 50, device=device)
    features = FrameFeatures(values, values, values)
    times = torch.arange(90.0, device=device)
    memory = LaggedMemory(device)
    first, last = (memory.add(features[rows], times[rows]) for rows in (slice(80), slice(80, 90)))
    means = torch.stack([appearance_of(values[: n + 1]).mean(0) for n in range(90)])
    torch.testing.assert_close(torch.cat([first.mean_appearance, last.mean_appearance]), means)
    assert first.ages[2].isfinite().sum() == 3 and last.ages[0, -1] == 64
    assert torch.equal(last.visual[0, -1], values[16])


@pytest.mark.parametrize("version", [1, 2])
def test_frames_between_samples_leave_a_stored_models_memory_alone(version):
    unpack(version)
    model = medosjepa.load("tuned")
    frames = torch.rand(6, 3, 32, 32)
    dense, sparse = model.stream(), model.stream()
    between = [dense(frame, number / 6) for number, frame in enumerate(frames)]
    for number in (0, 2, 4):
        np.testing.assert_array_equal(sparse(frames[number], number / 6).step, between[number].step)


def test_weights_without_the_appearance_setting_use_absolute_appearance():
    unpack(1)
    path = Path("tuned/model.safetensors")
    header = read_header(path)
    del header["heads"]["relative_appearance"]
    save_file(load_file(path), "older.safetensors", {"medosjepa": json.dumps(header)})
    older = medosjepa.load("older.safetensors")
    assert older.config.heads.relative_appearance is False and not older.config.heads.rgb_resize
    assert not torch.equal(*older(torch.rand(2, 3, 32, 32)).step_logits)
    assert older.tells_stills_apart and not medosjepa.load(path).tells_stills_apart


def test_a_card_with_an_impossible_removed_setting_is_refused():
    unpack(2)
    path = Path("tuned/model.safetensors")
    header = read_header(path)
    header["heads"]["queries"] = 10**9
    save_file(load_file(path), "damaged.safetensors", {"medosjepa": json.dumps(header)})
    with pytest.raises(medosjepa.UserError, match="damaged"):
        medosjepa.load("damaged.safetensors")


@pytest.mark.parametrize(
    ("settings", "is_whole"),
    [
        ({"steps": 6}, True),
        ({"steps": 9}, False),
        ({"steps": None, "max_minutes": 1e-6}, True),
        ({"steps": None, "max_minutes": 600}, False),
        ({"steps": 9, "max_minutes": 1, "checkpoint_every": 4}, True),  # it paused
        ({"steps": 9, "max_minutes": 1, "checkpoint_every": 3}, False),
    ],
)
def test_a_card_that_does_not_say_is_judged_by_its_runs_record(settings, is_whole):
    unpack(2)
    old = Path("pretrained")
    record = json.loads((old / "medosjepa-run.json").read_text())
    record["settings"] |= settings
    (old / "medosjepa-run.json").write_text(json.dumps(record))
    if is_whole:
        assert isinstance(medosjepa.load(old), medosjepa.MCJEPA)
    else:
        with pytest.raises(medosjepa.UserError, match="at step 6"):
            medosjepa.load(old)
