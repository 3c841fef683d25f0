"""A student's first weights: its teacher's first blocks, compressed on the user's footage.

The residual stream is cut to its leading principal components, as in SliceGPT (Ashkboos et al.,
ICLR 2024). Each block keeps the heads and MLP channels that add most to that stream. The layers are
then refitted by least squares, in order, so that each makes up for the errors of those before it
(He et al., ICCV 2017).
"""

import statistics
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from medosjepa.compute.ops import resize
from medosjepa.compute.rng import BatchRNG
from medosjepa.core.settings.config import ModelConfig
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.encoder import SharedEncoder
from medosjepa.pretraining.data.content_frames import random_views

_MAX_TOKENS = 32768  # on which the layers are fitted. That is ten for each input of ViT-B's widest
_VIEWS_PER_FRAME = 4
_STREAM_SIZE = 0.5  # the root mean square of a typical token's channels, in the student
_MAX_LENGTH = 2  # of a token that the student is to follow, over the median
# Ridge penalties, as fractions of an input's mean variance. Pixels differ little from their
# neighbours, so a patch's texture needs the smaller one.
_PENALTY = 1e-2
_PIXEL_PENALTY = 1e-3
_MIN_VARIANCE = 1e-4  # for that mean. The pixels of a blank video have none


def compression_obstacle(student: ModelConfig, teacher: ModelConfig) -> str | None:
    """Why `teacher` cannot be compressed into `student`, as a clause, or None if it can."""
    for name, model in (("teacher", teacher), ("student", student)):
        if model.rotary_base:
            return f"the {name} has rotary positions"
        if model.swiglu:
            return f"the {name} has SwiGLU"
    if student.registers:
        return "the student has registers"
    own, taught = student.width // student.heads, teacher.width // teacher.heads
    if own != taught:
        return f"the student's attention heads are {own} wide and the teacher's {taught}"
    if student.width > teacher.width or student.depth > teacher.depth:
        return "the student is wider or deeper than the teacher"
    if int(student.width * student.mlp_ratio) > int(teacher.width * teacher.mlp_ratio):
        return "the student's MLP is wider than the teacher's"
    return None


