"""MedOS on an MC-JEPA backbone (paper, 2.2 and 2.3).

`MedOS.head_outputs` is the main path: feature fusion and patch attention feed System 1, which feeds
System 2, and the action module reads both. The world model works on a belief state of its own.
"""

import torch
from torch import Tensor, nn

from medosjepa.compute.devices import without_tf32
from medosjepa.compute.ops import resize
from medosjepa.core.constants import MOVEMENT, TOOL_STATE, WAYPOINT_SECONDS
from medosjepa.core.settings.medos import MedOSConfig
from medosjepa.formats.design_1 import LaggedMemory, StepFilter
from medosjepa.mcjepa.frame_features import (
    MOTION_FEATURES,
    OWN_MOTION,
    FrameFeatures,
    appearance_of,
    frame_features,
    grid_places,
    motion_of,
    split_patches,
)
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.mcjepa.pictures import checked_pictures
from medosjepa.medos import planner
from medosjepa.medos.calibration import Calibration
from medosjepa.medos.heads import ForecastHead, HeatmapHead, Readout, blend_paths, waypoint_readout
from medosjepa.medos.interface import MedOSOutput, Observation
from medosjepa.medos.layers import Standardise, zero_linear
from medosjepa.medos.memory import LeakyMemory, Recall
from medosjepa.medos.step_chain import StepChain
from medosjepa.medos.stream import Stream
from medosjepa.medos.systems import (
    TIME_FEATURES,
    PatchAttention,
    System1,
    System2,
    fusion,
    time_features,
)
from medosjepa.medos.triplets import instrument_of, triplet_probs
from medosjepa.medos.world_model import BeliefState, WorldModel

# The factor on the vitals and the time in the direct read-outs. Under one L2 penalty, their few
# columns would otherwise count for little beside the image's hundreds.
_EMPHASIS = 3.0
_FORECAST_ROLLOUT = 3  # samples for which the present action is held, to feed the forecast
_SECONDS_WITHOUT_STEPS = 60.0  # it stands in for a typical step's duration
_SALIENCE_GAIN = 2.0  # an instrument's salience peaks at about 0.4


