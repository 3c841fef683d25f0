"""Learning from a frozen ViT: the starting model of `--init`, or the one that `--teacher` names.

The student's patches keep the start's similarities to each other, or match a `--teacher`'s tokens.
Its CLS token learns the teacher's tokens of the salient patches, so that one vector, from a plain
ViT, describes the instruments.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from medosjepa.compute.devices import uses_bfloat16
from medosjepa.compute.ops import masked_mean, resize
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.encoder import SharedEncoder, Tokens
from medosjepa.mcjepa.salience import SalienceHead, salience_attention
from medosjepa.pretraining.data.content_frames import Teach
from medosjepa.pretraining.data.views import Taught

# The weights of the whole scene in the focus target, since phases also depend on the anatomy: of
# the starting model's CLS token, and of the mean of a `--teacher`'s patches.
_CLS_WEIGHT = 0.5
_MEAN_WEIGHT = 0.3
_SALIENT_SHARE = 0.8  # of `distil`'s weight. A small student cannot learn every token
_MIN_VARIANCE = 1e-3  # of a component. Footage that hardly changes has fewer than are kept


class WhitenedTargets(nn.Module):
    """What a student needs, in training alone, to learn from a ViT that it did not begin as.

    The student learns the teacher's leading principal components, each scaled to unit variance. In
    the raw tokens a few directions, which say little of the instruments, have most of the variance.
    """

    mean: Tensor  # (teacher's width,)
    whitening: Tensor  # (teacher's width, components)

    def __init__(self, student_width: int, width: int) -> None:
        super().__init__()
        components = min(student_width // 2, width)
        self.cls = nn.Linear(student_width, components)
        self.patches = nn.Linear(student_width, components)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("whitening", torch.eye(width, components))

    @torch.no_grad()
    def fit(self, batches: Iterable[Tokens], salience: SalienceHead) -> None:
        """Find the components in batches of the teacher's tokens.

        Half of a frame's weight lies on its salient patches, if the teacher's head knows them.
        """
        salience.eval()
        rows, weights = [], []
        for tokens in batches:
            attention = salience_attention(salience(tokens.patches))
            rows.append(tokens.patches.flatten(0, 2).cpu())
            weights.append((attention + attention.mean()).flatten().cpu())
        salience.train()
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


def teaching(
    teacher: SharedEncoder | None, device: torch.device, config: PretrainConfig
) -> Teach | None:
    """The function that gives `teacher`'s tokens. It moves that ViT to `device`."""
    if teacher is None:
        return None
    encoder = teacher.to(device)
    bfloat16 = uses_bfloat16(device, config.precision)

    @torch.no_grad()
    def teach(frames: Tensor) -> Tokens:
        images = resize(frames.to(device) / 255, [config.frame_size] * 2)
        with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
            return encoder.finish(encoder.embed(images))

    return teach


def start_terms(
    student: Tokens, start: Taught, attention: Tensor | None, hidden: Tensor | None
) -> dict[str, Tensor]:
    """The scalars `focus`, on the CLS token, and `gram`, on the patch tokens, for `--init`.

    `focus` is a squared error, as a fraction of the mean square of the start's patch tokens. `gram`
    is that of the cosines between a frame's patches: DINOv3's Gram anchoring (Simeoni et al.,
    arXiv:2508.10104, 2025). It keeps what belongs together, and leaves the tokens free to learn.

    Args:
        attention: on the start's grid, and it sums to 1 in each frame. With None, the CLS token's
            target is the start's CLS token.
        hidden: (N, h, w), 1 on the patches that the student could not see.
    """
    target = start.cls
    if attention is not None:
        salient = (start.patches * attention[..., None]).sum((1, 2))
        # The mean patch is mostly the patient and the lamp, which the salient ones share.
        target = salient - start.patches.mean((1, 2)) + _CLS_WEIGHT * start.cls
    scale = start.patches.square().mean((1, 2, 3))
    grid = student.patches.shape[1:3]
    counts = resize(start.seen[:, None], grid)[:, 0]
    if hidden is not None:
        counts = counts * (1 - hidden)
    counts = counts.flatten(1)
    errors = (_cosines(student.patches) - _cosines(_on_grid(start.patches, grid))).square()
    return {
        "focus": ((student.cls - target).square().mean(1) / scale).mean(),
        "gram": masked_mean(errors, counts[:, :, None] * counts[:, None]),
    }


def _on_grid(patches: Tensor, grid: torch.Size) -> Tensor:
    return resize(patches.permute(0, 3, 1, 2), grid).permute(0, 2, 3, 1)


def _cosines(patches: Tensor) -> Tensor:
    """(N, h * w, h * w), between the (N, h, w, width) tokens of each frame."""
    tokens = patches.flatten(1, 2)
    products = (tokens @ tokens.mT).float()
    scales = (products.diagonal(dim1=1, dim2=2) + 1e-12).rsqrt()
    return products * (scales[:, :, None] * scales[:, None])


def teacher_terms(
    student: Tokens, taught: Taught, heads: WhitenedTargets, attention: Tensor | None
) -> dict[str, Tensor]:
    """`focus` and `distil` for `--teacher`: squared errors from its whitened tokens.

    Args:
        attention: on the teacher's grid, and it sums to 1 in each frame. With None, all patches
            are alike.
    """
    patches = taught.patches
    if attention is None:
        attention = torch.full_like(taught.seen, 1 / taught.seen[0].numel())
    grid = student.patches.shape[1:3]
    on_grid = heads.whitened(_on_grid(patches, grid))
    salient = heads.whitened((patches * attention[..., None]).sum((1, 2)))
    target = salient - (1 - _MEAN_WEIGHT) * on_grid.mean((1, 2))
    errors = (heads.patches(student.patches).float() - on_grid).square().mean(3)
    relative_attention = resize(attention[:, None], grid)[:, 0] * attention[0].numel()
    weights = 1 - _SALIENT_SHARE + _SALIENT_SHARE * relative_attention
    return {
        "focus": (heads.cls(student.cls).float() - target).square().mean(),
        "distil": (errors * weights).mean(),
    }
