"""The course of one operation: the step filter, the counted waits, and System 2's corrections.

The work is small and sequential, so it is done on the CPU.
"""

import copy
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medosjepa.core.constants import STEP_CHANGE_CAP
from medosjepa.core.settings.medos import Vocabulary
from medosjepa.medos.answers import Answers
from medosjepa.medos.calibration import Calibration
from medosjepa.medos.course.step_chain import ChainFilter, stages_in_each
from medosjepa.medos.course.system2 import Remembering, System2
from medosjepa.medos.course.waits import LATER, SHAPES, SOON, Waits

CLOCKS = 4  # among System 2's inputs
_FLOOR = 0.01  # it is added to a class's probability, so that a correction can overrule it
_EVIDENCE_WEIGHT = 0.5  # of a sample's own log-probabilities, in System 2's belief

Module = TypeVar("Module", bound=nn.Module)


class Anticipation(nn.Module):
    """What follows each of the step chain's stages, as counted from the training labels."""

    next_steps: Tensor  # (N, steps + 1), probabilities; the last is of the end

    def __init__(self, stages: int, vocabulary: Vocabulary) -> None:
        super().__init__()
        # The step's end, and then all that the vocabulary anticipates.
        self.soon = Waits(stages, 1 + len(vocabulary.anticipated), SOON)
        self.remaining = Waits(stages, 1, LATER)
        count = len(vocabulary.steps) + 1
        self.register_buffer("next_steps", torch.full((stages, count), 1 / count))

    def priors(self, beliefs: Tensor) -> dict[str, Tensor]:
        """The forecasts before System 2, given the stages' probabilities (n, N)."""
        return {
            "next_step": beliefs @ self.next_steps,
            "soon": self.soon.hazards(beliefs),
            "remaining": self.remaining.hazards(beliefs),
        }


def corrected_widths(vocabulary: Vocabulary) -> dict[str, int]:
    """The answers that System 2 corrects, with the number of its outputs for each."""
    steps = len(vocabulary.steps)
    # A step has one output of its own, and one for each of its stages.
    sizes = {
        "step": steps * (1 + stages_in_each(steps)),
        "action": len(vocabulary.actions),
        "risk": 1,
    }
    widths: dict[str, int] = {
        head: size for head, size in sizes.items() if head in vocabulary.heads
    }
    if "next_step" in vocabulary.forecasts:
        widths["next_step"] = steps + 1
    if vocabulary.forecasts:
        widths["soon"] = SHAPES * (1 + len(vocabulary.anticipated))
    if "remaining" in vocabulary.forecasts:
        widths["remaining"] = SHAPES
    return widths


def is_one_of_many(name: str, vocabulary: Vocabulary) -> bool:
    """Whether an answer's probabilities sum to 1. Otherwise each is of a yes or a no."""
    return name in ("step", "next_step") or (name == "action" and not vocabulary.action_groups)


def corrected(
    answers: dict[str, Tensor],
    corrections: dict[str, Tensor],
    vocabulary: Vocabulary,
    ahead: Anticipation | None,
) -> dict[str, Tensor]:
    """System 2's own probabilities, from `Prior.answers` and its (..., n, outputs) corrections.

    Its "beliefs" in the stages start from each sample's evidence, and not from the step chain's. A
    memory that may lean on the chain learns to, and then follows it where it has run ahead.
    """
    first = next(iter(corrections.values()))
    found = {"beliefs": torch.ones_like(first[..., :1])}
    if "step" in corrections:
        by_step = corrections["step"].unflatten(-1, (len(vocabulary.steps), -1))
        evidence = _EVIDENCE_WEIGHT * (answers["evidence"][..., None] + _FLOOR).log()
        logits = evidence + by_step[..., :1] + by_step[..., 1:]
        found["beliefs"] = logits.flatten(-2).softmax(-1)
        found["step"] = found["beliefs"].view_as(logits).sum(-1)
    priors = answers | (ahead.priors(found["beliefs"]) if ahead else {})
    for name in (name for name in corrections if name != "step"):
        prior, correction = priors[name], corrections[name]
        if ahead and name in ("soon", "remaining"):
            correction = correction.unflatten(-1, (-1, SHAPES)) @ getattr(ahead, name).shapes
        if is_one_of_many(name, vocabulary):
            found[name] = ((prior + _FLOOR / prior.shape[-1]).log() + correction).softmax(-1)
        else:
            found[name] = (prior.logit(1e-5) + correction).sigmoid()
    return found


