"""The shared encoder (paper, section 2.1): one ViT for both motion and content."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from medosjepa.compute.compilation import compile_region
from medosjepa.compute.cpu_threads import in_pieces
from medosjepa.compute.precision import working_copy
from medosjepa.core.constants import TAPS
from medosjepa.core.settings.config import ModelConfig
from medosjepa.mcjepa.rotary import RotaryPositions
from medosjepa.mcjepa.vit import ViT

_CACHED_VALUES = 400_000  # of tokens, whose blocks a CPU core runs within its cache


def tap_depths(depth: int) -> list[int]:
    """The number of blocks before each tap: the paper's d/4, d/2, 3d/4 and d, rounded up.

    In a ViT of fewer than four blocks, some taps coincide.
    """
    return [math.ceil((tap + 1) * depth / TAPS) for tap in range(TAPS)]


@compile_region
def _run_block(
    block: nn.Module,
    tokens: Tensor,
    rotation: Tensor | None,
    scales: Tensor | None,
    recompute: bool,
    cls_only: bool,
) -> Tensor:
    arguments = (tokens, rotation, scales, cls_only)
    if recompute:
        return checkpoint(block, *arguments, use_reentrant=False, preserve_rng_state=False)
    return block(*arguments)


@dataclass(frozen=True)
class Encoding:
    """The CLS token, for content, and the feature pyramid, for flow."""

    cls: Tensor  # (B, width)
    taps: list[Tensor]  # four of (B, H / patch, W / patch, width), the shallowest first


class Hidden(NamedTuple):
    """A batch on its way through the ViT."""

    tokens: Tensor  # (B, tokens, width): CLS, any registers, then the patches row by row
    grid: tuple[int, int]  # the patches' rows and columns
    depth: int  # the number of blocks behind it


class Tokens(NamedTuple):
    """The ViT's output after its final norm, in float32."""

    cls: Tensor  # (B, width)
    patches: Tensor  # (B, h, w, width)


