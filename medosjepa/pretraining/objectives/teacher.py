"""Learning from a frozen ViT: the starting model of `--init`, or the one that `--teacher` names.

The student's patch tokens match the teacher's. Its CLS token learns the teacher's tokens of the
salient patches, so that one vector, from a plain ViT, describes the instruments.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from medosjepa.compute.devices import uses_bfloat16
from medosjepa.compute.ops import resize
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.encoder import Hidden, SharedEncoder, Tokens
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.mcjepa.salience import SalienceHead, salience_attention
from medosjepa.pretraining.data.content_frames import Teach

TEACHER_HEADS = "teacher_heads"  # the name of a student's `TeacherHeads`
# The weights of the whole scene in the focus target, since phases also depend on the anatomy: of
# the starting model's CLS token, and of the mean of a `--teacher`'s patches.
_CLS_WEIGHT = 0.5
_MEAN_WEIGHT = 0.3
_SALIENT_SHARE = 0.8  # of `distil`'s weight. A small student cannot learn every token
_MIN_VARIANCE = 1e-3  # of a component. Footage that hardly changes has fewer than are kept


@dataclass(frozen=True)
class StartingViT:
    """A frozen copy of the ViT that a run began with."""

    encoder: SharedEncoder
    shared_blocks: int  # how many first blocks never train, and so need to run only once

    @torch.no_grad()
    def tokens(self, images: Tensor, shared: Hidden) -> Tokens:
        """Its tokens of `images`. With shared blocks it goes on from the student's."""
        return self.encoder.finish(shared if self.shared_blocks else self.encoder.embed(images))


class TeacherHeads(nn.Module):
    """What a student needs, in training alone, to learn from a ViT that it did not begin as.

    The student learns the teacher's leading principal components, each scaled to unit variance. In
    the raw tokens a few directions, which say little of the instruments, have most of the variance.
    """

    mean: Tensor  # (teacher's width,)
    whitening: Tensor  # (teacher's width, components)

    def __init__(self, student_width: int, teacher: MCJEPA) -> None:
        super().__init__()
        width = teacher.config.width
        components = min(student_width // 2, width)
        self.cls = nn.Linear(student_width, components)
        self.patches = nn.Linear(student_width, components)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("whitening", torch.eye(width, components))
        # The teacher's tokens show the instruments long before the student's do.
        self.salience = SalienceHead(width)
        if teacher.config.salience:
            self.salience.load_state_dict(teacher.salience_head.state_dict())

    @torch.no_grad()
    def fit_whitening(self, batches: Iterable[Tensor]) -> None:
        """Find the components in batches of the teacher's (B, width, h, w) tokens.

        Half of a frame's weight lies on its salient patches, if the teacher knows them.
        """
        self.salience.eval()
        rows, weights = [], []
        for tokens in batches:
            patches = tokens.float().permute(0, 2, 3, 1)
            attention = salience_attention(self.salience(patches))
            rows.append(patches.flatten(0, 2).cpu())
            weights.append((attention + attention.mean()).flatten().cpu())
        self.salience.train()
        all_rows = torch.cat(rows)
        covariance = torch.cov(all_rows.T, aweights=torch.cat(weights))
        components = self.whitening.shape[1]
        variances, axes = (each[..., -components:] for each in torch.linalg.eigh(covariance))
        # An axis's sign is arbitrary, and every rank must choose the same.
        axes = axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
        self.mean.copy_(all_rows.mean(0))
        self.whitening.copy_(axes * variances.clamp(min=_MIN_VARIANCE).rsqrt())

    def whitened(self, tokens: Tensor) -> Tensor:
        """The (..., components) of the teacher's (..., width) tokens, in float32."""
        with torch.autocast(tokens.device.type, enabled=False):
            return (tokens.float() - self.mean) @ self.whitening


def teaching(teacher: MCJEPA | None, device: torch.device, config: PretrainConfig) -> Teach | None:
    """The function that gives `teacher`'s patch tokens. It moves that ViT to `device`."""
    if teacher is None:
        return None
    encoder = teacher.encoder.to(device)
    bfloat16 = uses_bfloat16(device, config.precision)

    @torch.no_grad()
    def teach(frames: Tensor) -> Tensor:
        images = resize(frames.to(device) / 255, [config.frame_size] * 2)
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
    """The same two terms for `--teacher`, on its whitened tokens.

    Args:
        taught: (N, width, h, w), the teacher's patch tokens.
        attention: (N, h, w), which sums to 1 in each frame. With None, all patches are alike.
    """
    if attention is None:
        attention = torch.full_like(taught[:, 0], 1 / taught.shape[2:].numel())
    grid = student.patches.shape[1:3]
    on_grid = heads.whitened(resize(taught, grid).permute(0, 2, 3, 1))
    salient = heads.whitened((taught.flatten(2) @ attention.flatten(1)[..., None])[..., 0])
    target = salient - (1 - _MEAN_WEIGHT) * on_grid.mean((1, 2))
    errors = (heads.patches(student.patches).float() - on_grid).square().mean(3)
    relative_attention = resize(attention[:, None], grid)[:, 0] * attention[0].numel()
    weights = 1 - _SALIENT_SHARE + _SALIENT_SHARE * relative_attention
    return {
        "focus": (heads.cls(student.cls).float() - target).square().mean(),
        "distil": (errors * weights).mean(),
    }
