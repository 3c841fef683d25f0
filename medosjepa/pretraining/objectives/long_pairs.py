"""The truth for real pairs that are up to a second apart: the model's own short flows, chained."""

import torch
from torch import Tensor

from medosjepa.mcjepa.flow.chaining import chain, reliable_mask
from medosjepa.mcjepa.model import MCJEPA

_START_SIDE = 4  # of the zero flow that the refiner starts from. It sets the pyramid's depth


@torch.no_grad()
def chained_truth(model: MCJEPA, frames: Tensor) -> tuple[Tensor, Tensor]:
    """The flow between the ends of R short clips, in both directions.

    Each link's motion is a few pixels at this size, so the refiner finds it without the ViT.

    Args:
        frames: (R, L + 1, 3, s, s), RGB in [0, 1].

    Returns:
        The flows, (2 R, 2, s, s) in pixels, from the first frames to the last and then back, and
        their masks, (2 R, 1, s, s).
    """
    earlier = frames[:, :-1].flatten(0, 1)
    later = frames[:, 1:].flatten(0, 1)
    images = torch.cat([earlier, later])
    target_index = torch.arange(len(images), device=images.device).roll(len(earlier))
    zero_flow = images.new_zeros(len(images), 2, _START_SIDE, _START_SIDE)
    flows = model.refiner(images, target_index, zero_flow, 1, lambda _: 1)[-1]
    masks = reliable_mask(images, images[target_index], flows, flows[target_index])

    def in_order(links: Tensor) -> Tensor:
        forward, backward = links.unflatten(0, (2, len(frames), -1))
        return torch.cat([forward, backward.flip(1)])

    return chain(in_order(flows), in_order(masks))
