"""Forecasts agree with each other, cost little, and are shown with the right time."""

import numpy as np
import pytest
import torch

from medosjepa import MedOS, ModelConfig
from medosjepa.core.settings.medos import HeadsConfig, MedOSConfig, Vocabulary
from medosjepa.medos.network import HeadOutputs
from medosjepa.medos.operation import Operation
from medosjepa.medos.step_chain import ChainInference, StepChain
from medosjepa.prediction.overlay import Overlay

from ..samples import MICRO

FORECASTS = ("next_step", "step_change", "remaining")
VOCABULARY = Vocabulary(heads=("step",), steps=("a", "b", "c"), forecasts=FORECASTS, sample_rate=1)


def test_a_step_ends_before_the_operation_and_the_last_one_with_it():
    backbone = ModelConfig(**MICRO["model"])
    model = MedOS(MedOSConfig(backbone=backbone, heads=HeadsConfig(), vocabulary=VOCABULARY)).eval()
    model.step_chain.fit([(np.arange(90.0), np.repeat([0, 1, 2], 30), True)], period=1)
    outputs = HeadOutputs({"step": 3 * torch.randn(3, 300, 3)}, forecast=2 * torch.randn(2, 300, 6))
    times = np.arange(300.0)
    answers = Operation(model, 0).answer(outputs, np.diff(times, prepend=-np.inf), times).arrays()
    is_last = answers["next_step"].argmax(1) == 3
    change, remaining = answers["step_change"], answers["remaining"]
    assert 10 < is_last.sum() < 290
    np.testing.assert_array_equal(change[is_last], remaining[is_last].clip(max=5))
    assert (change[~is_last] < remaining[~is_last]).all() and (change >= 0).all()


@pytest.mark.parametrize(("steps", "period"), [(4, 0.04), (7, 30), (70, 1)])
def test_rollouts_equal_the_plain_exponentials_and_take_few(steps, period, monkeypatch):
    rng = np.random.default_rng(steps)
    labels = [rng.permutation(steps).repeat(rng.integers(1, 90, steps)) for _ in range(3)]
    chain = StepChain(steps)
    chain.fit([(period * np.arange(len(each)), each, True) for each in labels], period)
    rates = chain.rates.double()
    beliefs = rng.dirichlet(np.full(len(rates), 0.05), 200)
    horizons = np.geomspace(0.25, 86_400, 160)
    step_of = torch.arange(len(rates)) // chain.stages
    expected = {}
    for name, kept in (("step_change", step_of[:, None] == step_of), ("remaining", True)):
        survival = np.stack([torch.matrix_exp(rates * kept * t).sum(1) for t in horizons], 1)
        expected[name] = horizons[(beliefs @ survival > 0.5).sum(1).clip(max=159)] / 60

    calls = []
    plain = torch.linalg.matrix_exp
    monkeypatch.setattr(torch.linalg, "matrix_exp", lambda each: calls.append(1) or plain(each))
    for _ in range(3):  # videos
        forecasts = ChainInference(chain, memory=1).forecasts(beliefs)
    np.testing.assert_array_equal(forecasts["remaining"], expected["remaining"])
    np.testing.assert_array_equal(forecasts["step_change"], expected["step_change"].clip(max=5))
    assert len(calls) == 2


def test_the_overlays_clock_shows_each_frames_own_time():
    def drawn(sample_time, frame_time):
        overlay = Overlay((320, 240), VOCABULARY, [], ["#ff0000"] * 3, (0, 60))
        overlay.show({"time": np.array([sample_time]), "step": np.eye(3)[:1]}, 0)
        overlay.on(np.zeros((240, 320, 3), np.uint8), sample_time)
        return overlay.on(np.zeros((240, 320, 3), np.uint8), frame_time)

    np.testing.assert_array_equal(drawn(0.0, 3.0), drawn(3.0, 3.0))
    first_line = slice(240, 257)
    assert (drawn(0.0, 3.0)[first_line] != drawn(0.0, 2.0)[first_line]).any()
