"""MedOS's second design, for inference only: that of format 2, on which format 1's builds.

Its System 2 is a transformer over the clock, the context and leaky means of the features. Its
forecasts blend a linear head with rollouts of the step chain.
"""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from medosjepa.core.constants import STEP_CHANGE_CAP
from medosjepa.core.settings.medos import HeadsConfig, MedOSConfig
from medosjepa.formats.chain_rollouts import rollouts_of
from medosjepa.medos.answers import Answers
from medosjepa.medos.calibration import DIRECT_SHARES, Calibration
from medosjepa.medos.course.learned import Course
from medosjepa.medos.course.step_chain import ChainInference
from medosjepa.medos.heads import HeatmapHead, Readout, waypoint_readout
from medosjepa.medos.layers import first_output, transformer, zero_linear
from medosjepa.medos.memory import LeakyMemory, Recall
from medosjepa.medos.model import MedOS, direct_width, new_parts
from medosjepa.medos.network import HeadOutputs, Observation, Parts, input_widths
from medosjepa.medos.system1 import System1

TIME_FEATURES = 20  # the width of a duration's encoding
_TIME_SCALES = (1, 3, 9, 27, 81, 243, 729, math.inf)  # of the memory, in samples
_FORECAST_ROLLOUT = 3  # samples for which the present action is held, to feed the forecast
_CALIBRATION = (
    *DIRECT_SHARES.values(),
    *(f"chain_share_{name}" for name in ("next_step", "step_change", "remaining")),
    *("slow_share", "evidence_seconds", "step_memory", "temperature", "temperature_offline"),
    "is_fitted",
)


def design_2_parts(config: MedOSConfig, fused: int = 1) -> Parts:
    """Its System 1 takes `fused` vectors of the fusion's width."""
    sizes, inputs = config.heads, input_widths(config)
    kind = LeakyMemory if sizes.system2 else _MeanOnlyMemory
    vocabulary, parts = config.vocabulary, new_parts(config)
    # The deep read-outs take both systems' states, but for the risk's.
    state = sizes.fast_width + (sizes.slow_width if sizes.system2 else 0)
    direct = direct_width(config)
    readouts = {
        head: waypoint_readout(state, vocabulary.tools)
        if head == "waypoints"
        else Readout(sizes.fast_width if head == "risk" else state, direct, len(each.deep.bias))
        for head, each in parts.readouts.items()
    }
    return replace(
        parts,
        readouts=readouts,
        heatmap=parts.heatmap and HeatmapHead(config.backbone.width, state),
        kernel=None,
        memory=partial(kind, config.vocabulary.sample_rate, scales=_TIME_SCALES),
        system1=System1(fused * sizes.fast_width, inputs["vitals"], inputs["robot"], 0, sizes),
        clock=None,
        anticipation=None,
        system2=None,
    )


def with_wider_readouts(parts: Parts, heads: list[str], columns: int) -> Parts:
    """The parts, with so many more inputs to the linear read-outs of those `heads` that exist."""
    wider = {
        head: Readout(each.deep.in_features, each.direct.in_features + columns, len(each.deep.bias))
        for head, each in parts.readouts.items()
        if head in heads
    }
    return replace(parts, readouts=parts.readouts | wider)


class _FadingStages(ChainInference):
    """Its filter forgets how far a step has come, along with which step it is."""

    def _faded(self, belief: Tensor) -> Tensor:
        return belief**self._memory