def blended(
    answers: dict[str, Tensor],
    learned: dict[str, Tensor],
    trusts: dict[str, float],
    ahead: Anticipation | None,
) -> dict[str, Tensor]:
    """`Prior.answers` and the forecasts, each with its share of what System 2 has `learned`."""
    beliefs = answers["beliefs"]
    if "step" in learned:
        beliefs = torch.lerp(beliefs, learned["beliefs"], trusts["step"])
    found = answers | (ahead.priors(beliefs) if ahead else {})
    shares = {name: trust for name, trust in trusts.items() if name in learned}
    return found | {name: torch.lerp(found[name], learned[name], shares[name]) for name in shares}


def seen_widths(vocabulary: Vocabulary) -> tuple[int, int]:
    """How many answers System 2 sees, and of how many things it is told their time so far."""
    steps = len(vocabulary.steps) if "step" in vocabulary.heads else 0
    actions = (
        len(vocabulary.instruments or vocabulary.actions) if "action" in vocabulary.heads else 0
    )
    timed = steps + actions
    return timed + ("risk" in vocabulary.heads), timed + len(vocabulary.switches)


class Course(Protocol):
    """It is given the answers for one video's samples in order, and adds what depends on time."""

    def __call__(self, answers: Answers, gaps: Tensor, times: Tensor) -> Answers:
        """`gaps` (n,) are the seconds since the previous sample, and infinite for the first."""


class Prior(NamedTuple):
    """What is known of n samples before System 2."""

    # Probabilities (n, k): of the step, the actions and the risk, the step head's "evidence", and
    # the step chain's "beliefs" in its stages, of which there is one without steps.
    answers: dict[str, Tensor]
    inputs: Tensor  # (n, inputs), System 2's


