"""Regional `torch.compile`: marked functions are compiled in a training step, else run eagerly."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec

import torch
from torch import Tensor

from medosjepa.core.text import first_line

Arguments = ParamSpec("Arguments")
_COMPILE_ENABLED = ContextVar("compile_enabled", default=False)
_PINNED = ContextVar("pinned_to_eager", default=False)
_RECOMPILE_LIMIT = 64  # compiled variants of one region; each input shape needs its own


def compile_region(function: Callable[Arguments, Tensor]) -> Callable[Arguments, Tensor]:
    """Decorate a function, so that it runs compiled inside `compile_enabled(True)`.

    It is compiled once for each input shape. Layers of one class share the compiled code, which
    keeps the compile time short.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Tensor:
        if torch.compiler.is_compiling() or not _COMPILE_ENABLED.get():
            return function(*args, **kwargs)
        with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT):
            result = _compiled(function)(*args, **kwargs)
        if _PINNED.get():
            return function(*args, **kwargs).detach() + (result - result.detach())
        return result

    return call


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


@contextmanager
def compile_enabled(enabled: bool) -> Iterator[None]:
    """Turn compilation of the `compile_region` functions on or off, inside this context."""
    token = _COMPILE_ENABLED.set(enabled)
    try:
        yield
    finally:
        _COMPILE_ENABLED.reset(token)


@contextmanager
def pinned_to_eager() -> Iterator[None]:
    """Inside, a compiled region gives the eager values exactly, with its own backward pass.

    This is for checking gradients. In bfloat16 the compiler rounds differently, which can tip the
    flow to another match, and so change a right gradient by more than its own size.
    """
    token = _PINNED.set(True)
    try:
        yield
    finally:
        _PINNED.reset(token)


def why_no_compiler(device: torch.device) -> str | None:
    """Why this machine cannot compile at all, or None. It says nothing of a training step."""
    try:
        torch.compile(lambda values: values.sin() + 1)(torch.zeros(8, device=device))
    except RuntimeError as error:
        return first_line(error)
    return None
