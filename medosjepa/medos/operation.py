"""MedOS over one video, sample by sample. It uses no later frame, and its memory is bounded."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from medosjepa.core.constants import STEP_CHANGE_CAP
from medosjepa.core.errors import UserError
from medosjepa.mcjepa.frame_features import FrameFeatures
from medosjepa.medos.heads import ForecastHead, heatmap_peaks
from medosjepa.medos.interface import Observation
from medosjepa.medos.step_chain import ChainInference, Evidence, tempered
from medosjepa.video.frames import are_adjacent

if TYPE_CHECKING:
    from medosjepa.medos.model import MedOS

# Arrays with one row a sample. Each exists only if its head was trained.
#   step         (n, steps), probabilities
#   action       (n, actions), probabilities
#   risk         (n,), from 0 to 1
#   waypoints    (n, 3, 6), mm and radians
#   heatmap      (n, h, w), from 0 to 1; or `salience` in its place
#   peak         (n, 2), that map's maximum, as fractions of the width and height
#   next_step    (n, steps + 1), probabilities; the last is that the operation ends instead
#   step_change  (n,), minutes until then, up to STEP_CHANGE_CAP
#   remaining    (n,), minutes until the operation ends
#   surprise     (n,), the world model's error on this sample, in the states' standard deviations
#   state        (n, state_width), the belief state D_t
#   world_action (n, actions), the action that led to it
#   step_evidence  (n, steps), the step head's log-probabilities, before the filter
# Each forecast also has a baseline without the world model, under its name and `_alone`.
Answers = dict[str, np.ndarray]
_AS_THEY_ARE = ("state", "world_action")
MAX_START_SECONDS = 48 * 3600


def check_start(model: "MedOS", starts_at: float | None) -> None:
    """Refuse a start, in seconds, that this model cannot be given."""
    if isinstance(starts_at, str):
        raise UserError(f"The start, '{starts_at}', must be a number of seconds.")
    if starts_at is not None and not 0 <= starts_at <= MAX_START_SECONDS:
        raise UserError(f"The start, {starts_at:g} s, must be from 0 to 48 hours.")
    if model.is_design_1 and starts_at:
        raise UserError(
            "This model is from an earlier release, and takes every video's start for the "
            "operation's. Fine-tune again into a new folder."
        )


def chain_inference(model: "MedOS", memory: float | None = None) -> ChainInference | None:
    """Inference in the model's step chain, if it has one. `memory` replaces the calibrated one."""
    heads = model.config.heads
    if model.step_chain is None:
        return None
    assert model.calibration is not None
    if heads.step_memory is not None:
        memory = heads.step_memory
    elif memory is None:
        memory = model.calibration["step_memory"]
    return ChainInference(model.step_chain, memory * heads.system2)


