"""Running means within each video, over a table of features that changes during training."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_BLOCK_ROWS = 64  # it must be a power of two, because _sum_blocks halves it down to one
_BLOCKS_AT_ONCE = 128  # it bounds the memory that a rebuild takes


class PrefixMeans:
    """Exact prefix means, at a cost that does not depend on the number of videos.

    Each video is cut into blocks of rows, and each block's sum is kept. A prefix is then some
    whole blocks and the start of one more. No method waits for the device.
    """

    def __init__(self, values: Tensor, lengths: Sequence[int]) -> None:
        """`values` (N, C) holds videos of these lengths one after another. It is not copied."""
        device = values.device
        rows_in_video = torch.tensor(lengths)
        blocks_in_video = (rows_in_video + _BLOCK_ROWS - 1) // _BLOCK_ROWS
        first_blocks = blocks_in_video.cumsum(0) - blocks_in_video
        positions = torch.cat([torch.arange(length) for length in lengths])
        starts = (positions % _BLOCK_ROWS == 0).nonzero()[:, 0]
        ends = torch.cat([starts[1:], torch.tensor([len(positions)])])

        self._values = values
        # For each row: its place in its video, and that video's first block.
        self._positions = positions.to(device)
        self._first_blocks = first_blocks.repeat_interleave(rows_in_video).to(device)
        # For each block: its first row, and how many rows it has.
        self._block_starts = starts.to(device)
        self._block_lengths = (ends - starts).to(device)
        self._max_blocks = math.ceil(max(lengths) / _BLOCK_ROWS)
        self._sums = values.new_empty(len(starts), values.shape[1])
        self.rebuild()

    def at(self, rows: Tensor) -> Tensor:
        """Prefix means.

        Args:
            rows: (B,), indices into the values.

        Returns:
            (B, C): for each row, the mean of its video's rows up to and including it.
        """
        positions = self._positions[rows]
        whole_blocks = positions // _BLOCK_ROWS
        offsets = positions % _BLOCK_ROWS
        first_blocks = self._first_blocks[rows]
        block_sums = _padded_slices(self._sums, first_blocks, whole_blocks, self._max_blocks)
        remainder = _padded_slices(self._values, rows - offsets, offsets + 1, _BLOCK_ROWS)
        return (block_sums.sum(1) + remainder.sum(1)) / (positions[:, None] + 1)

    def refresh(self, rows: Tensor) -> None:
        """Update the block sums after these rows (B,) of the values have changed."""
        self._sum_blocks(self._first_blocks[rows] + self._positions[rows] // _BLOCK_ROWS)

    def rebuild(self) -> None:
        """Compute all block sums again, after all of the values have changed."""
        all_blocks = torch.arange(len(self._sums), device=self._sums.device)
        for blocks in all_blocks.split(_BLOCKS_AT_ONCE):
            self._sum_blocks(blocks)

    def _sum_blocks(self, blocks: Tensor) -> None:
        starts = self._block_starts[blocks]
        terms = _padded_slices(self._values, starts, self._block_lengths[blocks], _BLOCK_ROWS)
        # The order in which Tensor.sum adds depends on the shape. Adding halves rounds alike in
        # `refresh` and `rebuild`, which keeps a resumed run equal to an unbroken one.
        while terms.shape[1] > 1:
            first_half, second_half = terms.chunk(2, 1)
            terms = first_half + second_half
        self._sums[blocks] = terms[:, 0]


def _padded_slices(table: Tensor, starts: Tensor, lengths: Tensor, size: int) -> Tensor:
    """B slices of consecutive rows of `table` (N, C), each padded with zeros, as (B, size, C)."""
    offsets = torch.arange(size, device=table.device)
    rows = (starts[:, None] + offsets).clamp_max(len(table) - 1)
    padding = offsets >= lengths[:, None]
    return table[rows].masked_fill_(padding[..., None], 0)
