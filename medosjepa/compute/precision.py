"""Running a module in bfloat16 with few casts.

Autocast casts each weight by itself at every use, and again for its gradient. On a GPU each cast is
a launch, and a CPU that works in pieces repeats them for every piece.
"""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)


def working_copy(module: Module, inputs: Tensor) -> Module:
    """`module`, or under autocast a copy with weights in bfloat16, whose gradients reach its own.

    Args:
        inputs: Any tensor on the module's device.
    """
    if not torch.is_autocast_enabled(inputs.device.type):
        return module
    weights = list(module.parameters())
    dtype = torch.get_autocast_dtype(inputs.device.type)
    return _with_weights(module, dict(zip(weights, _Cast.apply(dtype, *weights), strict=True)))


def _with_weights(module: Module, replacements: dict[Any, Tensor]) -> Module:
    """A shallow copy. `functional_call` would change `module`, which other threads may be using."""
    twin = copy.copy(module)
    vars(twin).update(
        _parameters={name: replacements.get(each) for name, each in module._parameters.items()},
        _modules={
            name: _with_weights(each, replacements) for name, each in module.named_children()
        },
    )
    return twin


def _cast_all(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(each, dtype=dtype) for each in tensors]
    if copies:
        torch._foreach_copy_(copies, tensors)
    return copies


class _Cast(torch.autograd.Function):
    """Casts many float32 weights in one launch, and their gradients back in another."""

    @staticmethod
    def forward(context: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        copies = _cast_all(list(weights), dtype)
        is_trained = context.needs_input_grad[1:]
        context.mark_non_differentiable(
            *(each for each, trained in zip(copies, is_trained, strict=True) if not trained)
        )
        context.set_materialize_grads(False)  # an unused weight gets no gradient, and so no decay
        return tuple(copies)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        cast = iter(_cast_all([each for each in gradients if each is not None], torch.float32))
        return None, *(None if each is None else next(cast) for each in gradients)
