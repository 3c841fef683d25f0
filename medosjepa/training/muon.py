"""Muon (Jordan et al., 2024), an optimiser for the matrices inside a transformer.

It makes each update an orthogonal matrix, so that rare directions learn as fast as common ones.
torch's own is always in bfloat16, which most CPUs only emulate, and cannot skip a step on
the device.
"""

from collections import defaultdict

import torch
from torch import Tensor

_MOMENTUM = 0.9
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # the authors' polynomial
_ITERATIONS = 4
# The root mean square of an update over its rate. It is AdamW's (Liu et al., arXiv:2502.16982).
_UPDATE_SIZE = 0.2


def orthogonalised(matrices: Tensor) -> Tensor:
    """(B, rows, columns) with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(_ITERATIONS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices


class Muon(torch.optim.Optimizer):
    """Muon with Nesterov momentum and decoupled weight decay. Groups set both rates."""

    @torch.no_grad()
    def update(self, is_finite: Tensor, dtype: torch.dtype = torch.float32) -> None:
        """Take a step, unless the scalar `is_finite` is false. It is orthogonalised in `dtype`."""
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            rate = group["lr"] * is_finite
            for shape, weights in by_shape.items():
                directions = []
                for weight in weights:
                    if "momentum" not in self.state[weight]:
                        self.state[weight]["momentum"] = torch.zeros_like(weight)
                    momentum = self.state[weight]["momentum"]
                    gradient = torch.where(is_finite, weight.grad, momentum)
                    momentum.lerp_(gradient, 1 - _MOMENTUM)
                    directions.append(gradient.lerp_(momentum, _MOMENTUM))
                updates = orthogonalised(torch.stack(directions).to(dtype)).float()
                updates *= _UPDATE_SIZE * max(shape) ** 0.5
                for weight, update in zip(weights, updates, strict=True):
                    weight.sub_(rate * (update + group["weight_decay"] * weight))
