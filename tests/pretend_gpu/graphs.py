"""A CUDA graph: the operators of a recording, repeated on the same storages with no Python."""

from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class Stream:
    """All work is done at once, so a stream has nothing to order."""

    def wait_stream(self, other) -> None:
        pass


class Graph:
    @contextmanager
    def recording(self, machine):
        self._machine = machine
        self._launches = []
        machine.recording = self
        try:
            yield
        finally:
            self._machine.recording = None

    def add(self, operator, args, kwargs, result, writes: bool) -> None:
        # Aliases keep each tensor's present shape, which a later `squeeze_` would change.
        if torch.Tag.inplace_view not in operator.tags:
            launch = tree_map_only(Tensor, Tensor.detach, (args, kwargs, result))
            self._launches.append((operator, *launch, writes))

    @torch.no_grad()
    def replay(self) -> None:
        self._machine.replays += 1
        for operator, args, kwargs, recorded, writes in self._launches:
            result = operator(*args, **kwargs)
            if not writes:
                for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                    if isinstance(old, Tensor):
                        old.copy_(new)
