"""The salience objective: each patch token predicts its own motion, as the model's flow shows it.

In surgery, what moves by itself is mostly the instruments and the tissue that they hold.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from medosjepa.compute.cpu_threads import in_pieces
from medosjepa.compute.ops import resize
from medosjepa.mcjepa.flow.own_motion import own_motion
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.mcjepa.salience import SalienceHead

# A frame whose fastest patch moves this fraction of the image's side counts half. In a still frame
# the largest own motion is noise.
_STILL_FRACTION = 0.003
# The ridge penalty on the head. Instruments often rest, so a freer map learns the flow's noise.
_RIDGE = 0.1
_CACHED_PIXELS = 25_000  # whose flow a CPU core finds within its cache


class SalienceTarget(NamedTuple):
    """The own motion of N frames' patches."""

    values: Tensor  # (N, h, w): the square of a patch's share of its frame's largest own motion
    weights: Tensor  # (N, 1, 1): near 1 if something moves in the frame, and 0 for slow footage


@torch.no_grad()
def salience_target(model: MCJEPA, pairs: Tensor, masks: Tensor, grid_side: int) -> SalienceTarget:
    """Measure own motion with the model's refiner.

    Motion over a fraction of a second is small at this size, so the refiner can start from zero
    flow, and the ViT need not see the second frames.

    Args:
        pairs: (2 N, 3, s, s), N frames and then the frames that follow them.
        masks: (N, 1, s, s), 1 where the flow means something.
    """

    def flow_of(rows: slice) -> Tensor:
        own = pairs.unflatten(0, (2, -1))[:, rows]
        count = own.shape[1]
        target_index = torch.arange(count, 2 * count, device=pairs.device)
        zero_flow = pairs.new_zeros(count, 2, grid_side, grid_side)
        return model.refiner(own.flatten(0, 1), target_index, zero_flow, 1, lambda _: 1)[-1]

    flow = in_pieces(flow_of, masks, _CACHED_PIXELS)
    motion = F.adaptive_avg_pool2d(own_motion(flow, masks), grid_side)[:, 0] / pairs.shape[-1]
    squares = motion.square()
    peak = squares.amax((1, 2), keepdim=True)
    return SalienceTarget(squares / (peak + 1e-12), peak / (peak + _STILL_FRACTION**2))


def salience_loss(head: SalienceHead, salience: Tensor, target: SalienceTarget) -> Tensor:
    """Ridge regression's loss, a scalar, for `head` and its output, (N, h, w), on any grid."""
    values = resize(target.values[:, None], salience.shape[1:])[:, 0]
    errors = (salience - values).square() + _RIDGE * head.coefficients().square().sum()
    return (errors * target.weights).mean()
