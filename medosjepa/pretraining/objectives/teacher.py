"""Learning from a frozen ViT: the starting model of `--init`, or the one that `--teacher` names.

The student's patch tokens match the teacher's. Its CLS token learns the teacher's tokens of the
salient patches, so that one vector, from a plain ViT, describes the instruments.
"""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from medosjepa.compute.devices import uses_bfloat16
from medosjepa.compute.distributed import all_reduce_mean
from medosjepa.compute.ops import resize
from medosjepa.mcjepa.encoder import Hidden, SharedEncoder, Tokens
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.mcjepa.salience import SalienceHead
from medosjepa.pretraining.data.taught_frames import Teach

TEACHER_HEADS = "teacher_heads"  # the name of a student's `TeacherHeads`
# The weights of the whole scene in the focus target, since phases also depend on the anatomy: of
# the starting model's CLS token, and of the mean of a `--teacher`'s patches.
_CLS_WEIGHT = 0.5
_MEAN_WEIGHT = 0.3


@dataclass(frozen=True)
class StartingViT:
    """A frozen copy of the ViT that a run began with."""

    encoder: SharedEncoder
    shared_blocks: int  # how many first blocks never train, and so need to run only once

    @classmethod
    def of(cls, model: MCJEPA, frozen_blocks: int) -> "StartingViT":
        return cls(copy.deepcopy(model.encoder).requires_grad_(False), frozen_blocks)

    @torch.no_grad()
    def tokens(self, images: Tensor, shared: Hidden) -> Tokens:
        """Its tokens of `images`. With shared blocks it goes on from the student's."""
        return self.encoder.finish(shared if self.shared_blocks else self.encoder.embed(images))


class TeacherHeads(nn.Module):
    """What a student needs, in training alone, to learn from a ViT that it did not begin as."""

    def __init__(self, student_width: int, teacher: MCJEPA) -> None:
        super().__init__()
        width = teacher.config.width
        self.cls = nn.Linear(student_width, width)
        self.patches = nn.Linear(student_width, width)
        # The teacher's tokens show the instruments long before the student's do.
        self.salience = SalienceHead(width)
        if teacher.config.salience:
            self.salience.load_state_dict(teacher.salience_head.state_dict())


def teaching(teacher: MCJEPA | None, device: torch.device, precision: str) -> Teach | None:
    """The function that gives `teacher`'s patch tokens. It moves that ViT to `device`."""
    if teacher is None:
        return None
    encoder = teacher.encoder.to(device)
    bfloat16 = uses_bfloat16(device, precision)

    @torch.no_grad()
    def teach(images: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
            return encoder.finish(encoder.embed(images)).patches.permute(0, 3, 1, 2)

    return teach


def start_terms(student: Tokens, start: Tokens, attention: Tensor | None) -> dict[str, Tensor]:
    """The scalars `focus`, on the CLS token, and `distil`, on the patch tokens, for `--init`.

    Both are squared errors as a fraction of the mean square of the start's patch tokens.

    Args:
        attention: (N, h, w), which sums to 1 in each frame. With None, the CLS token's target is
            the start's CLS token.
    """
    target = start.cls
    if attention is not None:
        salient = (start.patches * attention[..., None]).sum((1, 2))
        # The mean patch is mostly the patient and the lamp, which the salient ones share.
        target = salient - start.patches.mean((1, 2)) + _CLS_WEIGHT * start.cls
    scale = start.patches.square().mean((1, 2, 3))
    return {
        "focus": ((student.cls - target).square().mean(1) / scale).mean(),
        "distil": ((student.patches - start.patches).square().mean((1, 2, 3)) / scale).mean(),
    }


def teacher_terms(
    student: Tokens, taught: Tensor, heads: TeacherHeads, attention: Tensor | None
) -> dict[str, Tensor]:
    """The same two terms for `--teacher`, as fractions of the variance of its tokens.

    A small student cannot learn every token, so the salient ones get half of `distil`'s weight.

    Args:
        taught: (N, width, h, w), the teacher's patch tokens.
        attention: (N, h, w), which sums to 1 in each frame. With None, all patches are alike.
    """
    if attention is None:
        attention = torch.full_like(taught[:, 0], 1 / taught.shape[2:].numel())
    grid = student.patches.shape[1:3]
    on_grid = resize(taught, grid).permute(0, 2, 3, 1)
    mean = all_reduce_mean(on_grid.mean((0, 1, 2)))
    on_grid = on_grid - mean
    deviation = (all_reduce_mean(on_grid.square().mean()) + 1e-8).sqrt()
    salient = (taught.flatten(2) @ attention.flatten(1)[..., None])[..., 0].float() - mean
    target = salient - (1 - _MEAN_WEIGHT) * on_grid.mean((1, 2))
    errors = (heads.patches(student.patches).float() - on_grid / deviation).square().mean(3)
    weights = (1 + resize(attention[:, None], grid)[:, 0] * attention[0].numel()) / 2
    return {
        "focus": (heads.cls(student.cls).float() - target / deviation).square().mean(),
        "distil": (errors * weights).mean(),
    }
