"""The network of MedOS (paper, 2.2 and 2.3), built from the modules that it is handed.

`Network.head_outputs` is the main path: feature fusion feeds System 1, which the heads read.
The world model works on a belief state of its own. The step chain and System 2 follow the heads'
answers over time, in a `Course`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from medosjepa.core.constants import MAX_OPERATION_SECONDS, MOVEMENT, TOOL_STATE, WAYPOINT_SECONDS
from medosjepa.core.errors import UserError
from medosjepa.core.settings.medos import MedOSConfig
from medosjepa.mcjepa.frame_features import (
    MOTION_FEATURES,
    OWN_MOTION,
    FrameFeatures,
    appearance_of,
    grid_places,
    motion_of,
    split_patches,
)
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.medos.answers import Answers
from medosjepa.medos.calibration import DIRECT_SHARES, Calibration
from medosjepa.medos.course.learned import Anticipation, Course, LearnedCourse
from medosjepa.medos.course.step_chain import ChainFilter, ChainInference, StepChain
from medosjepa.medos.course.system2 import System2
from medosjepa.medos.heads import (
    HeatmapHead,
    KernelFeatures,
    Readout,
    heatmap_peaks,
    instrument_of,
    recognised_width,
    triplet_probs,
)
from medosjepa.medos.layers import Standardise
from medosjepa.medos.memory import Memory, Recall
from medosjepa.medos.system1 import System1
from medosjepa.medos.world_model import BeliefState, WorldModel

# The factor on vitals and signals in the direct read-outs. Under one L2 penalty, their few
# columns would otherwise count for little beside the image's hundreds.
EMPHASIS = 3.0
_SECONDS_WITHOUT_STEPS = 60.0  # it stands in for a typical step's duration
_SALIENCE_GAIN = 2.0  # an instrument's salience peaks at about 0.4


@dataclass(frozen=True)
class Parts:
    """The modules of a network. One is None if it is ablated, or if there were no labels for it."""

    memory: Callable[[torch.device], Memory]  # it makes the empty memory of one video
    fusion: nn.Module
    system1: System1
    system2: System2 | None
    clock: Standardise | None  # of the time, for the risk's linear read-out
    kernel: KernelFeatures | None  # of the CLS token, for the step's linear read-out
    readouts: dict[str, Readout]  # of "step", "action", "risk" and "waypoints"
    heatmap: HeatmapHead | None
    belief: BeliefState | None
    world: WorldModel | None
    step_chain: StepChain | None  # it filters the step over time
    anticipation: Anticipation | None


class Inputs(NamedTuple):
    """What B samples have besides their pictures. NaN marks what is absent."""

    vitals: Tensor  # (B, vitals), in their own units
    robot: Tensor  # (B, tools * TOOL_STATE)
    context: Tensor  # (B, context), a column for a number and one-hot columns for a category
    signals: Tensor  # (B, signals), likewise
    moves: Tensor  # (B, tools * MOVEMENT), the robot's movement since the previous sample


@dataclass(frozen=True)
class Observation:
    """All that the heads may see at time t."""

    present: FrameFeatures
    recall: Recall
    time: Tensor  # (B,), seconds since the operation began, or NaN
    inputs: Inputs


@dataclass(frozen=True)
class HeadOutputs:
    """The heads' raw outputs, which the loss reads. `Network.answers` makes predictions of them."""

    # (2, B, outputs) by head: the deep and the direct path's logits, or standardised waypoints.
    readouts: dict[str, Tensor]
    systems: Tensor  # (B, d1), the state that the deep paths read
    observed: Tensor  # these two are as in `Answers`
    switches: Tensor
    heatmap: Tensor | None = None  # (B, 1, h, w), logits, if all patch tokens were given
    salience: Tensor | None = None  # (B, 1, h, w), the backbone's
    state: Tensor | None = None  # (B, state_width), the belief state D_t
    world_action: Tensor | None = None  # (B, actions), the action that led to that state


def input_widths(config: MedOSConfig) -> dict[str, int]:
    """The number of columns of each input."""
    vocabulary = config.vocabulary
    return {
        "picture": 2 * config.backbone.width + MOTION_FEATURES,
        "vitals": len(vocabulary.vitals),
        "robot": vocabulary.tools * TOOL_STATE,
        "context": sum(vocabulary.context_widths),
        "signals": sum(vocabulary.signal_widths),
    }


