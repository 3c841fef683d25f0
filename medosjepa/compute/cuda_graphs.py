"""CUDA graphs, for work whose kernels take longer to launch than to run."""

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from medosjepa.compute.devices import free_bytes, release_memory
from medosjepa.core.text import first_line

Result = TypeVar("Result")
# A graph keeps its memory between replays, so the rest of the program needs some beside it.
_SPARE_MEMORY = 0.1  # as a fraction of what the process holds
_CALLS_TO_RECORD = 4  # in a row and alike. Recording costs about as many
_MAX_ERROR = 1e-3  # of a replay, relative to the eager result
_WAIT = "called a synchronizing CUDA operation"  # torch's warning


def record(
    work: Callable[[], Result], device: torch.device, reset: Callable[[], None] = lambda: None
) -> tuple[torch.cuda.CUDAGraph, Result]:
    """A graph of `work`, and the tensors into which each replay writes its result.

    Args:
        reset: Drops what the rehearsals of `work` have left behind.

    Raises:
        torch.OutOfMemoryError: if the graph leaves too little memory.
    """
    graph = torch.cuda.CUDAGraph()
    # An earlier autograd graph, if still uncollected, would tie this work to its stream.
    release_memory()
    with torch.cuda.device(device):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # This block also restores the stream if the recording fails, which torch's own does not.
        with torch.cuda.stream(stream):
            work()  # compiling and kernel tuning cannot be recorded
            with _refusing_to_wait():
                work()
            reset()
            # The mode is thread-local because a loader's thread goes on pinning memory meanwhile.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                result = work()
    if free_bytes(device) < _SPARE_MEMORY * torch.cuda.memory_reserved(device):
        raise torch.OutOfMemoryError("it would leave too little of the GPU's memory free")
    return graph, result


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """A wait for the GPU inside this block is an ordinary error at its end.

    In a recording it is an error too, but one that can leave torch's allocator broken for the
    eager work that follows (pytorch/pytorch#180395). torch's own "error" mode holds for the whole
    process, and would raise in the user's other threads.
    """
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
    if any(_WAIT in str(each.message) for each in caught):
        raise RuntimeError(_WAIT)


class Replayer:
    """Runs inference, and replays it as a graph once the same call keeps coming.

    As in training, the graph must first repeat the eager result. If it fails in any way, it is
    given up for good. Only the latest graph is kept.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._has_failed = False
        self._key: Hashable = None
        self._calls = 0
        self._recorded: tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of a model has other weights, and so starts without a graph."""
        return Replayer, ()

    def __call__(
        self, function: Callable[..., Tensor], inputs: list[Tensor], settings: Hashable
    ) -> Tensor:
        """`function(*inputs)` on a GPU. `settings` holds all else that the result depends on."""
        if torch.is_grad_enabled() or torch.is_autocast_enabled("cuda"):
            return function(*inputs)
        layouts = [(each.shape, each.dtype, each.device) for each in inputs]
        key = (settings, *layouts, torch.is_inference_mode_enabled())
        with self._lock:
            if key != self._key:
                self._key, self._calls, self._recorded = key, 0, None
            self._calls += 1
            if self._recorded:
                graph, recorded_inputs, result = self._recorded
                torch._foreach_copy_(recorded_inputs, inputs)
                graph.replay()
                return result.clone()
            expected = function(*inputs)
            if self._calls == _CALLS_TO_RECORD and not self._has_failed:
                self._record(function, [each.clone() for each in inputs], expected)
            return expected

    def _record(
        self, function: Callable[..., Tensor], inputs: list[Tensor], expected: Tensor
    ) -> None:
        try:
            graph, result = record(lambda: function(*inputs), expected.device)
            graph.replay()
            if not (result - expected).norm() <= _MAX_ERROR * expected.norm():
                raise RuntimeError("its result differs")
            self._recorded = graph, inputs, result
        except Exception as error:  # drivers fail with errors of many classes
            self._has_failed = True
            warnings.warn(f"Going on without a CUDA graph: {first_line(error)}", stacklevel=1)