class SharedEncoder(nn.Module):
    """A ViT that normalises its input and has four taps."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.patch_size = config.patch_size
        self.recompute = False  # whether each block uses activation checkpointing
        self.antialias_positions = config.antialias_positions
        self.tap_depths = tap_depths(config.depth)
        self.vit = ViT(config)
        self.rotary = None
        if config.rotary_base:
            self.rotary = RotaryPositions(config.width // config.heads, config.rotary_base)
        self.register_buffer("mean", torch.tensor(config.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(config.std).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Encoding:
        """Encode images into their CLS tokens and taps.

        Args:
            images: (B, 3, H, W), RGB in [0, 1]. H and W may be any multiples of the patch size.

        Returns:
            The CLS tokens after the ViT's final norm, and the taps without it.
        """
        hidden = self.embed(images)
        taps = []
        for depth in self.tap_depths:
            hidden = self.advance(hidden, depth)
            taps.append(self._patches(hidden).float())
        return Encoding(self.vit.norm(hidden.tokens[:, 0].float()), taps)

    def cls(self, images: Tensor, drop_path: Tensor | None = None) -> Tensor:
        """The CLS tokens alone, (B, width), for less work than `forward` on the same images."""
        hidden = self.advance(self.embed(images), len(self.vit.blocks), drop_path, cls_only=True)
        return self.vit.norm(hidden.tokens[:, 0].float())

    def embed(self, images: Tensor, hidden: Tensor | None = None) -> Hidden:
        """The first block's input, for (B, 3, H, W) images.

        Args:
            hidden: (B, h, w), 1 on the patches of which the ViT is told only the position.
        """
        height, width = images.shape[-2:]
        if height % self.patch_size or width % self.patch_size:
            raise ValueError(
                f"a {width}x{height} picture does not divide into {self.patch_size} px patches"
            )
        patches = self.vit.patch_embed((images - self.mean) / self.std)
        if hidden is not None:
            patches = patches * (1 - hidden[..., None])
        return Hidden(self._with_positions(patches), (patches.shape[1], patches.shape[2]), 0)

    def advance(
        self, hidden: Hidden, depth: int, drop_path: Tensor | None = None, cls_only: bool = False
    ) -> Hidden:
        """Run the blocks that lie between `hidden` and `depth`.

        Args:
            drop_path: (B, blocks, 2), factors on each block's attention and MLP branches, for
                stochastic depth (Huang et al., ECCV 2016).
            cls_only: Whether the last of these blocks gives the CLS token alone.
        """
        rotation = None if self.rotary is None else self.rotary(*hidden.grid)
        recompute = self.recompute and torch.is_grad_enabled()
        indices = range(hidden.depth, depth)
        if not indices:
            return hidden
        blocks = [working_copy(self.vit.blocks[index], hidden.tokens) for index in indices]
        # Autocast would keep the residual stream and the norms in float32, which doubles the
        # traffic to memory. DINOv3 is trained without that too.
        dtype = next(blocks[0].parameters()).dtype
        inputs = hidden.tokens.to(dtype)
        factors = None if drop_path is None else drop_path.to(dtype)

        def through_blocks(rows: slice) -> Tensor:
            tokens = inputs[rows]
            for index, block in zip(indices, blocks, strict=True):
                scales = None if factors is None else factors[rows, index]
                is_last = index == depth - 1
                tokens = _run_block(
                    block, tokens, rotation, scales, recompute, cls_only and is_last
                )
            return tokens

        is_autocast = torch.is_autocast_enabled(inputs.device.type)
        with torch.autocast(inputs.device.type, enabled=False) if is_autocast else nullcontext():
            return Hidden(in_pieces(through_blocks, inputs, _CACHED_VALUES), hidden.grid, depth)

    def finish(self, hidden: Hidden, drop_path: Tensor | None = None) -> Tokens:
        """Run the remaining blocks and the final norm."""
        hidden = self.advance(hidden, len(self.vit.blocks), drop_path)
        hidden = hidden._replace(tokens=self.vit.norm(hidden.tokens.float()))
        return Tokens(hidden.tokens[:, 0], self._patches(hidden))

    def _patches(self, hidden: Hidden) -> Tensor:
        return hidden.tokens[:, self.vit.num_prefix_tokens :].unflatten(1, hidden.grid)

    def patch_tokens(self, encoding: Encoding) -> Tensor:
        """The patch tokens after the ViT's final norm, (B, h, w, width), in float32."""
        return self.vit.norm(encoding.taps[-1])

    def positions(self, rows: int, columns: int) -> Tensor:
        """The learned position embeddings, resampled to a grid of this many patches.

        Returns:
            (1, 1 + rows * columns, width), the CLS token's first. In a model with registers the
            CLS token has none, and the shape is (1, rows * columns, width).
        """
        stored, side = self.vit.pos_embed, self.vit.grid
        assert stored is not None
        if rows == columns == side:
            return stored
        prefix, patches = stored.tensor_split([stored.shape[1] - side**2], 1)
        grid = patches.unflatten(1, (side, side)).permute(0, 3, 1, 2)
        antialias = self.antialias_positions
        grid = F.interpolate(grid, (rows, columns), mode="bicubic", antialias=antialias)
        return torch.cat([prefix, grid.flatten(2).mT], 1)

    def _with_positions(self, patches: Tensor) -> Tensor:
        """The first block's input: CLS, any registers, and the patches, with learned positions."""
        prefix = [
            token.expand(patches.shape[0], -1, -1)
            for token in (self.vit.cls_token, self.vit.reg_token)
            if token is not None
        ]
        tokens = patches.flatten(1, 2)
        if self.rotary is not None:
            return torch.cat([*prefix, tokens], 1)
        positions = self.positions(*patches.shape[1:3])
        if self.vit.reg_token is None:
            return torch.cat([*prefix, tokens], 1) + positions
        return torch.cat([*prefix, tokens + positions], 1)
