"""Inference that is replayed as a CUDA graph, on the pretend GPU."""

import copy

import pytest
import torch

import medosjepa

from ..pretend_gpu import pretend_gpu, why_no_pretend_gpu
from ..pretend_gpu.graphs import Graph

pytestmark = pytest.mark.skipif(bool(why_no_pretend_gpu()), reason=str(why_no_pretend_gpu()))


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr("medosjepa.compute.cuda_graphs._CALLS_TO_RECORD", 2)
    with pretend_gpu() as machine, torch.no_grad():
        yield machine


def pairs(count):
    return torch.rand(count, 2, 1, 3, 24, 32).cuda()


def test_repeated_flow_is_replayed_with_the_eager_answers_until_anything_changes(run, machine):
    model = medosjepa.load(run).cuda()
    inputs = pairs(4)
    flows = [model.flow(*pair) for pair in inputs]
    assert machine.replays == 3  # the check, and the last two calls
    for flow, pair in zip(flows[2:], inputs[2:], strict=True):
        torch.testing.assert_close(flow, copy.deepcopy(model).flow(*pair))

    bias = model.refiner.unit.corrector.out.bias
    bias.data = bias + 1  # as moving a model does, this leaves the graph with the old memory
    assert not torch.allclose(model.flow(*inputs[3]), flows[3], atol=0.1)
    assert model.flow(*inputs[3, ..., :16]).shape == (1, 2, 24, 16)
    assert machine.replays == 3


@pytest.mark.parametrize("fault", ["crash", "wrong"])
def test_a_faulty_graph_costs_one_warning(run, machine, monkeypatch, fault):
    def replay(graph):
        if fault == "crash":
            raise RuntimeError("CUDA error: illegal address")
        graph._launches[-1][3].add_(1)

    monkeypatch.setattr(Graph, "replay", replay)
    model = medosjepa.load(run).cuda()
    (pair,) = pairs(1)
    with pytest.warns(UserWarning, match="without a CUDA graph") as caught:
        first, *later = (model.flow(*pair, "fast") for _ in range(3))
    assert len(caught) == 1 and all(torch.equal(each, first) for each in later)
