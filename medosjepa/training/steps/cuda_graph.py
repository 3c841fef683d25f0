"""A training step recorded as a CUDA graph, as its kernels take longer to launch than to run."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from medosjepa.compute.devices import free_bytes, release_memory
from medosjepa.training.steps.step import Batch, Terms, TrainStep

# A graph keeps its memory between steps, so the batches and the optimiser need some beside it.
_SPARE_MEMORY = 0.1  # as a fraction of what the process holds


class CudaGraphStep(Generic[Batch]):
    """Replays a `TrainStep` as it ran at one `progress`, on new batches and the present weights.

    Batches must be nested tuples of tensors that keep their shapes.
    """

    def __init__(self, train_step: TrainStep[Batch], batch: Batch, progress: float) -> None:
        """Record the step.

        Raises:
            torch.OutOfMemoryError: if the graph leaves the rest of the run too little memory.
        """
        self._batch = tree_map_only(Tensor, Tensor.clone, batch)
        self._graph = torch.cuda.CUDAGraph()
        # An earlier step's autograd graph, if still uncollected, would tie this one to its stream.
        release_memory()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # This block also restores the stream if the recording fails, which torch's own does not.
        with torch.cuda.stream(stream):
            train_step(self._batch, progress)  # compiling and kernel tuning cannot be recorded
            with _refusing_to_wait():
                train_step(self._batch, progress)
            train_step.model.zero_grad()
            # The mode is thread-local because the loader's thread goes on pinning memory meanwhile.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._terms = train_step(self._batch, progress)
        self._gradients = {weight: weight.grad for weight in train_step.model.parameters()}
        device = train_step.device
        if free_bytes(device) < _SPARE_MEMORY * torch.cuda.memory_reserved(device):
            raise torch.OutOfMemoryError("it would leave too little of the GPU's memory free")

    def __call__(self, batch: Batch, progress: float) -> Terms:
        """As `TrainStep`, but the next call overwrites the tensors that are returned."""
        for recorded, new in zip(tree_leaves(self._batch), tree_leaves(batch), strict=True):
            if isinstance(recorded, Tensor):
                recorded.copy_(new)
        self._graph.replay()
        # The graph writes to fixed addresses, whatever has become of `grad` since.
        for weight, gradient in self._gradients.items():
            weight.grad = gradient
        return self._terms


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Inside, a wait for the GPU is an ordinary error.

    In a recording it is an error too, but one that can leave torch's allocator broken for the
    eager steps that follow (pytorch/pytorch#180395).
    """
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