class Operation:
    """What a model knows of one video so far. A shallow copy with its own `memory` is independent.

    Args:
        starts_at: the seconds of the operation that have passed at the video's time 0, if known.
    """

    def __init__(self, model: "MedOS", starts_at: float | None) -> None:
        check_start(model, starts_at)
        self._model = model
        self._starts_at = 0.0 if model.is_design_1 else starts_at
        self.memory = model.new_memory()
        self._chain = chain_inference(model)
        self._last_time = -np.inf
        self._last_state: Tensor | None = None
        self._belief: np.ndarray | None = None  # over the step chain's stages
        self._evidence: Evidence = (0.0, 0)
        self._filtered: Tensor | None = None  # the same for design 1's filter

    @torch.no_grad()
    def observe(
        self, features: FrameFeatures, times: np.ndarray, inputs: Sequence[Tensor]
    ) -> tuple[dict[str, Tensor], np.ndarray]:
        """Take in the next n samples, and run the heads.

        Args:
            times: (n,), the video's seconds.
            inputs: an `Observation`'s vitals, robot, context and moves.

        Returns:
            `MedOS.head_outputs`, and the (n,) seconds since each sample's predecessor, which are
            infinite for the first.
        """
        model = self._model
        gaps = np.diff(times, prepend=self._last_time)
        self._last_time = times[-1]
        now = torch.tensor(times, dtype=torch.float32, device=model.device)
        clock = now + (torch.nan if self._starts_at is None else self._starts_at)
        recall = self.memory.add(features, now)
        return model.head_outputs(Observation(features, recall, clock, *inputs)), gaps

    @torch.no_grad()
    def answer(
        self, outputs: dict[str, Tensor], gaps: np.ndarray, times: np.ndarray, forecast: bool = True
    ) -> Answers:
        """The answers to what `observe` has just given for samples at these `times`."""
        model = self._model
        vocabulary = model.config.vocabulary
        output = model.postprocess(outputs)
        tensors = {"waypoints": output.robot_waypoints, **{k: outputs.get(k) for k in _AS_THEY_ARE}}
        if (logits := output.action_logits) is not None:
            tensors["action"] = logits.sigmoid() if vocabulary.action_groups else logits.exp()
        if output.risk_score is not None:
            tensors["risk"] = output.risk_score[:, 0]
        for name, heat in (("heatmap", output.heatmap), ("salience", output.salience)):
            if heat is not None:
                tensors[name] = heat[:, 0]
                tensors["peak"] = heatmap_peaks(outputs[name] if name == "salience" else heat)
        if output.step_logits is not None and model.step_filter is not None:
            # The first sample has none before it, so its gap runs from the video's start.
            seconds = torch.tensor(np.where(gaps < np.inf, gaps, times)).float()
            filtered = model.step_filter(self._filtered, seconds, output.step_logits.exp())
            tensors["step"] = filtered
            self._filtered = filtered[-1]
        answers = {name: each.cpu().numpy() for name, each in tensors.items() if each is not None}
        if "state" in outputs and not model.is_design_1:
            follows = are_adjacent(gaps, vocabulary.sample_rate)
            answers["surprise"] = self._surprise(outputs) * follows
        if output.step_logits is not None and self._chain is not None:
            beliefs = self._filter(output.step_logits.cpu().numpy(), gaps, times, answers)
            if forecast and "forecast" in outputs:
                answers |= self._forecasts(outputs["forecast"], beliefs, answers["step"])
        return answers

    def offline_steps(self, times: np.ndarray, log_probs: np.ndarray) -> np.ndarray:
        """The steps' probabilities (N, steps), given the whole video's past and future.

        Args:
            times: (N,), of all its samples.
            log_probs: (N, steps), all the "step_evidence" that `answer` gave.
        """
        chain = self._chain
        calibration = self._model.calibration
        assert chain is not None and calibration is not None
        gaps = np.diff(times, prepend=-np.inf)
        likelihoods = chain.likelihoods(log_probs, gaps, calibration["evidence_seconds"])
        beliefs = chain.filtered(self._first_belief(times[0]), likelihoods, gaps)
        steps = chain.steps(chain.smoothed(beliefs, likelihoods, gaps))
        return tempered(steps, calibration["temperature_offline"]).astype(np.float32)

    def _first_belief(self, time: float) -> np.ndarray:
        assert self._chain is not None
        return self._chain.start(None if self._starts_at is None else self._starts_at + time)

    def _filter(
        self, log_probs: np.ndarray, gaps: np.ndarray, times: np.ndarray, answers: Answers
    ) -> np.ndarray:
        """Add the filtered step to `answers`, and return the beliefs over the chain's stages."""
        chain = self._chain
        calibration = self._model.calibration
        assert chain is not None and calibration is not None
        likelihoods = chain.likelihoods(
            log_probs, gaps, calibration["evidence_seconds"], self._evidence
        )
        total, count = self._evidence
        self._evidence = total + log_probs.sum(0, np.float64), count + len(log_probs)
        before = self._first_belief(times[0]) if self._belief is None else self._belief
        beliefs = chain.filtered(before, likelihoods, gaps)
        self._belief = beliefs[-1]
        steps = tempered(chain.steps(beliefs), calibration["temperature"])
        answers |= {"step": steps.astype(np.float32), "step_evidence": log_probs}
        return beliefs

    def _surprise(self, outputs: dict[str, Tensor]) -> np.ndarray:
        """The root mean square error (n,) of each state, as predicted from the one before."""
        assert self._model.world is not None
        states = outputs["state"]
        first = states[:1] if self._last_state is None else self._last_state
        self._last_state = states[-1:]
        predicted = self._model.world(torch.cat([first, states[:-1]]), outputs["world_action"])
        return (predicted - states).square().mean(1).sqrt().cpu().numpy()

    def _forecasts(self, outputs: Tensor, beliefs: np.ndarray, steps: np.ndarray) -> Answers:
        """The chain's rollouts, blended with the forecast head's. Also that head's baseline."""
        model = self._model
        assert self._chain is not None and model.calibration is not None
        by_chain = self._chain.forecasts(beliefs)
        by_head = ForecastHead.answers(outputs)
        vocabulary = model.config.vocabulary
        blended: Answers = {}
        alone: Answers = {}
        for name in vocabulary.forecasts:
            with_world, alone[name] = by_head[name].cpu().numpy()
            share = model.calibration[f"chain_share_{name}"] * model.config.heads.world_model
            blended[name] = share * by_chain[name] + (1 - share) * with_world
        rate = vocabulary.sample_rate
        baseline = consistent_forecasts(alone, steps, rate)
        answers = {f"{name}_alone": values for name, values in baseline.items()}
        return consistent_forecasts(blended, steps, rate) | answers


def consistent_forecasts(answers: Answers, steps: np.ndarray, rate: float) -> Answers:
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
