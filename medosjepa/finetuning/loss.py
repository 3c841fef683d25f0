"""The supervised loss of MedOS: a term for each head, and the world model's terms.

A sample that lacks a head's label is masked out of that head's term. A read-out gives two
predictions, a deep and a linear ("direct") one, and each has its own loss.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from medosjepa.compute.ops import masked_mean
from medosjepa.finetuning.data.training_set import TrainingSet
from medosjepa.mcjepa.vicreg import variance_covariance_losses
from medosjepa.medos.heads import instrument_count
from medosjepa.medos.model import MedOS

_LABEL_SMOOTHING = 0.1  # in the deep action read-out's cross-entropy; the linear one has none
_ROTATION_WEIGHT = 0.25  # of a waypoint's rotation error beside its position's, both standardised
_WAYPOINT_WEIGHT = 3  # beside the label losses
_PREDICTION_WEIGHT = 4  # of the world model's L_pred
_STATE_CHANGE_GAIN = 4  # on a change of state, before the action is read back from it


def with_instruments(medos: MedOS, actions: Tensor) -> Tensor:
    """The action head's targets, (B, triplets + instruments), from the labels (B, triplets).

    A triplet is predicted given its instrument, so its target is NaN where that is absent. Labels
    that are not triplets are returned as they are.
    """
    if medos.instruments is None:
        return actions
    num_instruments = instrument_count(medos.config.vocabulary)
    uses = medos.instruments[:, None] == torch.arange(num_instruments, device=actions.device)
    instruments = (actions[..., None] * uses).amax(1)
    triplets = actions.masked_fill(instruments[:, medos.instruments] == 0, torch.nan)
    return torch.cat([triplets, instruments], 1)


def _class_loss(logits: Tensor, classes: Tensor, smoothing: float) -> Tensor:
    """Cross-entropy of each path (paths, B, C), against classes (B,) that are >= 0 if known.

    Args:
        smoothing: the label smoothing of the first path, the deep one.
    """
    targets = classes.clamp_min(0)
    deep, *others = logits
    errors = [F.cross_entropy(deep, targets, reduction="none", label_smoothing=smoothing)]
    errors += [F.cross_entropy(path, targets, reduction="none") for path in others]
    return masked_mean(torch.stack(errors).sum(0), (classes >= 0).float())


def _multilabel_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Binary cross-entropy of both read-outs (2, B, C), against labels (B, C) with NaN if unknown.

    It is summed over the classes, and averaged over the labelled samples.
    """
    targets = labels.nan_to_num().expand_as(logits)
    known = labels.isfinite()
    errors = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(0) * known
    return masked_mean(errors.sum(1), known.any(1).float())


def box_cover(boxes: Tensor, height: int, width: int) -> Tensor:
    """The heatmap's target: bounding boxes drawn on the patch grid.

    Args:
        boxes: (B, K, 4): left, top, width and height, as fractions of the image. NaN is padding.
        height: the grid's height in patches.
        width: its width in patches.

    Returns:
        (B, 1, height, width): the largest fraction of each patch that one box covers.
    """

    def cover_along_axis(start: Tensor, extent: Tensor, cells: int) -> Tensor:
        edges = torch.arange(cells, device=boxes.device)
        low = start[..., None] * cells
        high = (start + extent)[..., None] * cells
        return (high.minimum(edges + 1) - low.maximum(edges)).clamp_min(0)

    left, top, box_width, box_height = boxes.nan_to_num().unbind(2)
    vertical = cover_along_axis(top, box_height, height)
    horizontal = cover_along_axis(left, box_width, width)
    return (vertical[..., None] * horizontal[..., None, :]).amax(1, keepdim=True)


def heatmap_loss(logits: Tensor, boxes: Tensor) -> Tensor:
    """Binary cross-entropy of logits (B, 1, h, w) against the cover of boxes (B, K, 4)."""
    cover = box_cover(boxes, *logits.shape[-2:])
    errors = F.binary_cross_entropy_with_logits(logits, cover, reduction="none").mean((1, 2, 3))
    return masked_mean(errors, boxes.isfinite().flatten(1).any(1).float())


def _waypoint_loss(medos: MedOS, predicted: Tensor, truth: Tensor) -> Tensor:
    """The distance of both read-outs' standardised waypoints (2, B, 18) from the truth (B, 18)."""
    # The last three dimensions become the horizon, position or rotation, and the axis.
    offsets = (predicted - medos.waypoint_scale(truth)).unflatten(2, (-1, 2, 3))
    # The distances are not squared: the score is a mean distance, and movements have long tails.
    position, rotation = (offsets.square().sum(-1) + 1e-4).sqrt().sum(0).unbind(-1)
    known = truth[:, ::6].isfinite().float()  # one column for each horizon
    return _WAYPOINT_WEIGHT * masked_mean(position + _ROTATION_WEIGHT * rotation, known)


def label_terms(
    medos: MedOS, outputs: dict[str, Tensor], data: TrainingSet, rows: Tensor
) -> dict[str, Tensor]:
    """A loss term for each of `HeadOutputs.readouts`."""
    terms = {}
    if "step" in outputs:
        # No label smoothing: the step chain divides by the prior, which would inflate rare steps.
        terms["step_loss"] = _class_loss(outputs["step"], data.step[rows], 0.0)
    if "action" in outputs and data.action.is_floating_point():
        targets = with_instruments(medos, data.action[rows])
        terms["action_loss"] = _multilabel_loss(outputs["action"], targets)
    elif "action" in outputs:
        terms["action_loss"] = _class_loss(outputs["action"], data.action[rows], _LABEL_SMOOTHING)
    if "risk" in outputs:
        terms["risk_loss"] = _multilabel_loss(outputs["risk"], data.risk[rows, None])
    if "waypoints" in outputs:
        terms["waypoint_loss"] = _waypoint_loss(medos, outputs["waypoints"], data.waypoints[rows])
    return terms


def world_terms(
    medos: MedOS, state: Tensor, next_state: Tensor, moves: Tensor, shifts: Tensor
) -> dict[str, Tensor]:
    """The world model's terms: the paper's L_pred and L_repr, and an inverse-dynamics loss.

    Args:
        state: (B, state width), D_t.
        next_state: (B, state width), D_t+1.
        moves: (B, actions), the actions a_t; NaN where they are unknown.
        shifts: (B, state width), added to D_t and taken off the prediction again, so that the
            offset that a new video gives all its states causes no drift.
    """
    assert medos.world is not None
    known = moves[:, 0].isfinite().float()
    with torch.autocast(state.device.type, enabled=False):
        predicted_state = medos.world(state + shifts, moves) - shifts
        prediction_error = (predicted_state - next_state.detach()).square().mean(1)
        predicted_moves = medos.world.inverse(_STATE_CHANGE_GAIN * (next_state - state))
        inverse_error = (predicted_moves - medos.world.scale(moves)).square()
        # A change of state cannot show which action was recognised, only the movement.
        inverse_error = inverse_error[:, : moves.shape[1] - medos.recognised].mean(1)
    variance, covariance = variance_covariance_losses(state)
    return {
        "world_prediction": _PREDICTION_WEIGHT * masked_mean(prediction_error, known),
        "world_representation": variance + covariance / 25,  # VICReg's ratio of the two
        "inverse_dynamics": masked_mean(inverse_error, known),
    }