class LearnedCourse:
    """The `Course` of a MedOS. Its parts' `state`s have all that it knows, and start as zeros.

    Args:
        start: the seconds of the operation that have passed at the video's time 0, or NaN.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        calibration: Calibration,
        step_filter: ChainFilter | None,
        ahead: Anticipation | None,
        system2: System2 | None,
        start: Tensor,
    ) -> None:
        self._vocabulary = vocabulary
        self.start = start
        self.step_filter = step_filter
        self.ahead = ahead and _on_cpu(ahead)
        self._trusts = {name: calibration[f"trust_{name}"] for name in corrected_widths(vocabulary)}
        self.memory = None
        if system2 and any(self._trusts.values()):
            self.memory = Remembering(_on_cpu(system2), int(system2.stride))
        groups = torch.tensor(vocabulary.action_groups.get("ap_i", ()))
        self._is_instruments = groups[:, None] == groups.unique()  # (actions, instruments)
        # The samples so far, and those in each step and with each instrument.
        self.state = {"tallies": torch.zeros(1 + seen_widths(vocabulary)[1], dtype=torch.float64)}

    def __call__(self, answers: Answers, gaps: Tensor, times: Tensor) -> Answers:
        vocabulary, ahead = self._vocabulary, self.ahead
        prior = self.prior(answers, gaps, times)
        learned = {}
        if self.memory:
            members = corrected(prior.answers, self.memory(prior.inputs), vocabulary, ahead)
            learned = {name: each.mean(0) for name, each in members.items()}
        found = blended(prior.answers, learned, self._trusts, ahead)
        changes: dict[str, Tensor] = {
            name: found[name] for name in ("step", "action") if name in found
        }
        if "step" in found:
            changes["step_prior"] = prior.answers["step"]
        if "risk" in found:
            changes["risk"] = found["risk"][:, 0]
        if ahead:
            changes |= self._forecasts(ahead, found, answers)
        return replace(answers, **changes)

    def prior(self, answers: Answers, gaps: Tensor, times: Tensor) -> Prior:
        """The first half of a call."""
        assert answers.observed is not None and answers.switches is not None
        found, timed, seen = {"beliefs": torch.ones(len(times), 1)}, [], []
        if self.step_filter and answers.step_evidence is not None:
            found["beliefs"], found["step"] = self.step_filter(answers.step_evidence, gaps, times)
            found["evidence"] = answers.step_evidence.cpu().exp()
            timed.append(found["evidence"])
        if answers.action is not None:
            found["action"] = answers.action.cpu()
            timed.append(self._instruments(found["action"]))
        if answers.risk is not None:
            found["risk"] = answers.risk.cpu()[:, None]
            seen.append(found["risk"].logit(1e-5))
        counted = torch.cat([torch.ones(len(times), 1), *timed, answers.switches.cpu()], 1)
        tallies = self.state["tallies"] + counted.nan_to_num().double().cumsum(0)
        self.state["tallies"] = tallies[-1]
        clock = (times + self.start)[:, None]
        clocks = torch.cat([clock, (clock + 1).log(), clock.isnan().double()], 1)
        inputs = [*timed, *seen, answers.observed.cpu(), (tallies / 10 + 1).log(), clocks]
        return Prior(found, torch.cat([each.float() for each in inputs], 1))

    def _instruments(self, actions: Tensor) -> Tensor:
        """Each instrument's probability, from its triplets'. Other actions stay as they are."""
        if not self._vocabulary.action_groups:
            return actions
        return (actions[..., None] * self._is_instruments).amax(1)

    def _forecasts(
        self, ahead: Anticipation, found: dict[str, Tensor], answers: Answers
    ) -> dict[str, Tensor]:
        vocabulary = self._vocabulary
        assert answers.switches is not None
        soon = ahead.soon.estimates(found["soon"])
        remaining = ahead.remaining.estimates(found["remaining"])
        forecasts = {"next_step": found["next_step"], "step_change": soon[:, 0, 1]}
        forecasts["remaining"] = remaining[:, 0, 1]
        forecasts = {name: forecasts[name] for name in vocabulary.forecasts if name != "until"}
        if "remaining" in forecasts:
            forecasts |= {"remaining_low": remaining[:, 0, 0], "remaining_high": remaining[:, 0, 2]}
        if "until" in vocabulary.forecasts:
            # `consistent` knows the present step, which hindsight may still change.
            steps = [0 * found["step"]] if "step" in found else []
            instruments = [self._instruments(found["action"])] if vocabulary.instruments else []
            is_present = torch.cat([*steps, *instruments, answers.switches.cpu()], 1) >= 0.5
            until = soon[:, 1:] * ~is_present[..., None]
            forecasts |= dict(
                zip(("until_low", "until", "until_high"), until.unbind(2), strict=True)
            )
        return forecasts


def consistent(answers: Answers, rate: float) -> Answers:
    """The answers, with forecasts that agree with each other and with the likeliest step.

    What comes next is not the present step. The last step ends with the operation, and any other
    leaves at least a sample for the one after it. That one begins when the present one ends, and
    no step before. Nothing begins after the operation's end. Each interval holds its estimate.

    Args:
        rate: Samples a second.
    """
    following, change, remaining = answers.next_step, answers.step_change, answers.remaining
    if answers.step is None or following is None or change is None:
        return answers
    count = answers.step.shape[1]
    is_now = F.one_hot(answers.step.argmax(1), count + 1) > 0
    following = F.normalize((following + 1e-9) * ~is_now, p=1)
    is_last = following.argmax(1) == count
    until, low, high = answers.until, answers.until_low, answers.until_high
    if until is not None:  # the present step ends, at the latest, when another is announced
        others = torch.where(is_now[:, :count], STEP_CHANGE_CAP, until[:, :count])
        change = torch.minimum(change, others.amin(1))
    if remaining is not None:
        before_the_end = torch.minimum(change, remaining - 1 / rate / 60)
        change = torch.where(is_last, remaining, before_the_end).clamp(0.0, STEP_CHANGE_CAP)
    answers = replace(answers, next_step=following, step_change=change)
    if until is None or low is None or high is None:
        return answers
    padding = (0, until.shape[1] - count)
    is_step = torch.arange(until.shape[1]) < count
    until = torch.where(is_step, torch.maximum(until, change[:, None]), until)
    is_next = F.pad(F.one_hot(following.argmax(1), count + 1)[:, :count], padding) > 0
    until = torch.where(is_next, change[:, None], until)
    if remaining is not None:  # the cap also stands for never
        until = torch.where(
            until < STEP_CHANGE_CAP - 1e-3, torch.minimum(until, remaining[:, None]), until
        )
    is_waiting = 1 - F.pad(is_now[:, :count].float(), padding)
    bounds = {"until_low": torch.minimum(low, until), "until_high": torch.maximum(high, until)}
    return replace(
        answers, **{k: each * is_waiting for k, each in (bounds | {"until": until}).items()}
    )


def _on_cpu(module: Module) -> Module:
    return module if next(module.buffers()).device.type == "cpu" else copy.deepcopy(module).cpu()
