"""A tensor that says `cuda` and holds its values on the CPU."""

import functools
from typing import Any

import torch
from torch import Tensor

from .generators import drawing_for_gpu
from .machine import Gpu, Machine
from .rules import Traits, cause_of_wait, check_devices, traits_of

_aten = torch.ops.aten
# Every other way to make a CUDA tensor, `.to` among them, starts with one of these.
_FACTORIES = [_aten.empty.memory_format, _aten.empty_strided.default]


class GpuTensor(Tensor):
    """A wrapper subclass. Autocast and autograd lie above it, and so follow CUDA's rules."""

    backing: Tensor  # on the CPU, or on `meta` if the machine keeps no values
    gpu: Gpu

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, backing: Tensor, gpu: Gpu) -> "GpuTensor":
        self = Tensor._make_wrapper_subclass(
            cls,
            backing.shape,
            backing.stride(),
            backing.storage_offset(),
            dtype=backing.dtype,
            device=gpu.device,
        )
        self.backing = backing
        self.gpu = gpu
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})

    # With these two, Module.to keeps the identity of each parameter, as it does for a real GPU.
    def __tensor_flatten__(self):
        return ["backing"], self.gpu

    @staticmethod
    def __tensor_unflatten__(inner, gpu, size, stride):
        return GpuTensor(inner["backing"], gpu)

    # The methods below would read the wrapper's own storage, which is empty.
    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)

    @data.setter
    def data(self, other: Tensor) -> None:
        if not other.is_cuda:  # as in Module.cpu, after which this is no wrapper any more
            plain = _with_role_of(self, other.detach())
            plain.grad = None if self.grad is None else self.grad.to(plain)
            torch.utils.swap_tensors(self, plain)
            return
        Tensor.data.__set__(self, other)
        self.backing = other.backing
        self.gpu = other.gpu

    def data_ptr(self) -> int:
        return self.backing.data_ptr()

    def numpy(self, *, force: bool = False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError(
            f"can't convert {self.device} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )

    def tolist(self):
        return self.detach().cpu().tolist()

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def __repr__(self) -> str:
        return f"GpuTensor({self.backing}, device='{self.device}')"

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return _with_role_of(self, self.detach().clone())


def _with_role_of(original: Tensor, values: Tensor) -> Tensor:
    if isinstance(original, torch.nn.Parameter):
        return torch.nn.Parameter(values, original.requires_grad)
    return values.requires_grad_(original.requires_grad)


def replace_cuda_factories(library: torch.library.Library, machine: Machine) -> None:
    """Kernels serve every thread and leave CPU work alone, which a dispatch mode would not."""

    def allocate(operator, *args, device, **kwargs):
        backing = operator(*args, device=machine.backing, **kwargs)
        return _wrap(backing, machine.gpu(device), is_view=False)

    for operator in _FACTORIES:
        library.impl(operator, functools.partial(allocate, operator), "CUDA", allow_override=True)


def _dispatch(operator: torch._ops.OpOverload, args: tuple, kwargs: dict) -> Any:
    """Check one operator against CUDA's rules, and run it on the backing tensors."""
    traits = traits_of(operator)
    tensors: list[Tensor] = []
    inner_args = _unwrap(args, tensors)
    inner_kwargs = {name: _unwrap(value, tensors) for name, value in kwargs.items()}
    gpu = next(tensor.gpu for tensor in tensors if isinstance(tensor, GpuTensor))
    if traits.is_view:
        return _wrap(operator(*inner_args, **inner_kwargs), gpu, is_view=True)

    if any(getattr(tensor, "gpu", None) is not gpu for tensor in tensors):
        check_devices(traits, args, tensors)
    _launch(gpu, traits, args, kwargs)
    target = kwargs.get("device")
    stays_on_gpu = target is None or target.type == "cuda"
    if target is not None and stays_on_gpu:
        gpu = gpu.machine.gpu(target)
        inner_kwargs["device"] = gpu.machine.backing
    inner_kwargs.pop("pin_memory", None)

    if (generator := kwargs.get("generator")) is not None:
        with drawing_for_gpu(generator):
            result = operator(*inner_args, **inner_kwargs)
    else:
        result = operator(*inner_args, **inner_kwargs)
    if gpu.machine.recording:
        gpu.machine.recording.add(operator, inner_args, inner_kwargs, result, traits.writes)
    if traits.writes:
        return _written(result, tensors, gpu)
    return _wrap(result, gpu, is_view=False) if stays_on_gpu else result


def _launch(gpu: Gpu, traits: Traits, args: tuple, kwargs: dict) -> None:
    machine = gpu.machine
    if not traits.copies:
        if not machine.has_kernels:
            raise RuntimeError("CUDA error: no kernel image is available for execution")
        gpu.kernels += 1
    if traits.name.startswith("convolution") and args[0].dtype == torch.float32:
        machine.rounds_to_tf32 |= torch.backends.cudnn.allow_tf32
    if cause := cause_of_wait(traits, args, kwargs):
        machine.record_wait(cause)


def _unwrap(value: Any, tensors: list[Tensor]) -> Any:
    """The value with backing tensors in it. Every tensor that it had is added to `tensors`."""
    kind = type(value)
    if kind is GpuTensor:
        tensors.append(value)
        return value.backing
    if kind is list or kind is tuple:
        return [_unwrap(item, tensors) for item in value]
    if isinstance(value, Tensor):
        tensors.append(value)
    return value


def _wrap(result: Any, gpu: Gpu, is_view: bool) -> Any:
    if isinstance(result, Tensor):
        if not is_view:
            gpu.memory.count(result)
        return GpuTensor(result, gpu)
    if isinstance(result, list | tuple):
        return type(result)(_wrap(item, gpu, is_view) for item in result)
    return result


def _written(result: Any, tensors: list[Tensor], gpu: Gpu) -> Any:
    """An in-place or `out=` operator returns the very arguments that it wrote to."""
    if isinstance(result, tuple):
        return tuple(_written(item, tensors, gpu) for item in result)
    for tensor in tensors:
        if tensor is result:
            return tensor
        if isinstance(tensor, GpuTensor) and tensor.backing is result:
            _follow_layout(tensor)
            return tensor
    return _wrap(result, gpu, is_view=False)


def _follow_layout(tensor: GpuTensor) -> None:
    """Operators such as `squeeze_` and `arange(out=)` change the backing tensor's shape."""
    backing = tensor.backing
    if tensor.shape == backing.shape and tensor.stride() == backing.stride():
        return
    tensor.gpu.memory.count(backing)
    resized = GpuTensor(backing, tensor.gpu)
    # The meta kernel of set_ changes the layout, and never touches the device.
    with torch._C._DisableTorchDispatch(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)
        layout = backing.storage_offset(), backing.shape, backing.stride()
        tensor.set_(resized.untyped_storage(), *layout)
