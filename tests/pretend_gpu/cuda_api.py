"""What `torch.cuda` answers on a pretend machine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from .graphs import Graph, Stream
from .machine import ARCHITECTURES, Machine


class CudaApi:
    """Each public method replaces the function of its name in `torch.cuda`."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def is_available(self) -> bool:
        return bool(self._machine.gpus)

    def device_count(self) -> int:
        return len(self._machine.gpus)

    def current_device(self) -> int:
        return self._machine.gpu().device.index

    def set_device(self, device) -> None:
        # Torch's stand-in for the driver holds the index, because `.to("cuda")` asks it in C++.
        torch.accelerator.set_device_index(self._machine.gpu(device).device.index)

    @contextmanager
    def device(self, device) -> Iterator[None]:
        before = self.current_device()
        if device not in (None, -1):
            self.set_device(device)
        try:
            yield
        finally:
            self.set_device(before)

    def synchronize(self, device=None) -> None:
        self._machine.gpu(device)
        self._machine.record_wait("synchronize")

    def get_arch_list(self) -> list[str]:
        return [f"sm_{number}" for number in ARCHITECTURES]

    def get_device_properties(self, device=None) -> SimpleNamespace:
        major, minor = self._machine.capability
        total = self._machine.gpu(device).memory.total
        return SimpleNamespace(name="Pretend GPU", major=major, minor=minor, total_memory=total)

    def get_device_name(self, device=None) -> str:
        return self.get_device_properties(device).name

    def get_device_capability(self, device=None) -> tuple[int, int]:
        properties = self.get_device_properties(device)
        return properties.major, properties.minor

    def is_bf16_supported(self, including_emulation: bool = True) -> bool:
        return including_emulation or self._machine.capability[0] >= 8

    def memory_allocated(self, device=None) -> int:
        return self._machine.gpu(device).memory.allocated

    def max_memory_allocated(self, device=None) -> int:
        return self._machine.gpu(device).memory.peak

    # There is no cache, so nothing is reserved beyond what is allocated.
    memory_reserved = memory_allocated
    max_memory_reserved = max_memory_allocated

    def empty_cache(self) -> None:
        pass

    def reset_peak_memory_stats(self, device=None) -> None:
        self._machine.gpu(device).memory.reset_peak()

    def mem_get_info(self, device=None) -> tuple[int, int]:
        memory = self._machine.gpu(device).memory
        return memory.total - memory.allocated, memory.total

    def get_per_process_memory_fraction(self, device=None) -> float:
        return self._machine.gpu(device).memory.fraction

    def set_per_process_memory_fraction(self, fraction: float, device=None) -> None:
        if not isinstance(fraction, float):
            raise TypeError("Invalid type for fraction argument, must be `float`")
        if not 0 <= fraction <= 1:
            raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
        self._machine.gpu(device).memory.fraction = fraction

    # Without a generator of their own, the GPUs draw from the CPU's default one.
    def get_rng_state(self, device="cuda") -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, new_state: torch.Tensor, device="cuda") -> None:
        torch.set_rng_state(new_state)

    def is_current_stream_capturing(self) -> bool:
        return self._machine.recording is not None

    def get_sync_debug_mode(self) -> str:
        return self._machine.sync_debug_mode

    def set_sync_debug_mode(self, mode: str) -> None:
        self._machine.sync_debug_mode = mode

    def current_stream(self, device=None) -> Stream:
        return Stream()

    def stream(self, stream) -> nullcontext:
        return nullcontext()

    def graph(self, graph: Graph, stream=None, capture_error_mode="global"):
        return graph.recording(self._machine)


def cuda_functions(machine: Machine) -> dict[str, Callable]:
    api = CudaApi(machine)
    public = {name: getattr(api, name) for name in vars(CudaApi) if not name.startswith("_")}
    return public | {"_lazy_init": lambda: None, "CUDAGraph": Graph, "Stream": Stream}
