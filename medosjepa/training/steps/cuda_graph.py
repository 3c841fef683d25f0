"""A training step recorded as a CUDA graph, as its kernels take longer to launch than to run."""

from functools import partial
from typing import Generic

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from medosjepa.compute.cuda_graphs import record
from medosjepa.training.steps.step import Batch, Terms, TrainStep


class CudaGraphStep(Generic[Batch]):
    """Replays a `TrainStep` as it ran at one `progress`, on new batches and the present weights.

    Batches must be nested tuples of tensors that keep their shapes.
    """

    def __init__(self, train_step: TrainStep[Batch], batch: Batch, progress: float) -> None:
        self._batch = tree_map_only(Tensor, Tensor.clone, batch)
        step = partial(train_step, self._batch, progress)
        self._graph, self._terms = record(step, train_step.device, train_step.model.zero_grad)
        self._gradients = {weight: weight.grad for weight in train_step.model.parameters()}

    def __call__(self, batch: Batch, progress: float) -> Terms:
        """As `TrainStep`, but the next call overwrites the tensors that are returned."""
        for recorded, new in zip(tree_leaves(self._batch), tree_leaves(batch), strict=True):
            if isinstance(recorded, Tensor):
                recorded.copy_(new)
        self._graph.replay()
        # The graph writes to fixed addresses, whatever has become of `grad` since.
        for weight, gradient in self._gradients.items():
            weight.grad = gradient
        return self._terms
