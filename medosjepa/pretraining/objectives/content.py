"""The content objective: VICReg between two views of each frame, and all else on those frames."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medosjepa.compute.ops import resize, sample_at
from medosjepa.compute.precision import working_copy
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.encoder import SharedEncoder, Tokens
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.mcjepa.salience import salience_attention
from medosjepa.mcjepa.vicreg import vicreg_losses
from medosjepa.pretraining.data.views import MASKED_FRAMES, WholeFrames, salient_crops
from medosjepa.pretraining.objectives.course import course_terms
from medosjepa.pretraining.objectives.heads import PretextHeads, pretext_heads
from medosjepa.pretraining.objectives.patches import hidden_patch_loss, place_loss
from medosjepa.pretraining.objectives.salience import SalienceTarget, salience_loss, salience_target
from medosjepa.pretraining.objectives.teacher import start_terms, teacher_terms


def content_terms(model: MCJEPA, cls_tokens: Tensor) -> dict[str, Tensor]:
    """VICReg on the projected CLS tokens.

    Args:
        cls_tokens: (2 N, width), for the first view of each of N frames, then the second.

    Returns:
        The scalars `invariance`, `variance` and `covariance`, and `vicreg`, their weighted sum.
    """
    first, second = cls_tokens.chunk(2)
    # The wide layers are cast once for both views. Batch norm's statistics stay in float32.
    layers = model.content_head
    head = nn.Sequential(
        *(working_copy(each, first) if isinstance(each, nn.Linear) else each for each in layers)
    )
    return vicreg_losses(head(first), head(second))


def whole_frame_terms(
    model: MCJEPA,
    frames: WholeFrames,
    drop_path: Tensor | None,
    config: PretrainConfig,
    average: SharedEncoder | None,
) -> dict[str, Tensor]:
    """Every term on the content batch.

    Args:
        drop_path: (N, 2, blocks, 2), the factors of the whole frame and of the crop.
        average: the averaged ViT, whose tokens the hidden patches predict.
    """
    encoder = model.encoder
    heads = pretext_heads(model)
    whole_drop, crop_drop = (None, None) if drop_path is None else drop_path.unbind(1)
    student = encoder.finish(encoder.embed(frames.images, frames.hidden), whole_drop)

    terms = {}
    attention = None
    if config.learns_salience:
        terms["salience"], attention = _salience(model, heads, student, frames, config)
    if frames.taught and heads.whitened:
        terms |= teacher_terms(student, frames.taught, heads.whitened, attention)
    elif frames.taught:
        terms |= start_terms(student, frames.taught, attention, frames.hidden)
    if heads.course:
        terms |= course_terms(heads.course, student.cls, frames.moments)
    if heads.hidden_patches:
        assert average is not None and frames.hidden is not None
        with torch.no_grad():
            targets = average.finish(average.embed(frames.clean[MASKED_FRAMES])).patches
        terms["jepa"] = hidden_patch_loss(
            heads.hidden_patches(student.patches[MASKED_FRAMES]),
            targets,
            frames.hidden[MASKED_FRAMES],
            frames.moments.share_a_timeline()[MASKED_FRAMES, MASKED_FRAMES],
        )
    if config.has_crops:
        terms |= _crop_terms(model, heads, student, frames, attention, crop_drop, config)
    return terms


def _salience(
    model: MCJEPA, heads: PretextHeads, student: Tokens, frames: WholeFrames, config: PretrainConfig
) -> tuple[Tensor, Tensor]:
    """The salience term, and the attention, (N, h, w), of the teacher or else of the student."""
    grid_side = config.model.image_size // config.model.patch_size
    own = model.salience_head(student.patches)
    if frames.taught is None or heads.teachers_salience is None:
        target = salience_target(model, frames.pairs, frames.masks, grid_side)
        return salience_loss(model.salience_head, own, target), salience_attention(own)
    # The teacher's head learns from motion. It is linear, so every other frame is enough. The
    # student's learns its cleaner map, which slow footage has too.
    pairs = frames.pairs.unflatten(0, (2, -1))[:, ::2].flatten(0, 1)
    target = salience_target(model, pairs, frames.masks[::2], grid_side)
    taught = heads.teachers_salience(frames.taught.patches)
    cleaner = SalienceTarget(taught.detach(), torch.ones_like(taught[:, :1, :1]))
    loss = salience_loss(heads.teachers_salience, taught[::2], target)
    return loss + salience_loss(model.salience_head, own, cleaner), salience_attention(taught)


def _crop_terms(
    model: MCJEPA,
    heads: PretextHeads,
    student: Tokens,
    frames: WholeFrames,
    attention: Tensor | None,
    drop_path: Tensor | None,
    config: PretrainConfig,
) -> dict[str, Tensor]:
    """The terms between each whole frame and a small crop of what moves in it.

    Two random crops would have little in common but the patient and the lamp.
    """
    encoder = model.encoder
    if attention is not None:
        attention = resize(attention[:, None], student.patches.shape[1:3])[:, 0]
    positions = salient_crops(frames, attention, config.data.view_size).positions()
    crops = sample_at(frames.crop_sources, positions)
    if heads.places is None:
        return content_terms(model, torch.cat([student.cls, encoder.cls(crops, drop_path)]))
    crop = encoder.finish(encoder.embed(crops), drop_path)
    centres = F.avg_pool2d(positions, encoder.patch_size)
    places = (centres + 0.5) / encoder.patch_size - 0.5
    terms = {"dense": place_loss(heads.places(crop.patches), heads.places(student.patches), places)}
    if config.loss.content:
        terms |= content_terms(model, torch.cat([student.cls, crop.cls]))
    return terms
