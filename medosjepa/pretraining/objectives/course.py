"""The course of an operation as a free label: which frame is first, and how far the surgery is.

The first is temporal order verification (Misra, Zitnick and Hebert, ECCV 2016), and the second
follows RSDNet's progress (Twinanda et al., IEEE TMI 2019). Both are linear in the CLS token.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medosjepa.compute.ops import masked_mean
from medosjepa.pretraining.data.shuffle_buffer import Moments

MIN_SECONDS_APART = 60  # of two frames whose order is asked. Nearer ones show the same step
_STAGES = 10  # equal shares of an operation


class CourseHead(nn.Linear):
    """From a CLS token to a score that grows with time, and then the logits of the stages."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 1 + _STAGES)


def course_terms(head: CourseHead, cls_tokens: Tensor, moments: Moments) -> dict[str, Tensor]:
    """The scalars `order` and `progress`, for the (N, width) CLS tokens of frames at `moments`.

    Both are cross-entropies, and 0 if no frame of the batch can teach them.
    """
    outputs = head(cls_tokens).float()
    lateness, stage_logits = outputs[:, 0], outputs[:, 1:]

    later_by = moments.seconds[:, None] - moments.seconds
    is_asked = moments.share_a_timeline() & (later_by >= MIN_SECONDS_APART)
    order = masked_mean(F.softplus(lateness - lateness[:, None]), is_asked.float())

    # Surgeons differ in pace, so the target spreads over the neighbouring stages.
    centres = (torch.arange(_STAGES, device=outputs.device) + 0.5) / _STAGES
    stages = (-((moments.progress[:, None] - centres) * _STAGES).square() / 2).softmax(1)
    errors = F.cross_entropy(stage_logits, stages, reduction="none")
    return {"order": order, "progress": masked_mean(errors, (moments.progress >= 0).float())}
