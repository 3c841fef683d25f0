"""No run dies of its compiler or its CUDA graph, or learns from their wrong gradients."""

import os
import weakref

import pytest
import torch

import medosjepa
from medosjepa.compute import compilation
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.pretraining.loss import weighted_loss
from medosjepa.pretraining.validation import Validator

from ..pretend_gpu import graphs, pretend_gpu, why_no_pretend_gpu
from ..ranks import on_ranks
from ..samples import AtStep, Notes, log_rows, same_weights

pytestmark = pytest.mark.filterwarnings("ignore:The run goes on", "ignore:A step before")
needs_pretend_gpu = pytest.mark.skipif(bool(why_no_pretend_gpu()), reason=str(why_no_pretend_gpu()))
# Three phases: the ViT frozen, then thawed, then with occlusion masks.
SETTINGS = {"adapt.frozen_share": 0.25, "log_every": 1, "refiner.finest_stride": 8}
SETTINGS["data.long_share"] = 0  # a third of the step. test_pretend_gpu.py records a graph with it


def in_backward(change):
    """A fault that leaves the forward pass right, as a compiler's does when it runs lazily."""

    class Faulty(torch.autograd.Function):
        forward = staticmethod(lambda _, tokens: tokens.clone())
        backward = staticmethod(lambda _, gradient: change(gradient))

    return Faulty.apply


def crash(_):
    raise RuntimeError("Expected a number but got Mul\nand pages more")


FAULTS = {
    "crash": (crash, "failed: Expected a number but got Mul."),
    "crash in backward": (in_backward(crash), "failed: Expected a number but got Mul."),
    "NaN": (lambda tokens: tokens * torch.nan, "not finite"),
    "NaN gradient": (in_backward(lambda gradient: gradient * torch.nan), "not finite"),
    "wrong gradient": (in_backward(lambda gradient: 1.1 * gradient), "encoder by 0."),
    "wrong value": (lambda tokens: tokens.roll(1, 2), "loss by "),
    "lost gradient": (torch.Tensor.detach, "encoder by "),
}


def compiler_with(fault):
    """A stand-in for the compiler, which passes the tokens of the ViT's blocks through `fault`."""

    def compiled(function):
        def call(*arguments):
            result = function(*arguments)
            return fault(result) if function.__name__ == "_run_block" else result

        return call

    return compiled


@pytest.fixture(scope="module")
def train(prepared, micro_preset):
    def call(out, steps=4, device="cpu", observer=None, **settings):
        options = {"preset": micro_preset, "settings": SETTINGS | settings, "device": device}
        return medosjepa.pretrain(
            prepared, out=out, steps=steps, observer=observer or Notes(), **options
        )

    return call