def observed_width(config: MedOSConfig) -> int:
    """The number of columns of `Answers.observed`."""
    widths = input_widths(config)
    sees_picture = "picture" not in config.vocabulary.without
    motion = MOTION_FEATURES + OWN_MOTION if sees_picture else 0
    moves = config.vocabulary.tools * MOVEMENT
    return widths["vitals"] + widths["context"] + widths["signals"] + moves + motion


class Network(nn.Module):
    """A backbone and MedOS's parts. It keeps no state of a video: `Operation` does."""

    instruments: Tensor | None
    inference = ChainInference
    tells_stills_apart = True  # whether a single picture's fused features depend on that picture

    def __init__(self, config: MedOSConfig, backbone: MCJEPA, parts: Parts) -> None:
        super().__init__()
        self.config = config
        self.recognised = recognised_width(config.vocabulary)
        self.register_buffer("instruments", instrument_of(config.vocabulary), persistent=False)
        self._new_memory = parts.memory
        # Weights files use the names of these attributes.
        self.backbone = backbone
        widths = input_widths(config)
        if not widths["signals"]:  # older weights have no scale for them
            del widths["signals"]
        self.scales = nn.ModuleDict({name: Standardise(width) for name, width in widths.items()})
        self.fusion = parts.fusion
        self.system1 = parts.system1
        self.system2 = parts.system2
        self.readouts = nn.ModuleDict(parts.readouts)
        self.waypoint_scale = Standardise(6 * len(WAYPOINT_SECONDS))
        self.step_chain = parts.step_chain
        self.heatmap = parts.heatmap
        self.belief = parts.belief
        self.world = parts.world
        self.anticipation = parts.anticipation
        self.clock = parts.clock
        self.kernel = parts.kernel
        self.calibration = Calibration()

    @property
    def device(self) -> torch.device:
        return self.waypoint_scale.mean.device

    @property
    def shows_salience(self) -> bool:
        """Whether salience stands in for the heatmap, as it does without box labels."""
        sees_picture = "picture" not in self.config.vocabulary.without
        return self.config.backbone.salience and sees_picture and self.heatmap is None

    @property
    def shows_surprise(self) -> bool:
        """Whether the world model's error is among the answers."""
        return self.world is not None

    def checked_start(self, starts_at: float | None) -> float | None:
        """The seconds of the operation before a video's time 0 that the model assumes, if any."""
        if isinstance(starts_at, str):
            raise UserError(f"The start, '{starts_at}', must be a number of seconds.")
        if starts_at is not None and not 0 <= starts_at <= MAX_OPERATION_SECONDS:
            raise UserError(f"The start, {starts_at:g} s, must be from 0 to 48 hours.")
        return starts_at

    def new_memory(self) -> Memory:
        """The memory of a video that has not yet begun."""
        return self._new_memory(self.device)

    def new_course(self, start: Tensor) -> Course:
        """The course of a video whose time 0 lies `start` seconds into its operation, or NaN."""
        step_filter = self.new_step_filter(start) if self.step_chain else None
        parts = (step_filter, self.anticipation, self.system2)
        return LearnedCourse(self.config.vocabulary, self.calibration, *parts, start)

    def new_step_filter(self, start: Tensor) -> ChainFilter:
        """The step filter of such a video. The model must have a step chain."""
        chain = self.chain_inference(self.calibration["step_memory"])
        return ChainFilter(chain, self.calibration, start)

    def chain_inference(self, step_memory: float) -> ChainInference:
        """Inference in the step chain, with this `step_memory` unless the settings fix one."""
        assert self.step_chain is not None
        heads = self.config.heads
        fixed = heads.step_memory if heads.system2 else 0.0
        return self.inference(self.step_chain, step_memory if fixed is None else fixed)

    def absent_inputs(self, count: int) -> Inputs:
        widths = input_widths(self.config) | {"moves": self.config.vocabulary.tools * MOVEMENT}
        shapes = ((count, widths[name]) for name in Inputs._fields)
        return Inputs(*(torch.full(shape, torch.nan, device=self.device) for shape in shapes))

    def scale(self, name: str) -> Standardise:
        """The standardisation of one of `input_widths`."""
        scale = self.scales[name]
        assert isinstance(scale, Standardise)
        return scale

    def direct_share(self, head: str) -> float:
        """The weight of this head's linear read-out in its blend with the deep one."""
        fixed = self.config.heads.direct_share
        return self.calibration[DIRECT_SHARES[head]] if fixed is None else fixed

    def fused(self, recall: Recall) -> Tensor:
        """The paper's z_fused (2.2): the present's motion and content in one vector, (B, d1)."""
        return self.fusion(self._fusion_input(recall)[:, :1])[:, 0]

    def state_of(self, features: FrameFeatures) -> Tensor:
        """The belief state D_t, (B, state_width), from features that are already computed."""
        if self.belief is None:
            raise ValueError("this model has no world model")
        cls = self._cls_of(self.scale("picture")(features.visual))
        if not self.config.vocabulary.tools:
            return self.belief(cls, *split_patches(features.patches)[:2])
        # A robot's tool must be placed exactly, which takes every patch.
        assert features.tokens is not None
        return self.belief(cls, features.tokens.flatten(1, 2), grid_places(features.tokens))

    def head_outputs(self, observation: Observation) -> HeadOutputs:
        """Run fusion, System 1, the world model and the heads."""
        present, given = observation.present, observation.inputs
        names = [name for name in Inputs._fields if name in self.scales]
        inputs = given._replace(**{n: self._standardised(n, getattr(given, n)) for n in names})
        observation = replace(observation, inputs=inputs)
        visual = (
            self._fusion_input(observation.recall) * observation.recall.ages.isfinite()[..., None]
        )
        systems = self._systems(visual, observation).float()
        direct = self._direct_inputs(visual, observation)
        readouts = {
            head: readout(systems[:, : readout.deep.in_features], direct[head])  # type: ignore[union-attr]
            for head, readout in self.readouts.items()
        }
        heatmap = salience = state = action = None
        if self.heatmap is not None and present.tokens is not None:
            heatmap = self.heatmap(present.tokens, systems)
        if self.shows_salience and present.salience is not None:
            salience = present.salience[:, None]
        if self.world is not None:
            state = self.state_of(present)
            action = self._world_action(observation, readouts.get("action"))
        observed = self._observed(present, given)
        switches = given.signals[:, self.config.vocabulary.switch_columns]
        return HeadOutputs(readouts, systems, observed, switches, heatmap, salience, state, action)

    def answers(self, outputs: HeadOutputs) -> Answers:
        """Each sample's own predictions, with the paths of each read-out blended."""
        blends = {
            head: torch.lerp(paths[0], paths[1], self.direct_share(head))
            for head, paths in outputs.readouts.items()
        }
        found = {"state": outputs.state, "world_action": outputs.world_action}
        found |= {"observed": outputs.observed, "switches": outputs.switches}
        if "step" in blends:
            found["step_evidence"] = blends["step"].log_softmax(1)
        if "action" in blends and self.config.vocabulary.action_groups:  # multi-label
            probs = blends["action"].sigmoid()
            probs = probs if self.instruments is None else triplet_probs(probs, self.instruments)
            logits = probs.logit(1e-7)
            found |= {"action_logits": logits, "action": logits.sigmoid()}
        elif "action" in blends:
            logits = blends["action"].log_softmax(1)
            found |= {"action_logits": logits, "action": logits.exp()}
        if "risk" in blends:
            found["risk"] = blends["risk"].sigmoid()[:, 0]
        if "waypoints" in blends:
            movement = blends["waypoints"] * self.waypoint_scale.deviation
            found["waypoints"] = movement.unflatten(1, (-1, 6))
        if outputs.heatmap is not None:
            heatmap = outputs.heatmap.sigmoid()
            found |= {"heatmap": heatmap[:, 0], "peak": heatmap_peaks(heatmap)}
        if outputs.salience is not None:
            found["salience"] = (_SALIENCE_GAIN * outputs.salience[:, 0]).clamp(0, 1)
            found["peak"] = heatmap_peaks(outputs.salience)
        return Answers(**found)

    def _systems(self, visual: Tensor, observation: Observation) -> Tensor:
        """The deep path is the paper's: fusion (2.2), and then System 1 (2.3)."""
        return self._fast_state(self.fusion(visual[:, 0]), observation)

    def _fast_state(self, fused: Tensor, observation: Observation) -> Tensor:
        """System 1's state (B, d1), from the present's fused features."""
        vitals, robot, context, signals, _ = observation.inputs
        return self.system1(fused, vitals, robot, torch.cat([context, signals], 1))

    def _observed(self, present: FrameFeatures, inputs: Inputs) -> Tensor:
        """What System 2 sees besides the heads' answers. Appearance would teach it the patients."""
        without = self.config.vocabulary.without
        parts = {"vitals": inputs.vitals, "context": inputs.context, "robot": inputs.moves}
        seen = [0 * values if name in without else values for name, values in parts.items()]
        seen.append(inputs.signals)
        if "picture" not in without:
            motion = torch.cat([motion_of(present.visual), present.own_motion], 1)
            seen.append(self._unless_ablated(motion))
        return torch.cat(seen, 1).detach()

    def _direct_inputs(self, visual: Tensor, observation: Observation) -> dict[str, Tensor]:
        """The input (B, features) of each linear read-out, which bypasses fusion and System 1.

        The step reads the CLS token as fusion does, so with relative appearance if that has it.
        """
        motion = motion_of(visual)
        earlier = [motion[:, slots].mean(1) for slots in observation.recall.motion_slots]
        inputs = observation.inputs
        others = inputs.robot, EMPHASIS * inputs.vitals, inputs.context, EMPHASIS * inputs.signals
        signals = torch.cat([motion[:, 0], *earlier, *others], 1)
        absolute_cls = self._cls_of(self._standardised("picture", observation.present.visual))
        absolute = torch.cat([absolute_cls, signals], 1)
        cls = self._cls_of(visual[:, 0])
        step = torch.cat([self.kernel(cls) if self.kernel else cls, signals], 1)
        own = self._own_direct_inputs(observation)
        found = {head: torch.cat([absolute, *own.get(head, ())], 1) for head in ("action", "risk")}
        return found | {"step": step, "waypoints": inputs.robot}

    def _own_direct_inputs(self, observation: Observation) -> dict[str, list[Tensor]]:
        """What only one head's linear read-out takes."""
        # An instrument that one frame hides or blurs is seen in the last few.
        means = self._standardised("picture", observation.recall.visual[:, 1:3])
        recent = [self._cls_of(mean) for mean in means.unbind(1)]
        # Adverse events are too few to teach System 2 when in an operation they happen.
        clock = [EMPHASIS * self.clock(observation.time[:, None])] if self.clock else []
        return {"action": recent, "risk": clock}

    def _world_action(self, observation: Observation, action_logits: Tensor | None) -> Tensor:
        """The action (B, actions) that led from the previous sample to the present."""
        if self.config.vocabulary.tools:
            return observation.inputs.moves
        own_motion = self._unless_ablated(observation.present.own_motion)
        if action_logits is None:
            return own_motion
        logits = action_logits[0, :, -self.recognised :].detach()
        is_multi_label = bool(self.config.vocabulary.action_groups)
        return torch.cat([own_motion, logits.sigmoid() if is_multi_label else logits.softmax(1)], 1)

    def _fusion_input(self, recall: Recall) -> Tensor:
        """Standardised features (B, K, features), with relative appearance if so trained."""
        standardised = self._standardised("picture", recall.visual)
        appearance = appearance_of(standardised)
        sees_picture = "picture" not in self.config.vocabulary.without
        if self.config.heads.relative_appearance and sees_picture:
            # A new patient, lamp or camera shifts all of a video's features, and would shift the
            # step with them.
            scale = self.scale("picture")
            trust = self._trust_in_mean(recall)
            mean = torch.lerp(appearance_of(scale.mean), recall.mean_appearance, trust)
            appearance = scale.of_difference(appearance_of(recall.visual) - mean[:, None])
        return torch.cat([appearance, self._unless_ablated(motion_of(standardised))], -1)

    def _trust_in_mean(self, recall: Recall) -> Tensor:
        """How much of the video's mean so far is taken off, (B, 1) from 0 to 1.

        Until a step or two have passed, that mean shows the step more than the patient. So a single
        picture is judged as it is.
        """
        seen = 2 * recall.mean_age[:, None]
        typical = self.step_chain.typical_seconds if self.step_chain else _SECONDS_WITHOUT_STEPS
        return seen**2 / (seen**2 + (typical / 2) ** 2)

    def _cls_of(self, visual: Tensor) -> Tensor:
        """The CLS token's columns (..., width) of `FrameFeatures.visual`."""
        return visual[..., : self.config.backbone.width]

    def _unless_ablated(self, motion: Tensor) -> Tensor:
        """Motion features, or zeros with `heads.motion=false`."""
        return motion if self.config.heads.motion else torch.zeros_like(motion)

    def _standardised(self, name: str, values: Tensor) -> Tensor:
        """One input, standardised. It is zero if the model was trained without that input."""
        standardised = self.scale(name)(values)
        # The product keeps a trained backbone in the autograd graph.
        return 0 * standardised if name in self.config.vocabulary.without else standardised
