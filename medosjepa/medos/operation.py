"""MedOS over one video, sample by sample. It uses no later frame, and its memory is bounded."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from medosjepa.core.constants import STEP_CHANGE_CAP
from medosjepa.mcjepa.frame_features import FrameFeatures
from medosjepa.medos.answers import FORECASTS_ALONE, Answers
from medosjepa.medos.calibration import CHAIN_SHARES
from medosjepa.medos.heads import ForecastHead
from medosjepa.medos.memory import Memory
from medosjepa.medos.network import HeadOutputs, Network, Observation
from medosjepa.medos.step_chain import ChainFilter
from medosjepa.video.frames import are_adjacent


class Operation:
    """What a network knows of one video so far: its memory, step filter and last belief state.

    Args:
        starts_at: the seconds of the operation that have passed at the video's time 0, if known.
    """

    def __init__(self, network: Network, starts_at: float | None) -> None:
        self._network = network
        self._starts_at = network.checked_start(starts_at)
        self._memory = network.new_memory()
        has_steps = "step" in network.readouts
        self._step_filter = network.new_step_filter(self._starts_at) if has_steps else None
        self._last_time = -np.inf
        self._last_state: Tensor | None = None

    def observe(
        self, features: FrameFeatures, times: np.ndarray, inputs: Sequence[Tensor]
    ) -> tuple[HeadOutputs, np.ndarray]:
        """Take in the next n samples, and run the heads.

        Args:
            times: (n,), the video's seconds.
            inputs: an `Observation`'s vitals, robot, context and moves.

        Returns:
            The heads' outputs, and the (n,) seconds since each sample's predecessor, which are
            infinite for the first.
        """
        gaps = np.diff(times, prepend=self._last_time)
        self._last_time = times[-1]
        return self._head_outputs(self._memory, features, times, inputs), gaps

    @torch.no_grad()
    def answer(
        self, outputs: HeadOutputs, gaps: np.ndarray, times: np.ndarray, forecast: bool = True
    ) -> Answers:
        """Turn what `observe` gave into probabilities, filter the step, and forecast."""
        answers = self._network.answers(outputs)
        if self._network.shows_surprise:
            answers = replace(answers, surprise=self._surprise(outputs, gaps))
        if self._step_filter is not None and answers.step_evidence is not None:
            steps = self._step_filter(answers.step_evidence, gaps, times)
            answers = replace(answers, step=steps)
            if forecast and outputs.forecast is not None:
                answers = replace(answers, **self._forecasts(outputs.forecast, steps.numpy()))
        return answers

    @torch.no_grad()
    def peek(self, features: FrameFeatures, times: np.ndarray, inputs: Sequence[Tensor]) -> Answers:
        """`Network.answers` for frames between two samples, which are not remembered."""
        memory = copy.copy(self._memory)
        return self._network.answers(self._head_outputs(memory, features, times, inputs))

    def offline_steps(self, times: np.ndarray, log_probs: np.ndarray) -> np.ndarray:
        """The steps' probabilities (N, steps), given the whole video's past and future.

        Args:
            times: (N,), of all its samples.
            log_probs: (N, steps), all the `step_evidence` that `answer` gave.
        """
        assert isinstance(self._step_filter, ChainFilter)
        return self._step_filter.smoothed(times, log_probs)

    @torch.no_grad()
    def _head_outputs(
        self, memory: Memory, features: FrameFeatures, times: np.ndarray, inputs: Sequence[Tensor]
    ) -> HeadOutputs:
        now = torch.tensor(times, dtype=torch.float32, device=self._network.device)
        clock = now + (torch.nan if self._starts_at is None else self._starts_at)
        observation = Observation(features, memory.add(features, now), clock, *inputs)
        return self._network.head_outputs(observation)

    def _surprise(self, outputs: HeadOutputs, gaps: np.ndarray) -> Tensor:
        """The RMS error (n,) of each state as predicted from the one before, or 0 after a gap."""
        network = self._network
        states = outputs.state
        assert network.world is not None and states is not None
        first = states[:1] if self._last_state is None else self._last_state
        self._last_state = states[-1:]
        predicted = network.world(torch.cat([first, states[:-1]]), outputs.world_action)
        follows = torch.from_numpy(are_adjacent(gaps, network.config.vocabulary.sample_rate))
        return (predicted - states).square().mean(1).sqrt().cpu() * follows

    def _forecasts(self, outputs: Tensor, steps: np.ndarray) -> dict[str, Tensor]:
        """The step chain's forecasts blended with the forecast head's, and that head's baseline."""
        assert isinstance(self._step_filter, ChainFilter)
        config = self._network.config
        by_chain = self._step_filter.forecasts()
        by_head = ForecastHead.answers(outputs)
        blended: dict[str, np.ndarray] = {}
        alone: dict[str, np.ndarray] = {}
        for name in config.vocabulary.forecasts:
            with_world, alone[name] = by_head[name].cpu().numpy()
            share = self._network.calibration[CHAIN_SHARES[name]] if config.heads.world_model else 0
            blended[name] = share * by_chain[name] + (1 - share) * with_world
        rate = config.vocabulary.sample_rate
        forecasts = consistent_forecasts(blended, steps, rate)
        for key, values in consistent_forecasts(alone, steps, rate).items():
            forecasts[FORECASTS_ALONE[key]] = values
        return {name: torch.from_numpy(values) for name, values in forecasts.items()}


def consistent_forecasts(
    answers: dict[str, np.ndarray], steps: np.ndarray, rate: float
) -> dict[str, np.ndarray]:
    """The forecasts among `answers`, changed so that they agree with each other and the step.

    What comes next is not the present step. The last step ends with the operation, and any other
    leaves at least a sample for the one after it.

    Args:
        steps: (n, C), the present step's probabilities.
        rate: Samples a second.
    """
    names = ("next_step", "step_change", "remaining")
    agreed = {name: answers[name].astype(np.float32) for name in names if name in answers}
    is_last = np.zeros(len(steps), bool)
    if "next_step" in agreed:
        agreed["next_step"] = other_than_present(agreed["next_step"], steps)
        is_last = agreed["next_step"].argmax(1) == steps.shape[1]
    if "step_change" in agreed and "remaining" in agreed:
        remaining = agreed["remaining"]
        before_the_end = np.minimum(agreed["step_change"], remaining - 1 / rate / 60)
        minutes = np.where(is_last, remaining, before_the_end)
        agreed["step_change"] = minutes.clip(0, STEP_CHANGE_CAP)
    return agreed


def other_than_present(next_steps: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Probabilities (n, C + 1) of what comes next, given that the likeliest of (n, C) is now."""
    others = (next_steps + 1e-9) * (np.arange(next_steps.shape[1]) != steps.argmax(1)[:, None])
    return others / others.sum(1, keepdims=True)
