import threading

import pytest
import torch

from medosjepa import MCJEPA, ModelConfig
from medosjepa.compute.cpu_threads import even_pieces
from medosjepa.compute.runtime import CHUNK_SIZE, run_in_batches
from medosjepa.mcjepa.frame_features import frame_features

from ..samples import MICRO

CPU = torch.device("cpu")


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_batches_are_read_lazily_and_only_the_model_gets_the_precision(precision):
    layer = torch.nn.Linear(1, 1)
    items = iter([[1.0]] * (3 * CHUNK_SIZE + 1))
    answers = run_in_batches(lambda batch: layer(torch.tensor(batch)), items, CPU, precision)
    first = next(answers)
    assert first.dtype == getattr(torch, precision) and not first.requires_grad
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    next(items)
    assert [len(first), *map(len, answers)] == [CHUNK_SIZE] * 3


def test_the_next_batch_is_read_while_the_model_works():
    is_read = threading.Event()

    def items():
        yield 1
        is_read.set()
        yield 2

    assert list(run_in_batches(lambda _: is_read.wait(10), items(), CPU, size=1)) == [True, True]


def test_what_was_read_before_a_fault_is_answered_and_the_models_fault_is_raised():
    answers = run_in_batches(sum, (1 / each for each in (1, 2, 0)), CPU, size=1)
    assert [next(answers), next(answers)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(answers)
    with pytest.raises(TypeError):
        list(run_in_batches(sum, ["a"], CPU))


@pytest.mark.parametrize(("count", "at_least", "lengths"), [(9, 3, [2, 2, 2, 3]), (1, 5, [1])])
def test_each_core_gets_as_many_pieces(two_threads, count, at_least, lengths):
    assert [len(range(count)[rows]) for rows in even_pieces(count, at_least)] == lengths


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("lag", [1, 3])
def test_inference_in_pieces_gives_the_features_of_training(two_threads, monkeypatch, onednn, lag):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    model = MCJEPA(ModelConfig(**MICRO["model"])).eval()
    images, follows = torch.rand(7, 3, 32, 32), torch.ones(7, dtype=torch.bool)
    with monkeypatch.context() as patch:
        patch.setattr("medosjepa.compute.cpu_threads.is_cpu_inference", lambda _: False)
        expected = frame_features(model, images, follows, lag)
    monkeypatch.setattr("medosjepa.compute.ops._PREFERS_ONEDNN", onednn)
    with torch.no_grad():
        found = frame_features(model, images, follows, lag)
    torch.testing.assert_close(found.visual, expected.visual.detach(), atol=1e-3, rtol=1e-3)
    assert torch.get_num_threads() == 2
