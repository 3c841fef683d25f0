"""A command with many inputs names each one that fails, and goes on with the others."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from medosjepa.core.errors import DiskFault, UserError
from medosjepa.core.text import printable


class Skipped:
    """The inputs that were skipped. `reasons` has them by name."""

    def __init__(self, warn: Callable[[str], None], reasons: Mapping[str, str] | None = None):
        self._warn = warn
        self.reasons: dict[str, str] = {}
        for name, reason in (reasons or {}).items():
            self.add(name, reason)

    def add(self, name: str, reason: str) -> None:
        self.reasons[name] = reason
        self._warn(printable(f"Skipped {name}: {reason.rstrip('.')}."))

    @contextmanager
    def if_it_fails(self, name: str, is_alone: bool = False) -> Iterator[None]:
        """Skip this input if the block meets bad input. A command's only input raises instead."""
        try:
            yield
        except UserError as error:
            if is_alone or isinstance(error, DiskFault):  # every other input would meet that too
                raise
            self.add(name, getattr(error, "reason", str(error)))
