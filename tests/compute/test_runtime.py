import pytest
import torch

from medosjepa.compute.runtime import CHUNK_SIZE, run_in_batches


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_batches_are_read_lazily_and_only_the_model_gets_the_precision(precision):
    layer = torch.nn.Linear(1, 1)
    items = iter([[1.0]] * (2 * CHUNK_SIZE + 1))
    cpu = torch.device("cpu")
    answers = run_in_batches(lambda batch: layer(torch.tensor(batch)), items, cpu, precision)
    first = next(answers)
    assert first.dtype == getattr(torch, precision) and not first.requires_grad
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    next(items)
    assert [len(first), *map(len, answers)] == [CHUNK_SIZE, CHUNK_SIZE]
