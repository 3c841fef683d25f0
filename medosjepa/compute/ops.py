"""Tensor operations on images and flow: sampling, warping, resizing and the cost volume.

Throughout the package images are RGB in [0, 1] with shape (B, 3, H, W). Flow has shape
(B, 2, H, W), is measured in pixels of its own grid, has channel order (dx, dy), and says where
each pixel of the first image is found in the second. Pixel centres have whole-number coordinates.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from medosjepa.compute.cpu_threads import is_cpu_inference
from medosjepa.compute.distributed import all_reduce_mean

_TILE = 8  # side of the tiles in `cost_volume`, in feature-map pixels
_CACHED_SCORES = 500_000  # attention weights that a core works on at a time
# On AMD's processors MKL, which torch uses for float32, leaves AVX-512 idle, and oneDNN does not.
# Those that have it also have its bfloat16, and unlike Intel's they have no AMX.
_PREFERS_ONEDNN = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()


def linear(values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.linear`, by the quicker library."""
    if _PREFERS_ONEDNN and is_cpu_inference(values) and values.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(values, weight, bias, "none", [], "")
    return F.linear(values, weight, bias)


def attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """`F.scaled_dot_product_attention` of (B, heads, tokens, width), in the quicker way."""
    # On a CPU the fused kernel multiplies with MKL, and its backward pass is slow.
    is_slow = values.requires_grad or (_PREFERS_ONEDNN and values.dtype == torch.bfloat16)
    if not (values.is_cpu and is_slow):
        return F.scaled_dot_product_attention(queries, keys, values)
    heads = max(_CACHED_SCORES // (queries.shape[2] * keys.shape[2]), 1)
    scaled = queries * keys.shape[3] ** -0.5
    # What all keys share changes no weight, but would use up bfloat16's few digits.
    keys = keys - keys.mean(2, keepdim=True)
    pieces = zip(*(each.flatten(0, 1).split(heads) for each in (scaled, keys, values)), strict=True)
    found = torch.cat([(query @ key.mT).softmax(2) @ value for query, key, value in pieces])
    return found.unflatten(0, queries.shape[:2])


def pixel_grid(height: int, width: int, device: torch.device) -> Tensor:
    """The (x, y) coordinates of every pixel, as (1, 2, H, W)."""
    xs = torch.arange(width, device=device, dtype=torch.float32)
    ys = torch.arange(height, device=device, dtype=torch.float32)
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"))[None]


def per_axis(x: float, y: float, device: torch.device) -> Tensor:
    """Two numbers as (2, 1, 1). They are made on the device, so nothing waits for a copy."""
    return torch.linspace(x, y, 2, device=device).view(2, 1, 1)


def sample_at(source: Tensor, positions: Tensor, mode: str = "bilinear") -> Tensor:
    """`grid_sample` in pixel coordinates, with replicate padding.

    Args:
        source: (B, C, H, W).
        positions: (B, 2, h, w), (x, y) in the source's pixels.
        mode: The interpolation, as `grid_sample` names it.

    Returns:
        (B, C, h, w), in the source's dtype.
    """
    height, width = source.shape[-2:]
    device = source.device
    origin = per_axis(1 / width - 1, 1 / height - 1, device)
    grid = torch.addcmul(origin, positions.float(), per_axis(2 / width, 2 / height, device))
    if torch.is_grad_enabled() and (source.requires_grad or grid.requires_grad):
        grid = grid.nan_to_num(0, 2, -2)  # grid_sample's backward pass crashes the process on a NaN
    grid = grid.permute(0, 2, 3, 1)
    # Sampling is in float32, because bfloat16 cannot tell neighbouring positions apart.
    sampled = F.grid_sample(source.float(), grid, mode, padding_mode="border", align_corners=False)
    return sampled.to(source.dtype)


def destinations(flow: Tensor) -> Tensor:
    """The position to which the flow moves each pixel.

    Args:
        flow: (B, 2, H, W), in pixels.

    Returns:
        (B, 2, H, W), (x, y) in the second image's pixels.
    """
    return pixel_grid(flow.shape[-2], flow.shape[-1], flow.device) + flow


def warp(second: Tensor, flow: Tensor) -> Tensor:
    """Bilinear backward warp of the second image onto the first.

    Args:
        second: (B, C, H, W), the second image or its features.
        flow: (B, 2, H, W), from the first image to the second, in pixels.

    Returns:
        (B, C, H, W), aligned with the first image.
    """
    return sample_at(second, destinations(flow))


def inside_image(positions: Tensor, height: int, width: int) -> Tensor:
    """Mask of the positions that lie inside an image of `height` x `width` pixels.

    Args:
        positions: (B, 2, h, w), (x, y) in that image's pixels.

    Returns:
        (B, 1, h, w), 1 inside and 0 outside.
    """
    last = per_axis(width - 0.5, height - 0.5, positions.device)
    return ((positions >= -0.5) & (positions <= last)).all(1, keepdim=True).float()


def in_bounds_mask(flow: Tensor) -> Tensor:
    """Mask of the pixels whose flow ends inside the image.

    Args:
        flow: (B, 2, H, W), in pixels.

    Returns:
        (B, 1, H, W), 1 inside and 0 outside.
    """
    return inside_image(destinations(flow), flow.shape[-2], flow.shape[-1])


def resize(images: Tensor, size: Sequence[int]) -> Tensor:
    """Bilinear resize, antialiased when it shrinks.

    Args:
        images: (B, C, H, W).
        size: (h, w).

    Returns:
        (B, C, h, w). It is `images` itself if that has the size already.
    """
    height, width = images.shape[-2:]
    if (height, width) == tuple(size):
        return images
    shrinks = size[0] < height or size[1] < width
    return F.interpolate(images, tuple(size), mode="bilinear", antialias=shrinks)


def resize_flow(flow: Tensor, size: Sequence[int]) -> Tensor:
    """Resize a flow field, and rescale its vectors to match.

    Args:
        flow: (B, 2, H, W), in pixels.
        size: (h, w).

    Returns:
        (B, 2, h, w), in the new grid's pixels.
    """
    height, width = flow.shape[-2:]
    return resize(flow, size) * per_axis(size[1] / width, size[0] / height, flow.device)


def magnitude(vectors: Tensor, softness: float = 0.0) -> Tensor:
    """Euclidean norm over the channels: sqrt(|v|^2 + softness^2).

    Args:
        vectors: (B, C, H, W).
        softness: In the vectors' unit. Above 0, it keeps the gradient finite at a zero vector.

    Returns:
        (B, 1, H, W).
    """
    squares = vectors.square().sum(1, keepdim=True)
    return (squares + softness**2 if softness else squares).sqrt()


def shifted(values: Tensor, offsets: Sequence[tuple[int, int]]) -> list[Tensor]:
    """Each pixel's neighbours at whole-pixel offsets, with replicate padding.

    Args:
        values: (B, C, H, W).
        offsets: (dx, dy) of each neighbour, in pixels.

    Returns:
        A (B, C, H, W) view for each offset. At (x, y) it holds the value at (x + dx, y + dy).
    """
    margin = max(max(abs(dx), abs(dy)) for dx, dy in offsets)
    height, width = values.shape[-2:]
    padded = F.pad(values, [margin] * 4, mode="replicate")
    return [
        padded[..., margin + dy : margin + dy + height, margin + dx : margin + dx + width]
        for dx, dy in offsets
    ]


def windows(values: Tensor) -> Tensor:
    """Each pixel's 3x3 window, with replicate padding. Unlike `shifted`, it is quick to train.

    Args:
        values: (B, C, H, W).

    Returns:
        A (B, C, 3, 3, H, W) view, whose new axes are dy and dx.
    """
    height, width = values.shape[-2:]
    return F.pad(values, [1] * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)


def box_blur(values: Tensor, size: int) -> Tensor:
    """Box filter, with replicate padding.

    Args:
        values: (B, C, H, W).
        size: The side of the square window, an odd number of pixels.

    Returns:
        (B, C, H, W), float32.
    """
    height, width = values.shape[-2:]
    padded = F.pad(values.float(), [size // 2] * 4, mode="replicate")
    if values.is_cuda:
        return F.avg_pool2d(padded, size, stride=1)
    # On a CPU these two sums are several times faster than avg_pool2d.
    rows = padded.unfold(2, height, 1).movedim(4, 3).mean(2)
    return rows.unfold(3, width, 1).mean(3)


def cost_volume(first: Tensor, second: Tensor, radius: int) -> Tensor:
    """Local correlation cost volume, as in PWC-Net (Sun et al., CVPR 2018).

    `first` is cut into tiles. A tile's halo is the same area of `second`, grown by `radius` on each
    side. One matrix product of each tile with its halo is faster than one product for each shift.

    Args:
        first: (B, C, H, W), the first image's features.
        second: (B, C, H, W), the second image's features.
        radius: The largest shift along each axis, in pixels of this grid.

    Returns:
        (B, (2 radius + 1)^2, H, W), the channels' mean product for each shift, with dx varying
        fastest. It is zero where the shift leaves the image.
    """
    batch, channels, height, width = first.shape
    rows = (height + _TILE - 1) // _TILE
    columns = (width + _TILE - 1) // _TILE
    extra_y = rows * _TILE - height
    extra_x = columns * _TILE - width
    span = 2 * radius + 1  # side of the search window
    halo = _TILE + 2 * radius  # side of a halo

    tiles = F.pad(first.permute(0, 2, 3, 1), [0, 0, 0, extra_x, 0, extra_y])
    tiles = tiles.reshape(batch, rows, _TILE, columns, _TILE, channels).transpose(2, 3)
    padding = [0, 0, radius, radius + extra_x, radius, radius + extra_y]
    halos = F.pad(second.permute(0, 2, 3, 1), padding).unfold(1, halo, _TILE).unfold(2, halo, _TILE)
    products = torch.bmm(
        tiles.reshape(-1, _TILE * _TILE, channels) / channels,
        halos.reshape(-1, channels, halo * halo),
    )

    def corner_offsets(side: int) -> Tensor:
        """Flat indices of the side x side square in a halo's top left corner."""
        steps = torch.arange(side, device=first.device)
        return (steps[:, None] * halo + steps).flatten()

    # Each pixel was multiplied with its tile's whole halo. Keep only its own search window.
    window_index = corner_offsets(_TILE)[:, None] + corner_offsets(span)
    volume = products.gather(2, window_index.expand(len(products), -1, -1))
    volume = volume.view(batch, rows, columns, _TILE, _TILE, -1).transpose(2, 3)
    volume = volume.reshape(batch, rows * _TILE, columns * _TILE, -1)
    return volume[:, :height, :width].permute(0, 3, 1, 2)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Mean of `values` under a mask, over the global batch.

    Each rank divides by the ranks' mean mask area, so the average of their results is the global
    batch's masked mean.

    Args:
        values: Any shape, usually (B, 1, H, W).
        mask: Weights in [0, 1], in the same shape.

    Returns:
        A scalar, which is zero if the mask is empty.
    """
    return (values * mask).sum() / all_reduce_mean(mask.sum()).clamp_min(1e-3)
