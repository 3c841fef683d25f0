"""An instrument segmenter from footage alone.

1. The salience head, which learned from the footage's own motion, gives a first guess.
2. Two-means clustering divides the patches by that guess, and a ridge regression from their tokens
   to those two groups gives the next guess. Instruments look alike, so one that holds still joins
   those that moved. No cut is tuned: it lies midway between the groups.
3. The guided filter moves the outlines onto the pictures' edges.
4. The decoder learns these masks, and instruments that are drawn on them.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from medosjepa.compute.devices import uses_bfloat16
from medosjepa.compute.distributed import SINGLE_PROCESS
from medosjepa.compute.ops import resize
from medosjepa.core.model_card import INSTRUMENTS
from medosjepa.core.settings.config import TrainingConfig
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.segmenter.loss import mask_losses
from medosjepa.segmenter.model import STRIDE, Segmenter
from medosjepa.segmenter.views import MaskBatch, Views, frozen_tokens
from medosjepa.training.optimiser import Optimiser
from medosjepa.training.schedule import LRSchedule
from medosjepa.training.steps.step import TrainStep
from medosjepa.video.frames import Pixels
from medosjepa.video.tensors import to_tensor

_BATCH = 8  # views in a step, and frames that go through the ViT together
_ROUNDS = 12  # of clustering and regression; the groups have settled by then
_RIDGE = 1.0  # on standardised tokens
_SNAPS = 3  # of the guided filter. Each moves an outline by a few pixels
_LEARNING_RATE = 2e-3
_OPTIMISER = {"weight_decay": 0.3, "warmup": 0.1}

# It gives frames, each (H, W, 3) uint8, at the size (H, W) that it is asked for.
ReadFrames = Callable[[tuple[int, int]], Sequence[Pixels]]


def teach_itself(
    network: MCJEPA,
    read_frames: ReadFrames,
    steps: int,
    config: TrainingConfig,
    progress: Callable[[float], None],
) -> Segmenter:
    """A segmenter on `network`'s frozen encoder. That needs a trained salience head.

    Args:
        config: It gives the seed and the precision.
        progress: It gets the fraction that is done.
    """
    device = next(network.parameters()).device
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        segmenter = Segmenter(network.config, network.encoder, INSTRUMENTS).to(device)
    bfloat16 = uses_bfloat16(device, config.precision)
    frames = read_frames(segmenter.size)
    masks = _first_masks(segmenter, network, frames, bfloat16)
    views = Views(
        segmenter,
        lambda index: (frames[index], masks[index]),
        len(frames),
        config.seed,
        bfloat16,
        of_instruments=True,
    )
    decoder = segmenter.mask_decoder
    settings = config.model_copy(update=_OPTIMISER)
    optimiser = Optimiser(decoder, settings, lambda _: LRSchedule(_LEARNING_RATE))
    train_step = TrainStep[MaskBatch](
        decoder, lambda batch, _: mask_losses(segmenter, batch), SINGLE_PROCESS, bfloat16=bfloat16
    )
    for step, batch in zip(range(steps), views.batches(_BATCH), strict=False):
        optimiser.step(train_step(batch, step / steps)["loss"], step / steps)
        progress((step + 1) / steps)
    return segmenter.eval()


@torch.no_grad()
def _first_masks(
    segmenter: Segmenter, network: MCJEPA, frames: Sequence[Pixels], bfloat16: bool
) -> np.ndarray:
    """(N, H, W) uint8, 1 on the instruments. It also fits the decoder's scale."""
    batches = [frames[start : start + _BATCH] for start in range(0, len(frames), _BATCH)]
    device = segmenter.device
    tokens = [frozen_tokens(segmenter, to_tensor(batch, device), bfloat16) for batch in batches]
    segmenter.mask_decoder.fit_scale(torch.cat([each[:2] for each in tokens]))
    last_tap = slice(-network.config.width, None)
    salience = [network.salience_head(each[:, last_tap].permute(0, 2, 3, 1)) for each in tokens]
    for index, each in enumerate(tokens):
        tokens[index] = segmenter.mask_decoder.standardised(each).permute(0, 2, 3, 1)
    margins = instrument_margins(tokens, torch.cat(salience))
    masks = []
    for batch, first in zip(batches, margins[:, None].split(_BATCH), strict=True):
        images = to_tensor(batch, device)
        mask = (resize(first, segmenter.size) > 0).float()
        for _ in range(_SNAPS):
            chances = segmenter.sharpened(images, F.avg_pool2d(mask, STRIDE, ceil_mode=True))
            mask = (resize(chances, segmenter.size) > 0.5).float()
        masks.append(mask[:, 0].byte().cpu().numpy())
    return np.concatenate(masks)


def instrument_margins(tokens: Sequence[Tensor], guess: Tensor) -> Tensor:
    """How far each patch lies on the instruments' side of the cut.

    Args:
        tokens: Standardised, in batches of (n, h, w, channels), so that no large copy is made.
        guess: (N, h, w) over all batches, higher on instruments.

    Returns:
        (N, h, w), above 0 on instruments.
    """
    rows = [each.flatten(0, 2) for each in tokens]
    sizes = list(map(len, rows))
    gram = sum(each.float().T @ each.float() for each in rows) / sum(sizes)
    inverse = torch.linalg.inv(gram + _RIDGE * torch.eye(rows[0].shape[1], device=guess.device))
    scores = guess.flatten()
    for _ in range(_ROUNDS):
        groups = (scores > two_means_cut(scores)).float()
        targets = (groups - groups.mean()).split(sizes)
        moments = sum(target @ each.float() for target, each in zip(targets, rows, strict=True))
        coefficients = inverse @ moments / sum(sizes)
        scores = torch.cat([each.float() @ coefficients for each in rows])
    return (scores - two_means_cut(scores)).view_as(guess)


def two_means_cut(values: Tensor) -> Tensor:
    """The cut that lies midway between the means of its two sides (Ridler and Calvard, 1978)."""
    cut = values.mean() + values.std()  # from above, since instruments are the smaller group
    for _ in range(30):
        above = values > cut
        high = (values * above).sum() / above.sum().clamp(min=1)
        low = (values * ~above).sum() / (~above).sum().clamp(min=1)
        cut = (high + low) / 2
    return cut
