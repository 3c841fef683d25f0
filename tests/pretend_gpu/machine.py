"""The pretend GPUs, and the record of what was done on them."""

import inspect
import sys
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

import torch

from .memory import Memory

ARCHITECTURES = (75, 80, 86, 90, 100, 120)  # those of torch's CUDA 13 build
_NOT_CALLERS = (str(Path(__file__).parent), str(Path(torch.__file__).parent))


@dataclass(frozen=True)
class Wait:
    """A point at which the host would stand still until the GPU had finished its queue."""

    cause: str
    stack: tuple[tuple[CodeType, int], ...]  # code and line, the innermost first

    def inside(self, *functions: Callable) -> bool:
        """Whether one of these functions was running."""
        codes = {inspect.unwrap(function).__code__ for function in functions}
        return any(code in codes for code, _ in self.stack)

    def __repr__(self) -> str:
        for code, line in self.stack:
            if not code.co_filename.startswith(_NOT_CALLERS):
                return f"{self.cause} at {code.co_filename}:{line}"
        return self.cause


@dataclass
class Gpu:
    machine: "Machine"
    device: torch.device
    memory: Memory
    kernels: int = 0  # operators that it has run, apart from views and copies


class Machine:
    """A host with identical GPUs.

    Attributes:
        gpus: each with its `memory` and the number of `kernels` that it has run.
        waits: every wait of the host for a GPU, in order.
    """

    def __init__(
        self, capability: tuple[int, int], count: int, memory: float, values: bool
    ) -> None:
        self.capability = capability
        self.has_kernels = 10 * capability[0] + capability[1] >= min(ARCHITECTURES)
        self.values = values
        self.backing = torch.device("cpu" if values else "meta")
        self.gpus = [
            Gpu(self, torch.device("cuda", index), Memory(index, int(memory)))
            for index in range(count)
        ]
        self.waits: list[Wait] = []
        self.rounds_to_tf32 = False  # whether cuDNN was free to round a float32 convolution
        self.sync_debug_mode = "default"
        self.replays = 0  # of CUDA graphs
        self.recording = None  # the CUDA graph that is being recorded

    def gpu(self, device: torch.device | str | int | None = None) -> Gpu:
        """The GPU of this name or index. Without an index, it is the current one."""
        if isinstance(device, str):
            device = torch.device(device)
        if isinstance(device, torch.device):
            if device.type != "cuda":
                raise ValueError(f"Expected a cuda device, but got: {device}")
            device = device.index
        index = torch.accelerator.current_device_index() if device is None else device
        if not 0 <= index < len(self.gpus):
            raise RuntimeError("CUDA error: invalid device ordinal")
        return self.gpus[index]

    def record_wait(self, cause: str) -> None:
        if self.sync_debug_mode == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        if self.recording:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        frames = traceback.walk_stack(sys._getframe())
        self.waits.append(Wait(cause, tuple((frame.f_code, line) for frame, line in frames)))
