"""The network of MedOS (paper, 2.2 and 2.3), built from the modules that it is handed.

`Network.head_outputs` is the main path: feature fusion feeds System 1, which feeds System 2, and
the heads read both. The world model works on a belief state of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from medosjepa.core.constants import MOVEMENT, TOOL_STATE, WAYPOINT_SECONDS
from medosjepa.core.errors import UserError
from medosjepa.core.settings.medos import MedOSConfig
from medosjepa.mcjepa.frame_features import (
    MOTION_FEATURES,
    FrameFeatures,
    appearance_of,
    grid_places,
    motion_of,
    split_patches,
)
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.medos.answers import Answers
from medosjepa.medos.calibration import DIRECT_SHARES, Calibration
from medosjepa.medos.heads import (
    ForecastHead,
    HeatmapHead,
    Readout,
    blend_paths,
    heatmap_peaks,
    instrument_of,
    recognised_width,
    triplet_probs,
)
from medosjepa.medos.layers import Standardise
from medosjepa.medos.memory import Memory, Recall
from medosjepa.medos.step_chain import ChainFilter, ChainInference, StepChain, StepFilter
from medosjepa.medos.systems import System1, System2
from medosjepa.medos.world_model import BeliefState, WorldModel

MAX_START_SECONDS = 48 * 3600
# The factor on the vitals in the direct read-outs. Under one L2 penalty, their few columns would
# otherwise count for little beside the image's hundreds.
EMPHASIS = 3.0
_FORECAST_ROLLOUT = 3  # samples for which the present action is held, to feed the forecast
_SECONDS_WITHOUT_STEPS = 60.0  # it stands in for a typical step's duration
_SALIENCE_GAIN = 2.0  # an instrument's salience peaks at about 0.4


@dataclass(frozen=True)
class Parts:
    """The modules of a network. One is None if it is ablated, or if there were no labels for it."""

    memory: Callable[[torch.device], Memory]  # it makes the empty memory of one video
    fusion: nn.Module
    system1: System1
    system2: System2 | None
    readouts: dict[str, Readout]  # of "step", "action", "risk" and "waypoints"
    heatmap: HeatmapHead | None
    belief: BeliefState | None
    world: WorldModel | None
    forecast: ForecastHead | None
    # System 2 overfits the timelines of a few videos, so System 1 also predicts the step by itself.
    fast_step: nn.Linear | None
    step_chain: StepChain | None  # it filters the step over time, and forecasts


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
class HeadOutputs:
    """The heads' raw outputs, which the loss reads. `Network.answers` makes predictions of them."""

    # (paths, B, outputs) by head: logits, or standardised waypoints. The paths are the deep one and
    # the direct one, and for the step a third from System 1 alone.
    readouts: dict[str, Tensor]
    heatmap: Tensor | None = None  # (B, 1, h, w), logits, if all patch tokens were given
    salience: Tensor | None = None  # (B, 1, h, w), the backbone's
    forecast: Tensor | None = None  # (2, B, steps + 3), from `ForecastHead`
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
    }


