"""The public `MedOS`, and the choice of its parts from its settings."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from medosjepa.compute.devices import without_tf32
from medosjepa.compute.ops import resize
from medosjepa.core.constants import MOVEMENT
from medosjepa.core.settings.medos import MedOSConfig
from medosjepa.mcjepa.frame_features import (
    MOTION_FEATURES,
    OWN_MOTION,
    FrameFeatures,
    frame_features,
)
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.mcjepa.pictures import checked_pictures
from medosjepa.medos.course.learned import CLOCKS, Anticipation, corrected_widths, seen_widths
from medosjepa.medos.course.step_chain import StepChain
from medosjepa.medos.course.system2 import System2
from medosjepa.medos.heads import (
    KERNEL_FEATURES,
    HeatmapHead,
    KernelFeatures,
    Readout,
    instrument_count,
    recognised_width,
    waypoint_readout,
)
from medosjepa.medos.layers import Standardise
from medosjepa.medos.memory import LeakyMemory
from medosjepa.medos.network import Network, Observation, Parts, input_widths, observed_width
from medosjepa.medos.stream import Stream
from medosjepa.medos.system1 import System1, fusion
from medosjepa.medos.world_model import BeliefState, WorldModel, plan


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


class MedOS(Network):
    """The dual-process model: a backbone, two systems, an action module and a world model.

    Images are RGB in [0, 1], shaped (B, 3, H, W), at any size.
    """

    def __init__(
        self,
        config: MedOSConfig | None = None,
        backbone: MCJEPA | None = None,
        parts: Parts | None = None,
    ) -> None:
        config = config or MedOSConfig()
        super().__init__(config, backbone or MCJEPA(config.backbone), parts or new_parts(config))

    @without_tf32()
    def forward(self, pictures: Tensor, vitals: Tensor | None = None) -> MedOSOutput:
        """The predictions for each image by itself, from any point of an operation.

        Args:
            pictures: (B, 3, H, W).
            vitals: (B, vitals), in their own units, and NaN where absent.
        """
        features = self._features_of(pictures)
        count = len(pictures)
        start = self.checked_start(None)
        time = features.visual.new_full((count,), torch.nan if start is None else start)
        recall = self.new_memory().of_stills(features)
        inputs = self.absent_inputs(count)
        inputs = inputs if vitals is None else inputs._replace(vitals=vitals)
        observation = Observation(features, recall, time, inputs)
        answers = self.answers(self.head_outputs(observation))
        return MedOSOutput(
            step_logits=answers.step_evidence,
            action_logits=answers.action_logits,
            risk_score=_with_channel(answers.risk),
            robot_waypoints=answers.waypoints,
            heatmap=_with_channel(answers.heatmap),
            salience=_with_channel(answers.salience),
        )

    def stream(self, starts_at: float | None = None) -> Stream:
        """A predictor for one video, which is given one frame at a time.

        Args:
            starts_at: how many seconds into the operation the video's time 0 lies, if known.
        """
        return Stream(self, starts_at)

    @without_tf32()
    def belief_state(self, pictures: Tensor) -> Tensor:
        """The belief state D_t of each image, (B, state_width)."""
        return self.state_of(self._features_of(pictures))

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

    @torch.no_grad()
    def plan(self, start: Tensor, goal: Tensor, horizon: int = 3, seed: int = 0) -> Tensor:
        """Actions that should lead from each start image to its goal image.

        Args:
            start: (B, 3, H, W).
            goal: (B, 3, H, W).
            horizon: The number of actions, one a sample.

        Returns:
            (B, horizon, actions), in the units of `rollout`.
        """
        start_state, goal_state = map(self.belief_state, (start, goal))
        return plan(self._world(), start_state, goal_state, horizon, seed)

    def _features_of(self, pictures: Tensor) -> FrameFeatures:
        size = [self.config.backbone.image_size] * 2
        return frame_features(self.backbone, resize(checked_pictures(pictures), size))

    def _world(self) -> WorldModel:
        if self.world is None:
            raise ValueError("this model has no world model")
        return self.world


def _with_channel(answer: Tensor | None) -> Tensor | None:
    return None if answer is None else answer[:, None]


def direct_width(config: MedOSConfig) -> int:
    """The inputs that the linear read-outs share.

    They are the CLS token, the present motion, two summaries of earlier motion, and the rest.
    """
    inputs = input_widths(config)
    others = sum(inputs[name] for name in ("vitals", "robot", "context", "signals"))
    return config.backbone.width + 3 * MOTION_FEATURES + others


def new_parts(config: MedOSConfig) -> Parts:
    """Untrained parts for the vocabulary's heads, less those that the settings ablate."""
    vocabulary = config.vocabulary
    heads: tuple[str, ...] = vocabulary.heads
    sizes = config.heads
    width = config.backbone.width
    inputs = input_widths(config)
    steps = len(vocabulary.steps)
    actions = len(vocabulary.actions) + instrument_count(vocabulary)
    has_world = "world" in heads
    facts = inputs["context"] + inputs["signals"]
    direct = direct_width(config)
    world_actions = vocabulary.tools * MOVEMENT or OWN_MOTION + recognised_width(vocabulary)
    chain = StepChain(steps) if "step" in heads else None
    has_kernel = "step" in heads and "picture" not in vocabulary.without
    step_width = direct + (KERNEL_FEATURES - width if has_kernel else 0)
    corrected = corrected_widths(vocabulary) if sizes.system2 and sizes.memory else {}
    seen = sum(seen_widths(vocabulary)) + observed_width(config) + CLOCKS

    def readouts() -> dict[str, Readout]:
        shapes = {
            "step": (sizes.fast_width, step_width, steps),
            "action": (sizes.fast_width, direct + 2 * width, actions),
            "risk": (sizes.fast_width, direct + 1, 1),
        }
        made = {head: Readout(*shape) for head, shape in shapes.items() if head in heads}
        if "waypoints" in heads:
            made["waypoints"] = waypoint_readout(sizes.fast_width, vocabulary.tools)
        return made

    return Parts(
        memory=partial(LeakyMemory, vocabulary.sample_rate),
        fusion=fusion(inputs["picture"], sizes),
        system1=System1(sizes.fast_width, inputs["vitals"], inputs["robot"], facts, sizes),
        clock=Standardise(1) if "risk" in heads else None,
        kernel=KernelFeatures(width) if has_kernel else None,
        readouts=readouts(),
        heatmap=HeatmapHead(width, sizes.fast_width) if "heatmap" in heads else None,
        belief=BeliefState(width, sizes.state_width) if has_world else None,
        world=WorldModel(world_actions, sizes) if has_world else None,
        step_chain=chain,
        anticipation=Anticipation(len(chain.first) if chain else 1, vocabulary)
        if vocabulary.forecasts
        else None,
        system2=System2(seen, sizes.slow_width, corrected) if corrected else None,
    )
