"""A pretend GPU, which runs the CUDA path of any code on a machine that has none.

Its tensors say `cuda`, compute on the CPU, and refuse what a GPU refuses. It counts their memory,
and records each point at which the host would wait for the device:

    with pretend_gpu(memory=8e9) as machine:
        medosjepa.pretrain("videos", device="cuda:1")
    print(machine.waits, machine.gpus[1].memory.peak)

It cannot imitate:

- CUDA's kernels, with their speed and rounding. `torch.compile` runs its function uncompiled.
- A CUDA graph's own pool of memory. A replay here repeats the recorded operators.
- Streams, events, NCCL, pinned memory, and hooks on tensors or autograd's nodes.
- Memory beyond that of tensors: the context, workspaces, and gaps between cached blocks.
- Inference mode, which becomes `no_grad`.
- `torch.save` of a device: the tensor loads on the CPU.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils import _foreach_utils

from .attention import scaled_dot_product_attention
from .backward import run_backward
from .cuda_api import cuda_functions
from .generators import Generator, guard_cpu_samplers
from .machine import Machine
from .tensor import GpuTensor, replace_cuda_factories

# It holds the arguments of `pretend_gpu` as JSON, and puts the whole test suite on that GPU.
PRETEND_VARIABLE = "MEDOSJEPA_TEST_PRETEND_GPU"


def why_no_pretend_gpu() -> str | None:
    """Torch lends its stand-in for the driver only to a CUDA build that finds no GPU."""
    if not torch.backends.cuda.is_built():
        return "the pretend GPU needs a CUDA build of torch"
    if not hasattr(torch._C, "_ensureCUDADeviceGuardSet"):
        return "the pretend GPU needs a newer torch"
    if torch._C._cuda_getDeviceCount():
        return "the pretend GPU needs the real ones hidden, with CUDA_VISIBLE_DEVICES=-1"
    return None


@contextmanager
def pretend_gpu(
    capability: tuple[int, int] = (8, 0), count: int = 2, memory: float = 24e9, values: bool = True
) -> Iterator[Machine]:
    """Inside, torch finds GPUs.

    Args:
        capability: below (8, 0) a card lacks bfloat16, and below (7, 5) it runs no kernel.
        count: how many GPUs there are, up to eight.
        memory: of each, in bytes.
        values: if False, tensors have shapes but no data, so a large step takes little RAM or
            time. Reading a value, as `.item()` and `.cpu()` do, is then an error.
    """
    if reason := why_no_pretend_gpu():
        raise RuntimeError(reason)
    machine = Machine(tuple(capability), count, memory, values)
    # This one change cannot be undone. It only replaces a device guard that has no device to set.
    torch._C._ensureCUDADeviceGuardSet()
    with ExitStack() as stack:
        stack.enter_context(_kernels(machine))
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda_functions(machine)))
        for name, replacement in _replacements().items():
            stack.enter_context(mock.patch(name, replacement))
        if count:
            stack.enter_context(torch.cuda.device(0))  # so that set_device ends with the block
        # Otherwise torch.tensor(device="cuda") would copy its data behind the subclass's back.
        lifting = torch._C._only_lift_cpu_tensors, torch._C._set_only_lift_cpu_tensors
        stack.enter_context(_switched(*lifting, True))
        cudnn = torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled
        stack.enter_context(_switched(*cudnn, False))
        # Unlike a patch of torch.compile, a stance leaves no uncompiled function in any cache.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield machine


def _replacements() -> dict[str, object]:
    foreach_types = [*_foreach_utils._foreach_supported_types, GpuTensor]
    run = threading.Thread.run

    def run_lifting_on_the_cpu(thread: threading.Thread) -> None:
        torch._C._set_only_lift_cpu_tensors(True)  # each thread has its own switch
        run(thread)

    return {
        "threading.Thread.run": run_lifting_on_the_cpu,
        "torch.Generator": Generator,
        "torch.Tensor.pin_memory": lambda tensor: tensor,
        "torch.autograd._engine_run_backward": run_backward,
        "torch.inference_mode": torch.no_grad,
        "torch.nn.functional.scaled_dot_product_attention": scaled_dot_product_attention,
        "torch.utils._foreach_utils._foreach_supported_types": foreach_types,
    }


@contextmanager
def _kernels(machine: Machine) -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # torch warns of replacing a kernel
            replace_cuda_factories(library, machine)
            guard_cpu_samplers(library)
        yield


@contextmanager
def _switched(read: Callable[[], bool], write: Callable[[bool], None], on: bool) -> Iterator[None]:
    before = read()
    write(on)
    try:
        yield
    finally:
        write(before)
