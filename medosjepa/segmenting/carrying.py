"""Carrying a drawn mask from its frame to others, by the optical flow and the patch tokens.

The flow keeps an outline exact while things move smoothly. Where it fails, each patch takes the
classes of the drawn frame's patches that are most like it, as in DINO's label propagation (Caron
et al., 2021). A Kalman filter weighs the two at each pixel. Only the drawn frame is matched: later
ones would teach the mask their own mistakes.
"""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from medosjepa.compute.ops import resize, warp
from medosjepa.compute.runtime import run_in_batches
from medosjepa.mcjepa.encoder import SharedEncoder
from medosjepa.mcjepa.matching_tokens import MatchingTokens
from medosjepa.segmenter.edges import guided_filter
from medosjepa.segmenter.masks import Link, Planned, Still, planned
from medosjepa.segmenter.model import STRIDE, likeliest
from medosjepa.video.frames import Pixels

_PATCHES = 600
_BATCH = 8  # frames
_NEIGHBOURS = 5
_TEMPERATURE = 0.03  # of their cosines
_BALANCE = 0.3  # a class's votes count by its area to the minus this, so that small ones survive
_RADIUS = 3  # of the guided filter
# What each frame adds to the flow's variance, over the tokens': for each squared pixel by which the
# flow varies nearby, where it does not explain the colours, and in any case.
_ROUGH_DRIFT = 0.5
_UNEXPLAINED_DRIFT = 5.0
_STILL_DRIFT = 0.001
_MIN_COSINE = 0.4  # on average over a class's patches. With less it is lost


class Carrier:
    """One drawn mask. Class 0 is the background, which replaces a class that is lost."""

    def __init__(self, encoder: SharedEncoder, pixels: Pixels, mask: np.ndarray, classes: int):
        """`mask` is the frame's class indices, (H, W). A higher index is unknown."""
        self._encoder = encoder
        self._matching = MatchingTokens(encoder, _PATCHES)
        self._pixels = pixels
        self._device = self._matching.device
        height, width = self._matching.images([pixels]).shape[2:]
        self.size = (width, height)  # at which frames are looked at
        tokens = next(run_in_batches(self._tokens, [pixels], self._device, "auto"))[0]
        self._tokens_drawn = tokens.flatten(1)
        indices = torch.from_numpy(mask).to(self._device)[None, None]
        grid = (-(-height // STRIDE), -(-width // STRIDE))
        shares = [F.adaptive_avg_pool2d((indices == each).float(), grid) for each in range(classes)]
        self._drawn = torch.cat(shares, 1)
        self._grid = (tokens.shape[1], tokens.shape[2])
        votes = F.adaptive_avg_pool2d(self._drawn, self._grid)[0].flatten(1).T
        self._votes = votes / (votes.mean(0) + 0.01) ** _BALANCE

    def masks(self, stills: Iterable[Still]) -> Iterator[np.ndarray]:
        """The class indices, (H, W) uint8, of frames that lead away from the drawn one.

        A frame's time is its distance from that one, in seconds.
        """

        def with_tokens(batch: list[Planned]) -> list[tuple[Planned, Tensor | None]]:
            keys = [each.still.pixels for each in batch if each.is_key]
            tokens = iter(self._tokens(keys) if keys else ())
            return [(each, next(tokens) if each.is_key else None) for each in batch]

        stills = itertools.chain([Still(self._pixels, self.size, 0.0)], stills)
        plan = itertools.islice(planned(stills, self.size[::-1]), 1, None)
        chances, variances = self._drawn, torch.zeros_like(self._drawn[:, :1])
        is_found = torch.ones_like(self._votes[0])
        batches = run_in_batches(with_tokens, plan, self._device, "auto", _BATCH)
        for (still, link, _), tokens in itertools.chain.from_iterable(batches):
            if link:
                chances, variances = _along_flow(chances, variances, link)
            if tokens is not None:
                matched, cosines = self._matched(tokens, still.pixels)
                variances = variances / (variances + 1) if link else torch.ones_like(variances)
                chances = torch.lerp(chances, matched, variances)  # that is the filter's gain too
                shares = F.adaptive_avg_pool2d(chances, self._grid)[0] ** 2
                is_found = (shares * (cosines - _MIN_COSINE)).sum((1, 2)) > 0
            shown = chances * is_found[:, None, None]
            shown[:, 0] += (chances - shown).sum(1)
            yield likeliest(shown, still.size[::-1])[0].byte().cpu().numpy()

    def _tokens(self, frames: list[Pixels]) -> Tensor:
        return self._matching.of(self._encoder(self._matching.images(frames)))

    def _matched(self, tokens: Tensor, pixels: Pixels) -> tuple[Tensor, Tensor]:
        """The classes' probabilities by the tokens alone, and each patch's best cosine, (h, w)."""
        cosines, nearest = (tokens.flatten(1).T @ self._tokens_drawn).topk(_NEIGHBOURS, 1)
        votes = ((cosines / _TEMPERATURE).softmax(1)[..., None] * self._votes[nearest]).sum(1)
        coarse = F.normalize(votes, p=1).T.unflatten(1, self._grid)[None]
        image = F.avg_pool2d(self._matching.images([pixels]), STRIDE, ceil_mode=True)
        chances = guided_filter(image, resize(coarse, image.shape[2:]), _RADIUS)
        return chances.clamp(0, 1), cosines[:, 0].view(self._grid)


def _along_flow(chances: Tensor, variances: Tensor, link: Link) -> tuple[Tensor, Tensor]:
    flow = torch.from_numpy(link.flow).to(chances.device).permute(2, 0, 1)[None]
    spread = F.max_pool2d(flow, 5, 1, 2) + F.max_pool2d(-flow, 5, 1, 2)
    drift = _ROUGH_DRIFT * spread.square().sum(1, keepdim=True) + _STILL_DRIFT
    drift += _UNEXPLAINED_DRIFT * torch.from_numpy(~link.is_trusted).to(drift)
    return warp(chances, flow), warp(variances, flow) + drift
