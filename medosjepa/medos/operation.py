"""MedOS over one video, sample by sample. It uses no later frame, and its memory is bounded."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from medosjepa.mcjepa.frame_features import FrameFeatures
from medosjepa.medos.answers import Answers
from medosjepa.medos.course.learned import consistent
from medosjepa.medos.network import HeadOutputs, Inputs, Network, Observation
from medosjepa.video.frames import are_adjacent


class Operation:
    """What a network knows of one video so far: its memory, its course and its last belief state.

    Args:
        starts_at: the seconds of the operation that have passed at the video's time 0, if known.
    """

    def __init__(self, network: Network, starts_at: float | None) -> None:
        self._network = network
        start = network.checked_start(starts_at)
        self.start = torch.tensor(math.nan if start is None else start, dtype=torch.float64)
        self.memory = network.new_memory()
        self.course = network.new_course(self.start)
        self.state = {
            "has_begun": torch.tensor(False),
            "time": torch.zeros((), dtype=torch.float64),
            "belief": torch.zeros(1, network.config.heads.state_width, device=network.device),
        }

    def __call__(self, features: FrameFeatures, times: Tensor, inputs: Inputs) -> Answers:
        """The answers for the next n samples, at (n,) seconds of the video, float64 on the CPU."""
        return self.answer(self.observe(features, times, inputs), times)

    @torch.no_grad()
    def observe(self, features: FrameFeatures, times: Tensor, inputs: Inputs) -> HeadOutputs:
        """The first half of a call: the heads' raw outputs."""
        now, clock = (each.float().to(self._network.device) for each in (times, times + self.start))
        observation = Observation(features, self.memory.add(features, now), clock, inputs)
        return self._network.head_outputs(observation)

    @torch.no_grad()
    def answer(self, outputs: HeadOutputs, times: Tensor) -> Answers:
        """The second half: probabilities, the filtered step, and forecasts."""
        network = self._network
        gaps = self.gaps(times)
        self.state |= {"has_begun": torch.tensor(True), "time": times[-1]}
        answers = self.course(network.answers(outputs), gaps, times)
        if network.shows_surprise:
            answers = replace(answers, surprise=self._surprise(outputs, gaps))
        return consistent(answers, network.config.vocabulary.sample_rate)

    def gaps(self, times: Tensor) -> Tensor:
        """The seconds since the predecessor of each of the next samples. The first has infinity."""
        last = torch.where(self.state["has_begun"], self.state["time"], -math.inf)
        return times - torch.cat([last[None], times[:-1]])

    def offline_steps(self, predictions: dict[str, np.ndarray]) -> np.ndarray:
        """The steps' probabilities (N, steps) with hindsight, given a whole video's answers."""
        step_filter = self._network.new_step_filter(self.start)
        times, evidence, online = (
            torch.from_numpy(predictions[name]) for name in ("time", "step_evidence", "step")
        )
        smoothed = step_filter.smoothed(times, evidence)
        if (
            "step_prior" in predictions
        ):  # System 2's correction of the past holds with hindsight too
            ratios = (online + 1e-3) / (torch.from_numpy(predictions["step_prior"]) + 1e-3)
            smoothed = torch.nn.functional.normalize(smoothed * ratios, p=1)
        return smoothed.numpy()

    def _surprise(self, outputs: HeadOutputs, gaps: Tensor) -> Tensor:
        """The RMS error (n,) of each state as predicted from the one before, or 0 after a gap."""
        network = self._network
        states = outputs.state
        assert network.world is not None and states is not None
        before = torch.cat([self.state["belief"], states[:-1]])
        self.state["belief"] = states[-1:]
        predicted = network.world(before, outputs.world_action)
        follows = are_adjacent(gaps, network.config.vocabulary.sample_rate)
        return (predicted - states).square().mean(1).sqrt().cpu() * follows
