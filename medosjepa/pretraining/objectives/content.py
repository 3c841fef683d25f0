"""The content objective: VICReg between two views of each frame, and what guides those views."""

import torch
from torch import Tensor

from medosjepa.compute.ops import resize
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.mcjepa.salience import salience_attention
from medosjepa.mcjepa.vicreg import vicreg_losses
from medosjepa.pretraining.data.views import WholeFrames, salient_crops
from medosjepa.pretraining.objectives.salience import SalienceTarget, salience_loss, salience_target
from medosjepa.pretraining.objectives.teacher import (
    TEACHER_HEADS,
    StartingViT,
    start_terms,
    teacher_terms,
)


def content_terms(model: MCJEPA, cls_tokens: Tensor) -> dict[str, Tensor]:
    """VICReg on the projected CLS tokens.

    Args:
        cls_tokens: (2 N, width), for the first view of each of N frames, then the second.

    Returns:
        The scalars `invariance`, `variance` and `covariance`, and `vicreg`, their weighted sum.
    """
    first, second = cls_tokens.chunk(2)
    return vicreg_losses(model.content_head(first), model.content_head(second))


def whole_frame_terms(
    model: MCJEPA,
    frames: WholeFrames,
    drop_path: Tensor | None,
    config: PretrainConfig,
    start: StartingViT | None,
) -> dict[str, Tensor]:
    """Every term on the content batch: salience, a teacher's two, and VICReg's.

    VICReg asks a whole frame's CLS token to agree with that of a small crop of what moves in it.
    Two random crops would have little in common but the patient and the lamp.

    Args:
        drop_path: (N, 2, blocks, 2), the factors of the whole frame and of the crop.
        start: the teacher, unless `frames` come with a `--teacher`'s tokens.
    """
    encoder = model.encoder
    whole_drop, crop_drop = (None, None) if drop_path is None else drop_path.unbind(1)
    shared = encoder.advance(encoder.embed(frames.images), start.shared_blocks if start else 0)
    student = encoder.finish(shared, whole_drop)
    grid = student.patches.shape[1:3]
    heads = getattr(model, TEACHER_HEADS, None)

    terms = {}
    attention = None
    if config.learns_salience:
        target = salience_target(model, frames.pairs, frames.masks, grid[0])
        salience = own_salience = model.salience_head(student.patches)
        teachers_loss: Tensor | float = 0.0
        if heads and frames.taught is not None:
            # The teacher's head learns from motion, and the student's from its cleaner map.
            salience = heads.salience(frames.taught.permute(0, 2, 3, 1))
            teachers_loss = salience_loss(heads.salience, salience, target)
            target = SalienceTarget(salience.detach(), torch.ones_like(target.weights))
        terms["salience"] = salience_loss(model.salience_head, own_salience, target) + teachers_loss
        attention = salience_attention(salience)
    if heads and frames.taught is not None:
        terms |= teacher_terms(student, frames.taught, heads, attention)
    elif start:
        terms |= start_terms(student, start.tokens(frames.clean, shared), attention)
    if config.loss.content:
        if attention is not None:
            attention = resize(attention[:, None], grid)[:, 0]
        crops = salient_crops(frames, attention, config.data.view_size)
        terms |= content_terms(model, torch.cat([student.cls, encoder.cls(crops, crop_drop)]))
    return terms
