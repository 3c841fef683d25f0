"""What MedOS's heads are given, and what they answer."""

from dataclasses import dataclass

from torch import Tensor

from medosjepa.mcjepa.frame_features import FrameFeatures
from medosjepa.medos.memory import Recall


@dataclass(frozen=True)
class Observation:
    """All that the heads may see at time t. NaN marks what is absent."""

    present: FrameFeatures
    recall: Recall
    time: Tensor  # (B,), seconds since the operation began
    vitals: Tensor  # (B, vitals), in their own units
    robot: Tensor  # (B, tools * TOOL_STATE)
    context: Tensor  # (B, context), a column for a number and one-hot columns for a category
    moves: Tensor  # (B, tools * MOVEMENT), the robot's movement since the previous sample


@dataclass(frozen=True)
class MedOSOutput:
    """The predictions of every head. A head that was never trained gives None."""

    step_logits: Tensor | None = None  # (B, steps), of the surgical step or phase
    action_logits: Tensor | None = None  # (B, actions)
    risk_score: Tensor | None = None  # (B, 1), from 0 to 1
    robot_waypoints: Tensor | None = None  # (B, 3, 6), mm and radians
    heatmap: Tensor | None = None  # (B, 1, h, w), from 0 to 1
    # (B, 1, h, w), from 0 to 1. It stands in for the heatmap of a model that had no box labels.
    salience: Tensor | None = None