class Network(nn.Module):
    """A backbone and MedOS's parts. It keeps no state of a video: `Operation` does."""

    instruments: Tensor | None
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
        self.forecast = parts.forecast
        self.fast_step = parts.fast_step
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
        if starts_at is not None and not 0 <= starts_at <= MAX_START_SECONDS:
            raise UserError(f"The start, {starts_at:g} s, must be from 0 to 48 hours.")
        return starts_at

    def new_memory(self) -> Memory:
        """The memory of a video that has not yet begun."""
        return self._new_memory(self.device)

    def new_step_filter(self, starts_at: float | None) -> StepFilter:
        """The step filter of a video that has not yet begun. The model must predict steps."""
        chain = self.chain_inference(self.calibration["step_memory"])
        return ChainFilter(chain, self.calibration, starts_at)

    def chain_inference(self, step_memory: float) -> ChainInference:
        """Inference in the step chain, with this `step_memory` unless the settings fix one."""
        assert self.step_chain is not None
        heads = self.config.heads
        fixed = heads.step_memory if heads.system2 else 0.0
        return ChainInference(self.step_chain, step_memory if fixed is None else fixed)

    def absent_inputs(self, count: int, vitals: Tensor | None = None) -> list[Tensor]:
        """An `Observation`'s vitals, robot, context and moves, all absent but for any `vitals`."""
        widths = [len(self.scale(name).mean) for name in ("vitals", "robot", "context")]
        widths.append(self.config.vocabulary.tools * MOVEMENT)
        inputs = [torch.full((count, width), torch.nan, device=self.device) for width in widths]
        return inputs if vitals is None else [vitals, *inputs[1:]]

    def scale(self, name: str) -> Standardise:
        """The standardisation of one input: "picture", "vitals", "robot" or "context"."""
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
        """Run fusion, both systems, the world model and the heads."""
        observation = replace(
            observation,
            vitals=self._standardised("vitals", observation.vitals),
            robot=self._standardised("robot", observation.robot),
            context=self._standardised("context", observation.context),
        )
        present = observation.present
        ages = observation.recall.ages
        visual = self._fusion_input(observation.recall) * ages.isfinite()[..., None]

        # The deep path is the paper's: fusion (2.2), then System 1 and System 2 (2.3).
        fused = self.fusion(visual if self.system2 else visual[:, :1])
        fast = self._fast_state(fused[:, 0], observation)
        states = [fast]
        if self.system2:
            cls = self._cls_of(visual[:, 0])
            past = fused[:, 1:], ages[:, 1:]
            states.append(self.system2(fast, cls, *past, observation.time, observation.context))
        systems = torch.cat(states, 1).float()

        direct = self._direct_inputs(visual, observation)
        readouts = {
            head: readout(fast if head == "risk" else systems, direct[head])
            for head, readout in self.readouts.items()
        }
        if self.fast_step is not None:
            readouts["step"] = torch.cat([readouts["step"], self.fast_step(fast)[None].float()])
        heatmap = salience = state = action = forecast = None
        rollout = systems[:, :0]
        if self.heatmap is not None and present.tokens is not None:
            heatmap = self.heatmap(present.tokens, systems)
        if self.shows_salience and present.salience is not None:
            salience = present.salience[:, None]
        if self.world is not None:
            state = self.state_of(present)
            action = self._world_action(observation, readouts.get("action"))
            if self.forecast is not None:
                with torch.no_grad(), torch.autocast(state.device.type, enabled=False):
                    held = action[:, None].expand(-1, _FORECAST_ROLLOUT, -1)
                    rollout = torch.cat([state, self.world.rollout(state, held)[:, -1] - state], 1)
        if self.forecast is not None:
            # The forecast head overfits on few videos, so its input is detached.
            forecast = self.forecast(systems.detach(), rollout)
        return HeadOutputs(readouts, heatmap, salience, forecast, state, action)

    def answers(self, outputs: HeadOutputs) -> Answers:
        """Each sample's own predictions, with the paths of each read-out blended."""
        blends = {
            head: blend_paths(paths, self.direct_share(head), self.calibration["slow_share"])
            for head, paths in outputs.readouts.items()
        }
        found = {"state": outputs.state, "world_action": outputs.world_action}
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

    def _fast_state(self, fused: Tensor, observation: Observation) -> Tensor:
        """System 1's state (B, d1), from the present's fused features."""
        return self.system1(fused, observation.vitals, observation.robot)

    def _direct_inputs(self, visual: Tensor, observation: Observation) -> dict[str, Tensor]:
        """The input (B, features) of each linear read-out, which bypasses fusion and both systems.

        The step reads the CLS token as the systems do, so with relative appearance if they have it.
        """
        motion = motion_of(visual)
        earlier = [motion[:, slots].mean(1) for slots in observation.recall.motion_slots]
        others = observation.robot, EMPHASIS * observation.vitals, observation.context
        signals = torch.cat([motion[:, 0], *earlier, *others], 1)
        absolute_cls = self._cls_of(self._standardised("picture", observation.present.visual))
        absolute = torch.cat([absolute_cls, signals], 1)
        step = torch.cat([self._cls_of(visual[:, 0]), signals], 1)
        return {"step": step, "action": absolute, "risk": absolute, "waypoints": observation.robot}

    def _world_action(self, observation: Observation, action_logits: Tensor | None) -> Tensor:
        """The action (B, actions) that led from the previous sample to the present."""
        if self.config.vocabulary.tools:
            return observation.moves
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