@pytest.fixture(scope="module")
def eager(train, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:  # two streams would round differently
        patch.setattr("medosjepa.training.trainer.has_spare_cores", lambda _: False)
        return train(tmp_path_factory.mktemp("eager"), compile=False)


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_compiler_costs_one_line_and_changes_no_weight(name, train, eager, monkeypatch):
    fault, cause = FAULTS[name]
    monkeypatch.setattr(compilation, "_compiled", compiler_with(fault))
    result = train("run", compile=True)
    (line,) = result.warnings
    assert "(compiled)" in line and cause in line and "\n" not in line
    assert same_weights(result.model, eager.model)


@pytest.mark.parametrize(
    ("fault", "is_kept"),
    [
        (lambda tokens: (1.003 * tokens.float()).bfloat16(), True),
        (FAULTS["wrong gradient"][0], False),
    ],
)
def test_in_bfloat16_other_rounding_is_told_from_a_wrong_gradient(
    fault, is_kept, train, monkeypatch
):
    monkeypatch.setattr(compilation, "_compiled", compiler_with(fault))
    result = train("run", compile=True, precision="bfloat16")
    assert (not result.warnings) == is_kept


def test_a_right_compiler_is_kept_and_its_checks_leave_no_trace(train, eager, monkeypatch):
    calls = []
    monkeypatch.setattr(compilation, "_compiled", compiler_with(lambda x: calls.append(1) or x))
    result = train("run", compile=True, observer=AtStep(3, calls.clear))
    assert calls and not result.warnings
    assert same_weights(result.model, eager.model)


def test_a_compiler_that_crashes_after_its_checks_changes_no_weight(train, monkeypatch):
    faults = [torch.Tensor.clone]
    monkeypatch.setattr(compilation, "_compiled", compiler_with(lambda x: faults[-1](x)))
    result = train("run", compile=True, observer=AtStep(3, lambda: faults.append(crash)))
    assert result.finished and "got Mul" in result.warnings[0]
    assert log_rows(result.out)[-1]["skipped_steps"] == 0


def test_a_nan_after_the_checks_is_not_blamed_on_the_learning_rate(train, monkeypatch):
    faults = [torch.Tensor.clone]
    monkeypatch.setattr(compilation, "_compiled", compiler_with(lambda x: faults[-1](x)))
    spoil = AtStep(1, lambda: faults.append(FAULTS["NaN gradient"][0]))
    one_phase = {"adapt.frozen_share": 0, "loss.occlusion_start": 0}
    result = train("run", steps=8, compile=True, observer=spoil, **one_phase)
    assert "(compiled) gave values that are not finite" in " ".join(result.warnings)
    assert "learning_rate" not in " ".join(result.warnings)
    assert log_rows(result.out)[-1]["skipped_steps"] == 5


def test_a_run_that_does_diverge_still_names_the_learning_rate(train, monkeypatch):
    monkeypatch.setattr(compilation, "_compiled", lambda function: function)
    with pytest.raises(medosjepa.TrainingError, match=r"diverged.*learning_rate"):
        train("run", steps=40, compile=True, head_learning_rate=1e30)


def test_a_fine_tunes_checks_leave_no_trace(episodes, run, monkeypatch, shared_features):
    monkeypatch.setattr(compilation, "_compiled", lambda function: function)
    options = {"model": run, "test": "op4", "steps": 2, "batch_size": 4, "device": "cpu"}
    models = [
        medosjepa.finetune(
            episodes, out=str(on), settings={"compile": on, "freeze": False}, **options
        ).model
        for on in (False, True)
    ]
    assert same_weights(*models)


def pretrain_with_one_faulty_rank(prepared, preset, compiled):
    fault = in_backward(crash) if os.environ["RANK"] == "1" else torch.Tensor.clone
    compilation._compiled = compiler_with(fault)
    options = {"preset": preset, "settings": SETTINGS | {"compile": compiled}, "device": "cpu"}
    return medosjepa.pretrain(
        prepared, out=str(compiled), batch_size=8, steps=4, observer=Notes(), **options
    )


def test_all_ranks_go_on_without_a_compiler_that_crashes_on_one(prepared, micro_preset):
    guarded, eager = (
        on_ranks(2, pretrain_with_one_faulty_rank, prepared, micro_preset, compiled)[0]
        for compiled in (True, False)
    )
    assert "(compiled) failed on another rank" in guarded.warnings[0]
    assert same_weights(guarded.model, eager.model)


@pytest.mark.parametrize(
    ("length", "progress", "expected"),
    [
        ({"steps": 500}, 0, ["CUDA graph"]),
        ({"steps": 20000}, 0, ["compiled", "CUDA graph"]),
        ({"steps": 20000}, 0.9, ["CUDA graph"]),
        ({"steps": 20000, "max_minutes": 2}, 0, ["CUDA graph"]),
        ({"steps": None, "max_minutes": 15}, 0, ["compiled", "CUDA graph"]),
    ],
)
def test_a_gpu_replays_a_graph_and_compiles_if_enough_steps_are_left(length, progress, expected):
    from medosjepa.training.steps.guarded_step import fast_ways_for

    config = PretrainConfig(**length)
    assert fast_ways_for(config, torch.device("cuda"), True, progress) == expected
    assert fast_ways_for(config, torch.device("cpu"), True, progress) == []


@pytest.fixture(scope="module")
def on_gpu(train):
    def call(out, **options):
        with pytest.MonkeyPatch.context() as patch, pretend_gpu() as machine:
            patch.setattr("medosjepa.pretraining.run.fit_to_gpu", lambda config, *_: config)
            two_phases = {"adapt.frozen_share": 0.5}
            return train(out, device="cuda", **two_phases, **options), machine

    return call


@pytest.fixture(scope="module")
def eager_on_gpu(on_gpu, tmp_path_factory):
    return on_gpu(tmp_path_factory.mktemp("eager"), cuda_graph=False)[0]


@needs_pretend_gpu
def test_by_default_a_gpu_replays_a_graph_with_the_eager_weights(on_gpu, eager_on_gpu):
    result, machine = on_gpu("run")
    assert machine.replays == 4 + 2 and not result.warnings  # the steps, and a check in each phase
    assert same_weights(result.model, eager_on_gpu.model)


@needs_pretend_gpu
@pytest.mark.parametrize("cause", ["not finite", "memory", "synchronizing"])
def test_a_faulty_graph_costs_one_line(cause, on_gpu, eager_on_gpu, monkeypatch):
    def replay_wrongly(graph):
        graph._launches[-1][3].fill_(torch.nan)  # the loss terms, which are made last

    def waiting_loss(terms, weights):
        terms["photometric"].item()
        return weighted_loss(terms, weights)

    faults = {
        "not finite": (graphs.Graph, "replay", replay_wrongly),
        "memory": ("medosjepa.compute.cuda_graphs.free_bytes", lambda _: 0),
        "synchronizing": ("medosjepa.pretraining.loss.weighted_loss", waiting_loss),
    }
    monkeypatch.setattr(*faults[cause])
    result, _ = on_gpu("run")
    (line,) = result.warnings
    assert "(CUDA graph)" in line and cause in line
    assert same_weights(result.model, eager_on_gpu.model)


@needs_pretend_gpu
def test_a_graph_gives_up_its_memory_if_scoring_needs_it(on_gpu, eager_on_gpu, monkeypatch):
    score = Validator.__call__

    def score_unless_full(validator, train_state):
        if recorded:
            refusals.append(train_state.step)
            raise torch.OutOfMemoryError
        return score(validator, train_state)

    refusals = []
    recorded = weakref.WeakSet()
    replay = graphs.Graph.replay
    monkeypatch.setattr(graphs.Graph, "replay", lambda graph: recorded.add(graph) or replay(graph))
    monkeypatch.setattr(Validator, "__call__", score_unless_full)
    result, _ = on_gpu("run")
    assert refusals == [4] and same_weights(result.model, eager_on_gpu.model)
