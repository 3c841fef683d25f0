"""Each fast training step, against the plain one."""

import copy
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from medosjepa.compute.distributed import SINGLE_PROCESS
from medosjepa.core.settings.loading import build_config
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.pretraining.data.loader import random_batch
from medosjepa.pretraining.loss import branches_of, phase_of, pretraining_losses
from medosjepa.training.steps.cpu_streams import TwoStreamStep
from medosjepa.training.steps.guarded_step import CUDA_GRAPH, GuardedStep
from medosjepa.training.steps.step import TrainStep

from ..samples import MICRO

CONFIG = build_config(PretrainConfig, MICRO, {"refiner.finest_stride": 8})


def perturbed_model(device):
    """Untrained decoders output zeros, which would leave most gradients at zero."""
    model = MCJEPA(CONFIG.model)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return model.to(device)


def train_step_of(model, compiled=False):
    def losses(batch, progress):
        return pretraining_losses(model, batch, CONFIG, progress)

    return TrainStep(model, losses, SINGLE_PROCESS, bfloat16=False, compiled=compiled)


def assert_same_step(plain, fast, plain_terms, fast_terms):
    torch.testing.assert_close(fast_terms, plain_terms, atol=1e-4, rtol=1e-4)
    for name, part in plain.named_children():
        expected, actual = (
            torch.cat([p.grad.flatten() for p in each.parameters()])
            for each in (part, fast.get_submodule(name))
        )
        assert (actual - expected).norm() < 2e-3 * expected.norm(), name


@pytest.mark.parametrize(
    "variant", [pytest.param("compiled", marks=pytest.mark.real_gpu("compile")), "recomputed"]
)
def test_a_fast_step_is_the_plain_one(device, monkeypatch, variant):
    # Traced whole, but without generating kernels: that takes minutes, so a benchmark checks it.
    tracing = functools.partial(torch.compile, backend="aot_eager", fullgraph=True, dynamic=False)
    compile_once = functools.cache(tracing)
    monkeypatch.setattr("medosjepa.compute.compilation._compiled", compile_once)
    plain = perturbed_model(device)
    batch = random_batch(CONFIG, device)
    fast = copy.deepcopy(plain)
    fast.encoder.recompute = variant == "recomputed"
    checkpointed = []

    def recording(*arguments, **options):
        checkpointed.append(arguments)
        return checkpoint(*arguments, **options)

    if variant == "recomputed":
        monkeypatch.setattr("medosjepa.mcjepa.encoder.checkpoint", recording)
    plain_terms = train_step_of(plain)(batch, 1)
    assert not checkpointed and not compile_once.cache_info().currsize
    fast_terms = train_step_of(fast, variant == "compiled")(batch, 1)
    assert checkpointed if variant == "recomputed" else compile_once.cache_info().currsize
    assert_same_step(plain, fast, plain_terms, fast_terms)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_two_cpu_streams_give_the_plain_step_and_the_same_bits_each_time(two_threads):
    plain = perturbed_model("cpu")
    batch = random_batch(CONFIG, torch.device("cpu"))
    fast = copy.deepcopy(plain)
    step = TwoStreamStep(train_step_of(fast), fast, branches_of(fast, CONFIG))
    assert_same_step(plain, fast, train_step_of(plain)(batch, 1), step(batch, 1))
    first = [weight.grad.clone() for weight in fast.parameters()]
    for _ in range(3):
        step(batch, 1)
        assert all(map(torch.equal, first, (weight.grad for weight in fast.parameters())))
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("kind", [{}, {"layer_scale": True, "registers": 2}])
def test_the_cls_token_alone_is_that_of_the_whole_pass(device, kind):
    encoder = MCJEPA(CONFIG.model.model_copy(update=kind)).encoder.to(device)
    images = torch.rand(3, 3, 32, 48, device=device)
    results = []
    for weight in encoder.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    for cls in (encoder(images).cls, encoder.cls(images)):
        results.append([cls, *torch.autograd.grad(cls.sin().sum(), list(encoder.parameters()))])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_cuda_graph_step_follows_new_batches_weights_and_phases(device):
    if device.type != "cuda":
        pytest.skip("only a GPU records steps")
    plain = perturbed_model(device)
    fast = copy.deepcopy(plain)
    checks = []
    phase = functools.partial(phase_of, CONFIG)
    graph_step = GuardedStep(train_step_of(fast), [CUDA_GRAPH], phase, checks.append)
    for step, progress in enumerate([0, 0.1, 0.9, 1]):
        batch = random_batch(CONFIG, device)
        batch.motion.images.mul_(1 - step / 5)
        for parameter in (*plain.parameters(), *fast.parameters()):
            parameter.data *= 1.05
        terms = train_step_of(plain)(batch, progress), graph_step(batch, progress)
        assert_same_step(plain, fast, *terms)
    assert [check.problem for check in checks] == [None, None] and graph_step.holds_graph