def fitting_views(frames: Tensor, config: PretrainConfig) -> Tensor:
    """Views to fit on, framed as in training, of (N, 3, S, S) uint8 frames. All ranks agree."""
    patches = (config.model.image_size // config.model.patch_size) ** 2
    count = min(_VIEWS_PER_FRAME * len(frames), max(_MAX_TOKENS // patches, 1))
    chosen = frames[torch.arange(count, device=frames.device) * len(frames) // count]
    return random_views(chosen, BatchRNG(frames.device, config.seed), config)


@torch.no_grad()
def compress(teacher: SharedEncoder, student: SharedEncoder, images: Tensor, seed: int) -> None:
    """Overwrite the weights of a new `student`, so that it follows the teacher's first blocks.

    Args:
        images: (N, 3, S, S), RGB in [0, 1], at the student's size and on both ViTs' device.
    """
    side = images.shape[-1] // student.patch_size
    # The teacher gets the same grid, so that each of its patches covers one of the student's.
    taught = teacher.embed(resize(images, [side * teacher.patch_size] * 2)).tokens
    # The student has no registers, so it follows the CLS token and the patches alone.
    rows = torch.arange(taught.shape[1], device=taught.device)
    rows = torch.cat([rows[:1], rows[teacher.vit.num_prefix_tokens :]])
    blocks = teacher.vit.blocks[: len(student.vit.blocks)]
    streams = (stream[:, rows] for stream in _streams(blocks, taught))
    basis = _stream_basis(streams, student.vit.embed_dim, seed)

    _fit_embedding(teacher, student, images, taught[:, -(side**2) :], basis)
    tokens = student.embed(images).tokens
    block: Any
    teachers_block: Any
    for block, teachers_block in zip(student.vit.blocks, blocks, strict=True):
        taught, qkv = _attend(teachers_block, taught, block.attn.num_heads)
        normed = block.norm1(tokens)
        _fit(block.attn.qkv, normed, qkv[:, rows])
        attended = _head_outputs(block.attn.qkv(normed), block.attn.num_heads).flatten(2)
        _fit(block.attn.proj, attended, _clipped(taught[:, rows] @ basis) - tokens)
        tokens = tokens + block.attn.proj(attended)

        taught, hidden = _feed_forward(teachers_block, taught, block.mlp.fc1.out_features)
        normed = block.norm2(tokens)
        _fit(block.mlp.fc1, normed, hidden[:, rows])
        active = block.mlp.act(block.mlp.fc1(normed))
        _fit(block.mlp.fc2, active, _clipped(taught[:, rows] @ basis) - tokens)
        tokens = tokens + block.mlp.fc2(active)


def _streams(blocks: Any, tokens: Tensor) -> Iterator[Tensor]:
    """The residual stream before `blocks`, and after each of their attentions and MLPs."""
    yield tokens
    for block in blocks:
        tokens = tokens + block.ls1(block.attn(block.norm1(tokens)))
        yield tokens
        tokens = tokens + block.ls2(block.mlp(block.norm2(tokens)))
        yield tokens


def _stream_basis(streams: Iterator[Tensor], width: int, seed: int) -> Tensor:
    """(teacher's width, `width`): the map from the teacher's residual stream to the student's."""
    moments: Any = 0
    lengths = []
    for stream in streams:
        lengths.append(float(stream.norm(dim=2).median()))
        # Every layer reads the stream through a LayerNorm, so each token counts alike.
        normed = F.layer_norm(stream, stream.shape[-1:]).flatten(0, 1)
        moments = moments + (normed.T @ normed).cpu().double()
    leading = torch.linalg.eigh(moments).eigenvectors[:, -width:]
    # Random axes within that subspace give every channel a like share of the variance. They also
    # do not depend on the eigenvectors' signs, which are arbitrary.
    generator = torch.Generator().manual_seed(seed)
    axes = torch.randn(leading.shape, generator=generator, dtype=leading.dtype)
    basis = torch.linalg.qr(leading @ (leading.T @ axes)).Q.float().to(stream.device)
    # A teacher's last blocks may write 50 times more than its first. Scaled by those, the first
    # blocks' weights would be so small that a few steps overwrite them.
    return basis * _STREAM_SIZE * width**0.5 / statistics.median(lengths)


def _fit_embedding(
    teacher: SharedEncoder, student: SharedEncoder, images: Tensor, patches: Tensor, basis: Tensor
) -> None:
    """Set the student's patch embedding, positions and CLS token.

    Args:
        patches: (N, patches, teacher's width), the teacher's embedded patches with positions.
    """
    size, side = student.patch_size, images.shape[-1] // student.patch_size
    pixels = F.unfold((images - student.mean) / student.std, size, stride=size).mT
    positions = teacher.positions(side, side)[:, -(side**2) :]
    _fit(student.vit.patch_embed.proj, pixels, (patches - positions) @ basis, _PIXEL_PENALTY)
    vit: Any = student.vit
    positions = teacher.positions(*vit.patch_embed.grid_size) @ basis
    # A teacher with registers has no position for its CLS token.
    vit.pos_embed.zero_()[:, -positions.shape[1] :] = positions
    assert teacher.vit.cls_token is not None
    vit.cls_token.copy_(teacher.vit.cls_token @ basis)


def _attend(block: Any, tokens: Tensor, kept: int) -> tuple[Tensor, Tensor]:
    """The stream after a teacher's attention, and the queries, keys and values of `kept` heads."""
    heads = block.attn.num_heads
    qkv = block.attn.qkv(block.norm1(tokens))
    outputs = _head_outputs(qkv, heads)
    weights = block.ls1(block.attn.proj.weight.T).unflatten(0, (heads, -1))
    added = [(outputs[:, :, head] @ weights[head]).var((0, 1)).sum() for head in range(heads)]
    chosen = qkv.unflatten(2, (3, heads, -1))[:, :, :, _largest(torch.stack(added), kept)]
    return tokens + block.ls1(block.attn.proj(outputs.flatten(2))), chosen.flatten(2)


def _feed_forward(block: Any, tokens: Tensor, kept: int) -> tuple[Tensor, Tensor]:
    """The stream after a teacher's MLP, and `kept` of its channels before the activation."""
    hidden = block.mlp.fc1(block.norm2(tokens))
    active = block.mlp.act(hidden)
    added = active.var((0, 1)) * block.ls2(block.mlp.fc2.weight.T).square().sum(1)
    return tokens + block.ls2(block.mlp.fc2(active)), hidden[..., _largest(added, kept)]


def _head_outputs(qkv: Tensor, heads: int) -> Tensor:
    """(N, tokens, heads, head width), from the (N, tokens, 3 width) of timm's `qkv` layer."""
    queries, keys, values = qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2)


def _clipped(stream: Tensor) -> Tensor:
    """Shorten outlying tokens. In ViT-B a few are 40 times the rest, and would dominate a fit."""
    lengths = stream.norm(dim=2, keepdim=True)
    return stream * (_MAX_LENGTH * lengths.median() / lengths).clamp(max=1)


def _largest(values: Tensor, count: int) -> Tensor:
    """Their indices, ascending, so that rounding cannot swap two that are nearly equal."""
    return values.topk(count).indices.sort().values


def _fit(layer: Any, inputs: Tensor, targets: Tensor, penalty: float = _PENALTY) -> None:
    """Set a layer's weight and bias by ridge regression. Both tensors are (N, tokens, channels)."""
    input_mean, target_mean = inputs.mean((0, 1)), targets.mean((0, 1))
    centred = (inputs - input_mean).flatten(0, 1)
    # The solve is in float64, which not every GPU has.
    covariance, cross = (
        (centred.T @ other / len(centred)).cpu().double()
        for other in (centred, (targets - target_mean).flatten(0, 1))
    )
    diagonal = covariance.diagonal()
    diagonal += penalty * diagonal.mean().clamp(min=_MIN_VARIANCE)
    weight = torch.linalg.solve(covariance, cross).T.float().to(inputs.device)
    layer.weight.copy_(weight.reshape_as(layer.weight))
    layer.bias.copy_(target_mean - weight @ input_mean)
