"""The first weights of a decoder for a user's own classes."""

import torch
from torch import Tensor

from medosjepa.segmenter.model import Segmenter
from medosjepa.segmenter.views import Views, frozen_tokens

_OUTPUT_LAYERS = ("coarse.", "fine.")


@torch.no_grad()
def start_decoder(views: Views, start: Segmenter | None) -> None:
    """Give `views.segmenter` the decoder of `start`, or else fit a new one's scale.

    Each new class's output begins as the mix of the old classes that lie on its pixels. So a class
    of instruments finds them from the first step, whatever its name or number.
    """
    segmenter = views.segmenter
    decoder = segmenter.mask_decoder
    batch = next(views.batches(32))
    tokens = batch.tokens
    if tokens is None:
        tokens = frozen_tokens(segmenter, batch.images, views.bfloat16)
    if start is None:
        decoder.fit_scale(tokens)
        return
    old = start.mask_decoder.to(segmenter.device)
    chances = old(batch.images, tokens.float()).softmax(1)
    overlaps = torch.einsum("bkhw,bjhw->kj", batch.shares, chances) + 1
    mix = overlaps / overlaps.sum(1, keepdim=True)

    def mixed(values: Tensor) -> Tensor:
        return torch.tensordot(mix, values, 1)

    decoder.load_state_dict(
        {
            name: mixed(values) if name.startswith(_OUTPUT_LAYERS) else values
            for name, values in old.state_dict().items()
        }
    )
    # The new classes that divide an old one share it by their areas.
    decoder.fine.bias += (mix * (overlaps / overlaps.sum(0)).log()).sum(1)  # type: ignore[operator]
