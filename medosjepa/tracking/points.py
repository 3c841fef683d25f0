"""What is known of each point, and how a key frame corrects it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from medosjepa.tracking.templates import Pose, align, contrasts, cut_templates
from medosjepa.tracking.tokens import TokenMap

_MAX_ERROR = 1.7  # of an alignment that is believed
_TOKEN_WEIGHT = 1.5  # of a cosine, against that error
# What it costs to leave the place where the flow has put a point: as an error, and as a cosine.
_JUMP_COST = 0.2
_FAR_COST = 0.25
_JUMP = 20  # pixels
_FLOW_SECONDS = 0.15  # over longer, the flow is trusted less
_MEMORY_RATE = 0.1  # at which the recent token follows, at each key frame
_MIN_COSINE = 0.45  # for it to follow at all
_SHAPE_KEPT = 0.7  # of a template's stretch, at each key frame


class Points(NamedTuple):
    """N points. Places are in pixels, and tokens have length 1."""

    places: Tensor  # (N, 2)
    shapes: Tensor  # (N, 2, 2), of their templates
    confidences: Tensor  # (N,)
    jumps: Tensor  # (N,), the largest correction of late
    templates: Tensor  # from the first frame
    first: Tensor  # (N, channels), their tokens there
    recent: Tensor  # (N, channels), a moving average of their tokens since
    biases: Tensor  # (N, 2), how far off the best match was in the first frame itself
    on_instrument: Tensor  # (N,), the probability that they began on one


def new_points(places: Tensor, levels: list[Tensor], tokens: TokenMap) -> Points:
    own = tokens.at(places)
    ones = torch.ones_like(places[:, 0])
    shapes = torch.diag_embed(torch.ones_like(places))
    biases = tokens.best_match(own, places, _FAR_COST) - places
    first = (cut_templates(levels, places), own, own, biases, tokens.on_instrument(places))
    return Points(places, shapes, ones, 0 * ones, *first)


def correct_points(
    points: Points, levels: list[Tensor], tokens: TokenMap, seconds: float
) -> Points:
    """The points in a key frame, to which the flow has carried them for these `seconds`."""
    trust = (_FLOW_SECONDS / max(seconds, _FLOW_SECONDS)) ** 0.5
    queries = (points.first + points.recent) / 2
    matched = tokens.best_match(queries, points.places, trust * _FAR_COST) - points.biases
    # Three guesses: the flow's, and the token's with the template as it was of late or at first.
    upright = torch.diag_embed(torch.ones_like(matched))
    guesses = Pose(
        torch.cat([points.places, matched, matched]),
        torch.cat([points.shapes, points.shapes, upright]),
    )
    aligned, errors = align(points.templates.repeat(3, 1, 1, 1), levels, guesses)
    fits = errors <= _MAX_ERROR
    places = torch.where(fits[:, None], aligned.places, guesses.places)
    shapes = torch.where(fits[:, None, None], aligned.shapes, guesses.shapes)
    seen = tokens.at(places)
    cosines = (seen * queries.repeat(3, 1)).sum(1)
    jumps = (places - points.places.repeat(3, 1)).norm(dim=1)
    costs = torch.where(fits, errors, _MAX_ERROR) - _TOKEN_WEIGHT * cosines
    costs = costs + trust * _JUMP_COST * (jumps / _JUMP).clamp(max=1)
    count = len(matched)
    best = count * costs.view(3, count).argmin(0) + torch.arange(count, device=costs.device)

    seen, jumps = (
        seen[best],
        torch.maximum(trust * jumps[best], 0.8 ** (1 / trust**2) * points.jumps),
    )
    rate = _MEMORY_RATE * (cosines[best, None] > _MIN_COSINE)
    has_left = (tokens.on_instrument(places[best]) - points.on_instrument).abs()
    turn, stretch, back = torch.linalg.svd(shapes[best])
    return points._replace(
        places=places[best],
        shapes=turn @ torch.diag_embed(stretch.clamp(0.5, 2) ** _SHAPE_KEPT) @ back,
        confidences=_confidences(points, errors[best], seen, jumps, has_left),
        jumps=jumps,
        recent=F.normalize(torch.lerp(points.recent, seen, rate), dim=1),
    )


def _confidences(
    points: Points, errors: Tensor, seen: Tensor, jumps: Tensor, has_left: Tensor
) -> Tensor:
    """A logistic model of being within 3% of the picture, fitted on real and generated clips.

    It doubts a template that fits no better than a blank, a token that has changed, and a point
    that has jumped, or has gone onto an instrument or off one. It leans to doubt, since a lost
    point that is called visible does more harm.
    """
    misfit = ((errors.nan_to_num(9) + 0.1) / (contrasts(points.templates) + 0.1)).log()
    cosines = (seen * points.first).sum(1)
    return (3 * cosines - 2.1 * misfit - 0.45 * jumps.log1p() - 3 * has_left - 1.2).sigmoid()