class Design2(MedOS):
    inference = _FadingStages

    def __init__(self, config: MedOSConfig, layers: int, parts: Parts | None = None) -> None:
        """`layers` are those of System 2's transformer."""
        super().__init__(config, parts=parts or design_2_parts(config))
        sizes, vocabulary = config.heads, config.vocabulary
        steps = len(vocabulary.steps)
        self.calibration = Calibration(dict.fromkeys(_CALIBRATION, 0.0))
        if sizes.system2:  # the weights have this name, which today's System 2 has too
            slow = _Transformer(config.backbone.width, vocabulary.context_widths, sizes, layers)
            self.system2 = slow  # type: ignore[assignment]
        self.fast_step = zero_linear(sizes.fast_width, steps) if self.step_chain else None
        if vocabulary.forecasts:
            state = sizes.fast_width + (sizes.slow_width if sizes.system2 else 0)
            rollout = 2 * sizes.state_width if self.world else 0
            widths = {"with_world": state + rollout, "alone": state}
            self.forecast = nn.ModuleDict({k: nn.Linear(v, steps + 3) for k, v in widths.items()})

    def new_course(self, start: Tensor) -> Course:
        step_filter = self.new_step_filter(start) if self.step_chain else None

        def course(answers: Answers, gaps: Tensor, times: Tensor) -> Answers:
            if step_filter is None or answers.step_evidence is None:
                return answers
            beliefs, steps = step_filter(answers.step_evidence, gaps, times)
            return replace(answers, step=steps, **self._forecasts(answers, beliefs))

        return course

    def head_outputs(self, observation: Observation) -> HeadOutputs:
        outputs = super().head_outputs(observation)
        systems, readouts = outputs.systems, outputs.readouts
        if self.fast_step is not None:  # System 1 also reads the step by itself
            fast = self.fast_step(systems[:, : self.fast_step.in_features])
            readouts["step"][0] = torch.lerp(
                fast, readouts["step"][0], self.calibration["slow_share"]
            )
        if not self.config.vocabulary.forecasts:
            return outputs
        if self.world and outputs.state is not None and outputs.world_action is not None:
            held = outputs.world_action[:, None].expand(-1, _FORECAST_ROLLOUT, -1)
            change = self.world.rollout(outputs.state, held)[:, -1] - outputs.state
            systems = torch.cat([systems, outputs.state, change], 1)
        # No System 2 of today reads `observed`, so it carries the forecast head's outputs.
        return replace(outputs, observed=self.forecast["with_world"](systems))

    def _own_direct_inputs(self, observation: Observation) -> dict[str, list[Tensor]]:
        return {}

    def _systems(self, visual: Tensor, observation: Observation) -> Tensor:
        fused = self.fusion(visual if self.system2 else visual[:, :1])
        fast = self._fast_state(fused[:, 0], observation)
        if not self.system2:
            return fast
        past = fused[:, 1:], observation.recall.ages[:, 1:]
        cls = self._cls_of(visual[:, 0])
        slow = self.system2(fast, cls, *past, observation.time, observation.inputs.context)
        return torch.cat([fast, slow], 1)

    def _forecasts(self, answers: Answers, beliefs: Tensor) -> dict[str, Tensor]:
        if not self.config.vocabulary.forecasts:
            return {}
        assert self.step_chain is not None and answers.observed is not None
        outputs = answers.observed.cpu()
        by_head = {
            "next_step": outputs[:, :-2].softmax(1),
            "step_change": STEP_CHANGE_CAP * outputs[:, -2].sigmoid(),
            "remaining": outputs[:, -1].clamp(max=8).exp(),
        }
        by_chain = rollouts_of(self.step_chain, beliefs)
        has_chain = self.config.heads.world_model
        return {
            name: torch.lerp(
                by_head[name], by_chain[name], has_chain * self.calibration[f"chain_share_{name}"]
            )
            for name in self.config.vocabulary.forecasts
        }


def time_features(seconds: Tensor) -> Tensor:
    """A soft thermometer code (..., TIME_FEATURES) of durations, from zero to 3.7 hours."""
    thresholds = torch.linspace(0, 9.5, TIME_FEATURES, device=seconds.device)
    return (2 * (seconds.log1p()[..., None] - thresholds)).tanh()


class _MeanOnlyMemory(LeakyMemory):
    """Without System 2 the earlier slots are empty. The video's mean stays."""

    def _recall(self, present: Tensor, means: Tensor, ages: Tensor) -> Recall:
        recall = super()._recall(present, means, torch.full_like(ages, torch.nan))
        return replace(recall, mean_age=ages[:, -1])


class _Transformer(nn.Module):
    """It attends over macro tokens (the time and context), meso (the memory) and micro (now)."""

    def __init__(self, content: int, context_sizes: list[int], config: HeadsConfig, layers: int):
        super().__init__()
        fast, width = config.fast_width, config.slow_width
        self.context_sizes = context_sizes
        self.clock = nn.Linear(TIME_FEATURES, width)
        self.macro = nn.ModuleList(nn.Linear(size, width) for size in context_sizes)
        self.meso = nn.Linear(fast, width)
        self.age = nn.Linear(TIME_FEATURES, width)
        self.micro = nn.Linear(fast, width)
        # Training had dropout here, and the weights are named by position.
        self.content = nn.Sequential(nn.Identity(), nn.Linear(content, width))
        self.transformer = transformer(width, layers, 0)

    def forward(
        self, fast: Tensor, cls: Tensor, past: Tensor, ages: Tensor, time: Tensor, context: Tensor
    ) -> Tensor:
        """The slow state (B, d2). `ages` (B, K) is NaN where the `past` (B, K, d1) is empty."""
        columns = context.split(self.context_sizes, 1) if self.context_sizes else ()
        micro = self.micro(fast) + self.content(cls)
        macro = [self.clock(time_features(time.nan_to_num()))]
        macro += [embed(column) for embed, column in zip(self.macro, columns, strict=True)]
        meso = self.meso(past) + self.age(time_features(ages.nan_to_num()))
        tokens = torch.cat([torch.stack([micro, *macro], 1), meso], 1)
        # Only the clock and the meso tokens can be absent.
        present = ages.new_zeros(len(ages), len(macro))
        absent = torch.cat([present[:, :1], time[:, None], present[:, 1:], ages], 1).isnan()
        return first_output(self.transformer, tokens, absent)
