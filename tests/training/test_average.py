import pytest
import torch
from safetensors.torch import load_file

from medosjepa.training.average import WeightAverage


def test_the_average_starts_at_the_first_step_and_then_lags_by_a_hundred_at_most():
    model = torch.nn.BatchNorm1d(1)
    average = WeightAverage(model)
    lags = {}
    for step in range(1, 3001):
        model.weight.data.fill_(step)
        model.running_mean.fill_(step)
        average.update(step)
        lags[step] = step - average.model.weight.item()
    assert lags[1] == 0 and 5 < lags[100] < 10 and lags[3000] == pytest.approx(99, abs=0.1)
    assert average.model.running_mean == average.model.weight and not average.model.training


def test_a_runs_model_is_its_averaged_weights(run):
    checkpoint = torch.load(run / "checkpoints/step-000000006.pt")
    name = "encoder.vit.blocks.0.mlp.fc1.weight"
    saved = load_file(run / "model.safetensors")[name]
    assert torch.equal(saved, checkpoint["average"][name].cpu())
    assert not torch.equal(saved, checkpoint["model"][name].cpu())
