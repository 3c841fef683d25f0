"""The MC-JEPA loss (Bardes, Ponce and LeCun, arXiv 2023): motion and content, weighted."""

import torch
from torch import Tensor

from medosjepa.core.settings.losses import TERMS, LossConfig
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.pretraining.adaptation import Adaptation
from medosjepa.pretraining.data.batches import PretrainBatch
from medosjepa.pretraining.objectives.content import content_terms, whole_frame_terms
from medosjepa.pretraining.objectives.motion import motion_terms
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
        adaptation: if given, it freezes or unfreezes the ViT, and has the averaged model.

    Returns:
        Every scalar term, unweighted, and their weighted sum as `loss`.
    """
    terms: dict[str, Tensor] = {}
    if adaptation:
        adaptation.begin_step(progress)
    if batch.motion is not None:
        terms |= motion_terms(model, batch.motion, config, progress)
    if batch.views is not None:
        drop_path = None if batch.drop_path is None else torch.cat(batch.drop_path.unbind(1))
        terms |= content_terms(model, model.encoder.cls(batch.views, drop_path))
    if batch.frames is not None:
        average = adaptation.average.model.encoder if adaptation else None
        terms |= whole_frame_terms(model, batch.frames, batch.drop_path, config, average)
    return {"loss": weighted_loss(terms, config.loss), **terms}


def weighted_loss(terms: dict[str, Tensor], weights: LossConfig) -> Tensor:
    """The sum of the terms, each with the weight that `TERMS` gives it."""
    weighted = [weight(weights) * terms[name] for name in terms if (weight := TERMS[name].weight)]
    return torch.stack(weighted).sum()


def phase_of(config: PretrainConfig, progress: float) -> tuple[bool, bool]:
    """Whether occlusions are masked, and whether the ViT is unfrozen.

    The loss depends on `progress` in no other way, so steps of one phase can share a CUDA graph.
    """
    return progress >= config.loss.occlusion_start, progress >= config.adapt.frozen_share


def branches_of(model: MCJEPA, config: PretrainConfig) -> Branches[PretrainBatch] | None:
    """Motion and content as two branches for a CPU's threads, or None if that does not apply."""
    has_both = config.loss.flow and config.has_content_batch
    if not has_both or config.model.width > _MAX_TWO_STREAM_WIDTH:
        return None
    return Branches(
        split=lambda batch: (PretrainBatch(batch.motion), batch._replace(motion=None)),
        isolated=model.refiner,
    )
