"""The MC-JEPA loss (Bardes, Ponce and LeCun, arXiv 2023): motion and content, weighted."""

import torch
from torch import Tensor

from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.encoder import Encoding
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.pretraining.adaptation import Adaptation
from medosjepa.pretraining.data.batches import PretrainBatch
from medosjepa.pretraining.objectives.content import content_terms, whole_frame_terms
from medosjepa.pretraining.objectives.motion import motion_terms, weighted_flow_loss
from medosjepa.training.steps.cpu_streams import Branches

# A wider ViT's backward pass takes so much longer than the refiner's that two streams do not pay.
_MAX_TWO_STREAM_WIDTH = 192


def pretraining_losses(
    model: MCJEPA,
    batch: PretrainBatch,
    config: PretrainConfig,
    progress: float,
    adaptation: Adaptation | None = None,
) -> dict[str, Tensor]:
    """The pretraining loss of one batch.

    Args:
        progress: the fraction of the run that is done, from 0 to 1.
        adaptation: if given, it freezes or unfreezes the ViT, and may add `anchor` and a teacher.

    Returns:
        Every scalar term, unweighted, and their weighted sum as `loss`.
    """
    weights = config.loss
    terms: dict[str, Tensor] = {}
    weighted = []
    drifts: list[Tensor] = []
    if adaptation:
        adaptation.begin_step(progress)

    def encode(images: Tensor) -> Encoding:
        encoding = model.encoder(images)
        drift = adaptation.drift(images, encoding) if adaptation else None
        if drift is not None:
            drifts.append(drift)
        return encoding

    if batch.motion is not None:
        terms |= motion_terms(model, batch.motion, encode(batch.motion.images), config, progress)
        weighted.append(weights.flow * weighted_flow_loss(terms, weights))
    if batch.views is not None:
        if config.adapt.anchor:  # it needs the patch tokens too
            cls_tokens = encode(batch.views).cls
        else:
            drop_path = None if batch.drop_path is None else torch.cat(batch.drop_path.unbind(1))
            cls_tokens = model.encoder.cls(batch.views, drop_path)
        terms |= content_terms(model, cls_tokens)
    if batch.frames is not None:
        if config.adapt.anchor:
            encode(batch.frames.images)
        start = adaptation.teacher if adaptation else None
        terms |= whole_frame_terms(model, batch.frames, batch.drop_path, config, start)
    if drifts:
        terms["anchor"] = torch.stack(drifts).mean()
    content_weights = {
        "vicreg": weights.content,
        "salience": weights.salience,
        "focus": weights.focus,
        "distil": weights.distil,
        "anchor": config.adapt.anchor,
    }
    weighted += [weight * terms[name] for name, weight in content_weights.items() if name in terms]
    return {"loss": torch.stack(weighted).sum(), **terms}


def phase_of(config: PretrainConfig, progress: float) -> tuple[bool, bool]:
    """Whether occlusions are masked, and whether the ViT is unfrozen.

    The loss depends on `progress` in no other way, so steps of one phase can share a CUDA graph.
    """
    return progress >= config.loss.occlusion_start, progress >= config.adapt.frozen_share


def branches_of(model: MCJEPA, config: PretrainConfig) -> Branches[PretrainBatch] | None:
    """Motion and content as two branches for a CPU's threads, or None if that does not apply."""
    has_both = config.loss.flow and config.has_content_batch
    # The anchor is a mean over both branches, so with it their losses would not add up.
    if not has_both or config.adapt.anchor or config.model.width > _MAX_TWO_STREAM_WIDTH:
        return None
    return Branches(
        split=lambda batch: (PretrainBatch(batch.motion), batch._replace(motion=None)),
        isolated=model.refiner,
    )