class MedOS(nn.Module):
    """The dual-process model: a backbone, two systems, an action module and a world model.

    Images are RGB in [0, 1], shaped (B, 3, H, W), at any size.
    """

    instruments: Tensor | None

    def __init__(self, config: MedOSConfig | None = None, backbone: MCJEPA | None = None) -> None:
        super().__init__()
        config = config or MedOSConfig()
        self.config = config
        vocabulary = config.vocabulary
        sizes = config.heads
        width = config.backbone.width
        self.is_design_1 = sizes.design == 1
        attends = not self.is_design_1 and sizes.queries > 0 and "picture" not in vocabulary.without
        has_system2 = self.is_design_1 or sizes.system2
        context_sizes = [len(values) or 1 for values in vocabulary.context.values()]
        inputs = {
            "picture": 2 * width + MOTION_FEATURES,
            "vitals": len(vocabulary.vitals),
            "robot": vocabulary.tools * TOOL_STATE,
            "context": sum(context_sizes),
        }
        self.backbone = backbone or MCJEPA(config.backbone)
        self.scales = nn.ModuleDict({name: Standardise(size) for name, size in inputs.items()})
        self.fusion = fusion(inputs["picture"], sizes)
        self.system1 = System1(inputs["vitals"], inputs["robot"], attends, sizes)
        self.system2 = System2(width, context_sizes, sizes) if has_system2 else None
        self.register_buffer("instruments", instrument_of(vocabulary), persistent=False)

        systems_width = sizes.fast_width + sizes.slow_width * has_system2
        # The CLS token, three summaries of motion and the other inputs: see `head_outputs`.
        direct_width = (
            width + 3 * MOTION_FEATURES + inputs["vitals"] + inputs["robot"] + inputs["context"]
        )
        instruments = 0 if self.instruments is None else int(self.instruments.max()) + 1
        actions = len(vocabulary.actions)
        steps = len(vocabulary.steps)
        shapes = {
            "step": (systems_width, direct_width + TIME_FEATURES * self.is_design_1, steps),
            "action": (systems_width, direct_width + width * attends, actions + instruments),
            "risk": (sizes.fast_width, direct_width + width * attends, 1),
        }
        self.readouts = nn.ModuleDict(
            {name: Readout(*shape) for name, shape in shapes.items() if name in vocabulary.heads}
        )
        if "waypoints" in vocabulary.heads:
            self.readouts["waypoints"] = waypoint_readout(systems_width, vocabulary.tools)
        self.waypoint_scale = Standardise(6 * len(WAYPOINT_SECONDS))
        # The filters need a whole video, so `Operation` applies them and `forward` does not.
        has_steps = "step" in vocabulary.heads
        self.step_filter = (
            StepFilter(steps, sizes.step_memory or 0.0) if has_steps and self.is_design_1 else None
        )
        self.step_chain = StepChain(steps) if has_steps and not self.is_design_1 else None
        self.heatmap = HeatmapHead(width, systems_width) if "heatmap" in vocabulary.heads else None

        has_world = "world" in vocabulary.heads
        # Without a robot, the world model's action includes the recognised instruments or action.
        recognises = "action" in vocabulary.heads and not vocabulary.tools
        self.recognised = (instruments or actions) * recognises
        world_actions = vocabulary.tools * MOVEMENT or OWN_MOTION + self.recognised
        self.belief = BeliefState(width, sizes.state_width) if has_world else None
        self.world = WorldModel(world_actions, sizes) if has_world else None
        self.attention = PatchAttention(width, sizes) if attends else None
        rollout_width = 2 * sizes.state_width * has_world
        self.forecast = (
            ForecastHead(systems_width, rollout_width, steps) if vocabulary.forecasts else None
        )
        # System 2 learns a few videos' timelines by heart, so System 1 also answers by itself.
        self.fast_step = zero_linear(sizes.fast_width, steps) if self.step_chain else None
        self.calibration = None if self.is_design_1 else Calibration()

    @without_tf32()
    def forward(self, pictures: Tensor, vitals: Tensor | None = None) -> MedOSOutput:
        """The predictions for each image by itself, from any point of an operation.

        Args:
            pictures: (B, 3, H, W).
            vitals: (B, vitals), in their own units, and NaN where absent.
        """
        features = frame_features(self.backbone, self.at_own_size(pictures))
        count = len(pictures)
        time = pictures.new_full((count,), 0 if self.is_design_1 else torch.nan)
        recall = self.new_memory().of_stills(features)
        observation = Observation(features, recall, time, *self.absent_inputs(count, vitals))
        return self.postprocess(self.head_outputs(observation))

    def stream(self, starts_at: float | None = None) -> Stream:
        """A predictor for one video, which is given one frame at a time.

        Args:
            starts_at: how many seconds into the operation the video's time 0 lies, if known.
        """
        return Stream(self, starts_at)

    @without_tf32()
    def belief_state(self, pictures: Tensor) -> Tensor:
        """The belief state D_t of each image, (B, state_width)."""
        return self.state_of(frame_features(self.backbone, self.at_own_size(pictures)))

    def rollout(self, state: Tensor, actions: Tensor) -> Tensor:
        """The world model's rollout, D_t+1 = f(D_t, a_t).

        Args:
            state: (B, state_width), from `belief_state`.
            actions: (B, T, 7 * tools). For each tool, its change of position in mm, its rotation
                vector in radians and its change of gripper, over one sample. Without a robot they
                are the instruments' own motion, then each recognised action's probability.

        Returns:
            (B, T, state_width), the state after each action.
        """
        return self._world().rollout(state, actions)

    def plan(self, start: Tensor, goal: Tensor, horizon: int = 3, seed: int = 0) -> Tensor:
        """Actions that should lead from each start image to its goal image.

        Args:
            start: (B, 3, H, W).
            goal: (B, 3, H, W).
            horizon: The number of actions, one a sample.

        Returns:
            (B, horizon, actions), in the units of `rollout`.
        """
        with torch.no_grad():
            start_state = self.belief_state(start)
            goal_state = self.belief_state(goal)
        return planner.plan(self._world(), start_state, goal_state, horizon, seed)

    @property
    def device(self) -> torch.device:
        return self.waypoint_scale.mean.device

    @property
    def shows_salience(self) -> bool:
        """Whether salience stands in for the heatmap, as it does without box labels."""
        has_salience = self.config.backbone.salience and not self.is_design_1
        return has_salience and not self.heatmap and "picture" not in self.config.vocabulary.without

    def new_memory(self) -> LeakyMemory | LaggedMemory:
        """System 2's memory of a video that has not yet begun."""
        if self.is_design_1:
            return LaggedMemory(self.device)
        return LeakyMemory(self.config.vocabulary.sample_rate, self.device)

    def absent_inputs(self, count: int, vitals: Tensor | None = None) -> list[Tensor]:
        """An `Observation`'s vitals, robot, context and moves, all absent but for any `vitals`."""
        widths = [len(self.scale(name).mean) for name in ("vitals", "robot", "context")]
        widths.append(self.config.vocabulary.tools * MOVEMENT)
        inputs = [torch.full((count, width), torch.nan, device=self.device) for width in widths]
        return inputs if vitals is None else [vitals, *inputs[1:]]

    def at_own_size(self, images: Tensor) -> Tensor:
        return resize(checked_pictures(images), [self.config.backbone.image_size] * 2)

    def scale(self, name: str) -> Standardise:
        """The standardisation of one input: "picture", "vitals", "robot" or "context"."""
        scale = self.scales[name]
        assert isinstance(scale, Standardise)
        return scale

    def fused(self, recall: Recall) -> Tensor:
        """The paper's z_fused (2.2): the present's motion and content in one vector, (B, d1)."""
        return self.fusion(self._fusion_input(recall)[:, :1])[:, 0]

    def state_of(self, features: FrameFeatures) -> Tensor:
        """The belief state D_t, (B, state_width), from features that are already computed."""
        self._world()  # raises if there is no world model
        assert self.belief is not None
        cls = self._cls_of(self.scale("picture")(features.visual))
        if not self.config.vocabulary.tools:
            return self.belief(cls, *split_patches(features.patches)[:2])
        # A robot's tool must be placed exactly, which takes every patch.
        assert features.tokens is not None
        return self.belief(cls, features.tokens.flatten(1, 2), grid_places(features.tokens))

    def head_outputs(self, observation: Observation) -> dict[str, Tensor]:
        """The raw output of each head, through fusion, both systems and the action module.

        Returns:
            By the head's name: (2, B, outputs) from each `Readout`, the deep path and then the
            direct one, and (B, 1, h, w) from the heatmap if there are patch tokens. The step has a
            third path, from System 1 alone. Waypoints are standardised, and the rest are logits. A
            world model adds the belief "state" and the "world_action" that led to it, and
            `ForecastHead` its "forecast".
        """
        present = observation.present
        ages = observation.recall.ages
        vitals = self._standardised("vitals", observation.vitals)
        robot = self._standardised("robot", observation.robot)
        context = self._standardised("context", observation.context)
        absolute_cls = self._cls_of(self._standardised("picture", present.visual))
        visual = self._fusion_input(observation.recall) * ages.isfinite()[..., None]
        cls = self._cls_of(visual[:, 0])  # less the video's mean, with `relative_appearance`

        # The deep path is the paper's: fusion (2.2), then System 1 and System 2 (2.3).
        fused = self.fusion(visual if self.system2 else visual[:, :1])
        attended, *found = self._attend(observation)
        states = [fast := self.system1(fused[:, 0], attended, vitals, robot)]
        if self.system2:
            time = observation.time
            states.append(self.system2(fast, cls, fused[:, 1:], ages[:, 1:], time, context))
        systems = torch.cat(states, 1).float()

        # The direct path bypasses fusion and both systems.
        motion = motion_of(visual)
        slots = (LaggedMemory if self.is_design_1 else LeakyMemory).MOTION_SLOTS
        earlier = [motion[:, each].mean(1) * bool(self.system2) for each in slots]
        signals = torch.cat([motion[:, 0], *earlier, robot, _EMPHASIS * vitals, context], 1)
        direct = torch.cat([absolute_cls, signals, *found], 1)
        clock = [_EMPHASIS * time_features(observation.time)] if self.is_design_1 else []

        inputs = {
            "step": (systems, torch.cat([cls, signals, *clock], 1)),
            "action": (systems, direct),
            "risk": (fast, direct),
            "waypoints": (systems, robot),
        }
        outputs = {name: readout(*inputs[name]) for name, readout in self.readouts.items()}
        if self.fast_step is not None:
            outputs["step"] = torch.cat([outputs["step"], self.fast_step(fast)[None].float()])
        if self.heatmap is not None and present.tokens is not None:
            outputs["heatmap"] = self.heatmap(present.tokens, systems)
        if self.shows_salience and present.salience is not None:
            outputs["salience"] = present.salience[:, None]
        return outputs | self._anticipation(observation, systems, outputs.get("action"))

    def direct_share(self, head: str) -> float:
        """The weight of this head's linear read-out in its blend with the deep one."""
        share = self.config.heads.direct_share
        if share is None and self.calibration is not None:
            return self.calibration[f"direct_share_{head}"]
        return share or 0.0

    def postprocess(self, outputs: dict[str, Tensor]) -> MedOSOutput:
        """The predictions from `head_outputs`, with each read-out's paths blended."""

        slow_share = self.calibration["slow_share"] if self.calibration else 1.0

        def blend(head: str) -> Tensor:
            return blend_paths(outputs[head], self.direct_share(head), slow_share)

        fields = {}
        if "step" in outputs:
            fields["step_logits"] = blend("step").log_softmax(1)
        if "action" in outputs and self.config.vocabulary.action_groups:  # multi-label
            probs = blend("action").sigmoid()
            probs = probs if self.instruments is None else triplet_probs(probs, self.instruments)
            fields["action_logits"] = probs.logit(1e-7)
        elif "action" in outputs:
            fields["action_logits"] = blend("action").log_softmax(1)
        if "risk" in outputs:
            fields["risk_score"] = blend("risk").sigmoid()
        if "waypoints" in outputs:
            movement = blend("waypoints") * self.waypoint_scale.deviation
            fields["robot_waypoints"] = movement.unflatten(1, (-1, 6))
        if "heatmap" in outputs:
            fields["heatmap"] = outputs["heatmap"].sigmoid()
        if "salience" in outputs:
            fields["salience"] = (_SALIENCE_GAIN * outputs["salience"]).clamp(0, 1)
        return MedOSOutput(**fields)

    def _anticipation(
        self, observation: Observation, systems: Tensor, action_logits: Tensor | None
    ) -> dict[str, Tensor]:
        """The outputs of the world model and the forecast head, for `head_outputs`."""
        outputs = {}
        rollout = systems[:, :0]
        if self.world is not None:
            outputs["state"] = state = self.state_of(observation.present)
            outputs["world_action"] = action = self._world_action(observation, action_logits)
            if self.forecast is not None:
                with torch.no_grad(), torch.autocast(state.device.type, enabled=False):
                    held = action[:, None].expand(-1, _FORECAST_ROLLOUT, -1)
                    rollout = torch.cat([state, self.world.rollout(state, held)[:, -1] - state], 1)
        if self.forecast is not None:
            # A few videos' ends are soon learned by heart, and that must not reach the systems.
            outputs["forecast"] = self.forecast(systems.detach(), rollout)
        return outputs

    def _world_action(self, observation: Observation, action_logits: Tensor | None) -> Tensor:
        """The action (B, actions) that led from the previous sample to the present."""
        if self.config.vocabulary.tools:
            return observation.moves
        own_motion = observation.present.own_motion * self.config.heads.motion
        if action_logits is None:
            return own_motion
        logits = action_logits[0, :, -self.recognised :].detach()
        is_multi_label = bool(self.config.vocabulary.action_groups)
        return torch.cat([own_motion, logits.sigmoid() if is_multi_label else logits.softmax(1)], 1)

    def _fusion_input(self, recall: Recall) -> Tensor:
        """Standardised features (B, K, features), with relative appearance if so trained."""
        scale = self.scale("picture")
        standardised = self._standardised("picture", recall.visual)
        heads = self.config.heads
        appearance = appearance_of(standardised)
        if heads.relative_appearance and "picture" not in self.config.vocabulary.without:
            # A new patient, lamp or camera shifts all of a video's features, and would shift the
            # step with them.
            mean = recall.mean_appearance
            if not self.is_design_1:
                mean = torch.lerp(appearance_of(scale.mean), mean, self._trust_in_mean(recall))
            appearance = scale.of_difference(appearance_of(recall.visual) - mean[:, None])
        sees_motion = self.is_design_1 or heads.motion
        return torch.cat([appearance, motion_of(standardised) * sees_motion], -1)

    def _attend(self, observation: Observation) -> tuple[Tensor, Tensor] | tuple[None]:
        """`PatchAttention`'s outputs, if the model has it."""
        if self.attention is None:
            return (None,)
        recall = observation.recall
        usual = None
        if self.config.heads.relative_appearance:
            usual = self.attention.scale(recall.mean_patch) * self._trust_in_mean(recall)
        return self.attention(observation.present.patches, usual)

    def _trust_in_mean(self, recall: Recall) -> Tensor:
        """How much of the video's mean so far is taken off, (B, 1) from 0 to 1.

        Until a step or two have passed, that mean shows the step more than the patient. So a single
        picture is judged as it is.
        """
        seen = 2 * recall.ages[:, -1:]
        typical = self.step_chain.typical_seconds if self.step_chain else _SECONDS_WITHOUT_STEPS
        return seen**2 / (seen**2 + (typical / 2) ** 2)

    def _cls_of(self, visual: Tensor) -> Tensor:
        """The CLS token's columns (..., width) of `FrameFeatures.visual`."""
        return visual[..., : self.config.backbone.width]

    def _standardised(self, name: str, values: Tensor) -> Tensor:
        """One input, standardised. It is zero if the model was trained without that input."""
        return self.scale(name)(values) * (name not in self.config.vocabulary.without)

    def _world(self) -> WorldModel:
        if self.world is None:
            raise ValueError("this model has no world model")
        return self.world
