"""The architecture of a MedOS, and what it reads and predicts."""

from itertools import accumulate
from typing import Annotated, Literal

from pydantic import Field

from medosjepa.core.settings.config import Fraction, ModelConfig, Positive, Settings

Input = Literal["picture", "robot", "vitals", "context"]
Head = Literal["step", "action", "risk", "heatmap", "waypoints", "world"]
Forecast = Literal["next_step", "step_change", "remaining", "until"]
Width = Annotated[int, Field(ge=8, le=2048, multiple_of=4)]


class HeadsConfig(Settings):
    """The parts that MedOS adds to its backbone, and their sizes."""

    fast_width: Width = 128  # System 1's dimension; the paper's d1
    slow_width: Width = 64  # System 2's dimension; the paper's d2
    state_width: Annotated[int, Field(ge=2, le=2048)] = 16  # dimension of the belief state D_t
    world_width: Width = 64  # dimension of the world model's transformer
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.5  # in fusion and System 1
    # The weight of the linear read-outs in their blend with the deep ones. With None, held-out
    # videos decide it for each head.
    direct_share: Fraction | None = None
    # How much of its past belief the step filter keeps: 0 is no filter. None is decided likewise.
    step_memory: Fraction | None = None
    # Whether System 1 and the step head see appearance minus its mean over the video so far.
    # With None, fine-tuning decides from its training videos.
    relative_appearance: bool | None = None
    # Whether frames are resized as RGB, as a stream must, or else by the video's decoder.
    rgb_resize: bool = True
    # The rest are for ablations.
    motion: bool = True  # whether the heads see the flow
    memory: bool = True  # whether System 2 corrects the heads and the step chain
    system2: bool = True  # false is as `memory` false and `step_memory` 0
    world_model: bool = True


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
    signals: dict[str, tuple[str, ...]] = {}  # the same, for the columns of `--signals`
    switches: tuple[str, ...] = ()  # the signals that are 0 or 1
    tools: Annotated[int, Field(ge=0)] = 1  # robot tools whose poses are inputs
    without: tuple[Input, ...] = ()  # inputs that were hidden in training
    forecasts: tuple[Forecast, ...] = ()  # what is anticipated
    closing_steps: tuple[str, ...] = ()  # the class keys of the steps with which operations end

    @property
    def context_widths(self) -> list[int]:
        """The columns of each context variable: one for a number, or one for each category."""
        return [len(categories) or 1 for categories in self.context.values()]

    @property
    def signal_widths(self) -> list[int]:
        return [len(categories) or 1 for categories in self.signals.values()]

    @property
    def switch_columns(self) -> list[int]:
        """The switches' places among the signals' columns."""
        starts = dict(zip(self.signals, accumulate([0, *self.signal_widths]), strict=False))
        return [starts[name] for name in self.switches]

    @property
    def instruments(self) -> list[str]:
        """The names of the multi-label actions or, if those are triplets, of their instruments."""
        has_some = "action" in self.heads and "ap_i" in self.action_groups
        return self.group_names("ap_i") if has_some else []

    @property
    def anticipated(self) -> list[str]:
        """All whose start is forecast: the steps, the instruments and the switches."""
        steps = self.steps if "step" in self.heads else ()
        names: list[str] = []
        for name in (
            (*steps, *self.instruments, *self.switches) if "until" in self.forecasts else ()
        ):
            names.append(f"{name} ({len(names) + 1})" if name in names else name)
        return names

    def group_names(self, key: str) -> list[str]:
        """The names of one AP score's groups, which are all different.

        A triplet is called "instrument,verb,target", and its group takes the parts that `key` has
        letters for. Otherwise a group has the whole name of its first class.
        """
        groups = self.action_groups[key]
        firsts = [self.actions[groups.index(group)] for group in sorted(set(groups))]
        if any(name.count(",") != 2 for name in firsts):
            return firsts
        triplets = [dict(zip("ivt", name.split(","), strict=True)) for name in firsts]
        names = [
            ", ".join(parts[letter] for letter in key.removeprefix("ap_")) for parts in triplets
        ]
        return names if len(set(names)) == len(names) else firsts


class MedOSConfig(Settings):
    """The architecture of a MedOS, as stored with its weights."""

    backbone: ModelConfig = ModelConfig(projector_width=0)
    heads: HeadsConfig = HeadsConfig()
    vocabulary: Vocabulary = Vocabulary()
