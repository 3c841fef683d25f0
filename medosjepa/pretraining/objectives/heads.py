"""The heads that only pretraining's objectives use. Checkpoints keep them, and weights do not."""

from torch import nn

from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.mcjepa.salience import SalienceHead
from medosjepa.pretraining.objectives.course import CourseHead
from medosjepa.pretraining.objectives.patches import patch_mlp
from medosjepa.pretraining.objectives.teacher import WhitenedTargets

PRETEXT_HEADS = "pretext_heads"  # their name among the modules of the model that is trained


class PretextHeads(nn.Module):
    """Each head is None if the run has no term for it."""

    def __init__(self) -> None:
        super().__init__()
        self.whitened: WhitenedTargets | None = None
        self.teachers_salience: SalienceHead | None = None
        self.course: CourseHead | None = None
        self.hidden_patches: nn.Module | None = None
        self.places: nn.Module | None = None


def add_pretext_heads(
    model: MCJEPA, config: PretrainConfig, start: MCJEPA | None, teacher: MCJEPA | None
) -> None:
    """Give `model` the heads that its run's terms need.

    Args:
        start: the model that `--init` names, which teaches unless there is a `teacher`.
        teacher: the model that `--teacher` names.
    """
    width = config.model.width
    heads = PretextHeads()
    if teacher:
        heads.whitened = WhitenedTargets(width, teacher.config.width)
    if config.has_teacher:
        # The teacher's tokens show the instruments long before the student's do.
        heads.teachers_salience = SalienceHead(teacher.config.width if teacher else width)
        origin = teacher or start
        if origin and origin.config.salience:
            heads.teachers_salience.load_state_dict(origin.salience_head.state_dict())
    if config.learns_timelines:
        heads.course = CourseHead(width)
    if config.loss.jepa:
        heads.hidden_patches = patch_mlp(width, width)
    if config.loss.dense:
        heads.places = patch_mlp(width)
    model.add_module(PRETEXT_HEADS, heads)


def pretext_heads(model: MCJEPA) -> PretextHeads:
    return getattr(model, PRETEXT_HEADS, None) or PretextHeads()
