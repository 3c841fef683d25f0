"""The architecture of a MedOS, and what it reads and predicts."""

from typing import Annotated, Literal

from pydantic import Field

from medosjepa.core.settings.config import Fraction, ModelConfig, Positive, Settings

Input = Literal["picture", "robot", "vitals", "context"]
Head = Literal["step", "action", "risk", "heatmap", "waypoints", "world"]
Forecast = Literal["next_step", "step_change", "remaining"]
Width = Annotated[int, Field(ge=8, le=2048, multiple_of=4)]


class HeadsConfig(Settings):
    """The parts that MedOS adds to its backbone, and their sizes."""

    fast_width: Width = 128  # System 1's dimension; the paper's d1
    slow_width: Width = 128  # System 2's dimension; the paper's d2
    slow_layers: Annotated[int, Field(ge=1, le=24)] = 1  # System 2's transformer layers
    state_width: Annotated[int, Field(ge=2, le=2048)] = 16  # dimension of the belief state D_t
    world_width: Width = 64  # dimension of the world model's transformer
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.5  # in fusion and both systems
    # The weight of the linear read-outs in their blend with the deep ones. With None, held-out
    # videos decide it for each head.
    direct_share: Fraction | None = None
    # How much of its past belief the step filter keeps: 0 is no filter. None is decided likewise.
    step_memory: Fraction | None = None
    # Whether the two systems and the step head see appearance minus its mean over the video so far.
    # With None, fine-tuning decides from its training videos.
    relative_appearance: bool | None = None
    # Whether frames are resized as RGB, as a stream must, or else by the video's decoder.
    rgb_resize: bool = True
    # The rest are for ablations.
    motion: bool = True  # whether the heads see the flow
    memory: bool = True  # whether they see earlier samples
    transformer: bool = True  # System 2's, which alone sees the clock
    system2: bool = True  # false is as `memory` and `transformer` false, and `step_memory` 0
    world_model: bool = True  # false also leaves the step chain out of the forecasts


class Vocabulary(Settings):
    """What a MedOS reads and predicts. The defaults describe one with every head."""

    heads: tuple[Head, ...] = ("step", "action", "risk", "heatmap", "waypoints", "world")
    sample_rate: Positive = 1.0  # Hz
    steps: tuple[str, ...] = ("first", "second")  # surgical steps, in the logits' order
    actions: tuple[str, ...] = ("hold", "move")  # in the logits' order
    # This is set only for multi-label actions. For each average-precision score, it gives the class
    # that each action counts towards: for `ap_i`, each triplet's instrument.
    action_groups: dict[str, tuple[int, ...]] = {}
    vitals: tuple[str, ...] = ("heart_rate",)
    context: dict[str, tuple[str, ...]] = {}  # each column's categories; empty if it is numeric
    tools: Annotated[int, Field(ge=0)] = 1  # robot tools whose poses are inputs
    without: tuple[Input, ...] = ()  # inputs that were hidden in training
    forecasts: tuple[Forecast, ...] = ()  # what is anticipated of the steps
    closing_steps: tuple[str, ...] = ()  # the class keys of the steps with which operations end

    @property
    def context_widths(self) -> list[int]:
        """The columns of each context variable: one for a number, or one for each category."""
        return [len(categories) or 1 for categories in self.context.values()]


class MedOSConfig(Settings):
    """The architecture of a MedOS, as stored with its weights."""

    backbone: ModelConfig = ModelConfig(projector_width=0)
    heads: HeadsConfig = HeadsConfig()
    vocabulary: Vocabulary = Vocabulary()
