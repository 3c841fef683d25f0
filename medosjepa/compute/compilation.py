"""Regional `torch.compile`: marked functions are compiled in a training step, else run eagerly."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_COMPILE_ENABLED = ContextVar("compile_enabled", default=False)
_RECOMPILE_LIMIT = 64  # compiled variants of one region; each input shape needs its own


def compile_region(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a function, so that it runs compiled inside `compile_enabled(True)`.

    It is compiled once for each input shape. Layers of one class share the compiled code, which
    keeps the compile time short.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling() or not _COMPILE_ENABLED.get():
            return function(*args, **kwargs)
        with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT):
            return _compiled(function)(*args, **kwargs)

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


def why_no_compiler(device: torch.device) -> str | None:
    """Why this machine cannot compile at all, or None. It says nothing of a training step."""
    try:
        torch.compile(lambda values: values.sin() + 1)(torch.zeros(8, device=device))
    except RuntimeError as error:
        return str(error).strip().splitlines()[0]
    return None
