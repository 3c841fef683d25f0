"""Training System 2, and deciding how far to trust it.

It learns to correct answers on videos that the heads were not trained on, since those have the
mistakes of a new patient (stacking: Wolpert, Neural Networks 1992). Each of its members in turn
leaves some patients out, and those decide its share of each answer.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from medosjepa.finetuning.held_out.choosing import clearly_best
from medosjepa.finetuning.held_out.passes import HeldOut
from medosjepa.medos.course.learned import (
    Anticipation,
    LearnedCourse,
    Prior,
    blended,
    corrected,
    is_one_of_many,
)
from medosjepa.medos.course.system2 import MEMBERS, Member, System2
from medosjepa.medos.model import MedOS

_LSTM_STEPS = 300  # in a typical video, which sets the stride
_MIN_STEPS = 100  # of training
_STEPS_A_VIDEO = 7  # more
_BATCH = (8, 4)  # whole videos, and stretches
_ROWS = 64  # samples of each that are in the loss
_JUDGED_ROWS = 500
_LEARNING_RATE = 1e-2
# Without these three, tens of operations are soon learned by heart.
_WEIGHT_DECAY = 1.5
_DROPOUT = 0.3  # before the read-out
_NOISE = 0.8  # standard deviations, by which each input is shifted for a whole pass
_WEIGHTS = {
    "step": 1.0,
    "action": 0.5,
    "risk": 3.0,
    "next_step": 0.3,
    "soon": 3.0,
    "remaining": 0.3,
}
_TRUSTS = (0.0, 0.25, 0.5, 0.75, 1.0)
_CONFIDENCE = 0.85  # that a share gains, or it stays 0. This is about one standard error
_STRETCH_WEIGHT = 0.05  # in choosing a share. Stretches are many, and have far more errors
_COVERAGE = 0.8  # of an interval
_TAILS = torch.tensor([0.3, 0.25, 0.2, 0.17, 0.14, 0.12, 0.1, 0.08, 0.06, 0.04, 0.02, 0.01, 0.003])


@dataclass
class _Lesson:
    """One pass, as System 2 sees it, with its labels."""

    patient: int
    is_whole: bool
    ahead: Anticipation | None  # of the model that did not train on this patient
    prior: Prior
    targets: dict[str, Tensor]  # class indices, yes or no, or minutes. Unknown is < 0 or NaN
    means: Tensor | None = None  # (steps, inputs), of each `stride` samples

    def answers(self, rows: Tensor) -> dict[str, Tensor]:
        return {name: values[rows] for name, values in self.prior.answers.items()}


class Teacher:
    """It trains one model's System 2 on the CPU, from passes that come with their patients."""

    def __init__(self, model: MedOS, passes: Sequence[tuple[int, HeldOut]], seed: int) -> None:
        self._model = model
        self._vocabulary = model.config.vocabulary
        self._rng = np.random.default_rng(seed)
        self._lessons = [_lesson(patient, each) for patient, each in passes]
        self._ahead = self._lessons[0].ahead  # for its bins, which all share
        self._aheads = list(dict.fromkeys(each.ahead for each in self._lessons))
        patients = sorted({each.patient for each in self._lessons})
        self._folds = min(MEMBERS, len(patients))
        self._fold_of = {patient: index % self._folds for index, patient in enumerate(patients)}

    def teach(self, progress: Callable[[float], None]) -> None:
        """Train System 2, set its shares, and then the widths of the intervals."""
        model, system = self._model, self._model.system2
        judged = [(each, _spread(len(each.prior.inputs))) for each in self._lessons]
        learned: list[dict[str, Tensor]] = [{} for _ in judged]
        trusts = dict.fromkeys(system.outputs, 0.0) if system else {}

        def blends() -> list[dict[str, Tensor]]:
            return [
                blended(lesson.answers(rows), own, trusts, lesson.ahead)
                for (lesson, rows), own in zip(judged, learned, strict=True)
            ]

        if system is not None and self._folds > 1:
            self._train(system.cpu().requires_grad_(), progress)
            system.requires_grad_(False)
            learned = [
                self._answers(system, self._fold_of[lesson.patient], [lesson], rows[None])
                for lesson, rows in judged
            ]
            system.to(model.device)
            for name in trusts:  # the step is first, since the forecasts follow from it
                pairs = [(own[name], new[name]) for own, new in zip(blends(), learned, strict=True)]
                trusts[name] = model.calibration[f"trust_{name}"] = self._trust(name, judged, pairs)
        answers = blends()
        for name in ("soon", "remaining") if model.anticipation else ():
            hazards = torch.cat([each[name] for each in answers])
            minutes = torch.cat([lesson.targets[name][rows] for lesson, rows in judged])
            is_whole = (
                torch.cat([torch.full_like(rows, lesson.is_whole) for lesson, rows in judged]) > 0
            )
            tail = self._tail(name, hazards[is_whole], minutes[is_whole])
            getattr(model.anticipation, name).tail.fill_(tail)

    def _train(self, system: System2, progress: Callable[[float], None]) -> None:
        wholes = [each for each in self._lessons if each.is_whole]
        stride = math.ceil(np.median([len(each.prior.inputs) for each in wholes]) / _LSTM_STEPS)
        system.stride.fill_(stride)
        system.scale.fit(torch.cat([each.prior.inputs[::stride] for each in wholes]))
        for lesson in self._lessons:
            inputs = lesson.prior.inputs.copy_(system.scale(lesson.prior.inputs))
            padded = nn.functional.pad(inputs, (0, 0, 0, -len(inputs) % stride))
            lesson.means = padded.unflatten(0, (-1, stride)).mean(1)
        steps = _MIN_STEPS + _STEPS_A_VIDEO * len(wholes) // 2  # each video has two whole passes
        for number, member in enumerate(system.members):
            own = [e for e in self._lessons if self._fold_of[e.patient] != number % self._folds]
            kinds = [[each for each in own if each.is_whole == kind] for kind in (True, False)]
            optimiser = torch.optim.AdamW(
                member.parameters(), weight_decay=_WEIGHT_DECAY, fused=True
            )
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _LEARNING_RATE, steps)
            for step in range(steps):
                batch = [
                    kind[n]
                    for kind, size in zip(kinds, _BATCH, strict=True)
                    for n in self._rng.integers(len(kind), size=size)
                ]
                batch.sort(key=lambda each: self._aheads.index(each.ahead))
                lengths = np.array([[len(each.prior.inputs)] for each in batch])
                rows = torch.from_numpy(self._rng.integers(lengths, size=(len(batch), _ROWS)))
                losses = []
                answers = self._answers(system, number, batch, rows, _NOISE)
                for name in system.outputs:
                    targets = [
                        each.targets[name][own] for each, own in zip(batch, rows, strict=True)
                    ]
                    losses.append(
                        _WEIGHTS[name] * self._surprisal(name, answers[name], torch.cat(targets))
                    )
                optimiser.zero_grad()
                torch.stack(losses).sum().backward()
                nn.utils.clip_grad_norm_(member.parameters(), 1)
                optimiser.step()
                schedule.step()
                progress((number + (step + 1) / steps) / MEMBERS)

    def _answers(
        self, system: System2, number: int, batch: list[_Lesson], rows: Tensor, noise: float = 0
    ) -> dict[str, Tensor]:
        """One member's answers for (B, R) rows of B lessons, each (B * R, ...)."""
        member = system.members[number]
        assert isinstance(member, Member)
        means = nn.utils.rnn.pad_sequence([each.means for each in batch], batch_first=True)  # type: ignore[misc]
        pairs = list(zip(batch, rows, strict=True))
        present = torch.stack([lesson.prior.inputs[own] for lesson, own in pairs])
        if noise:
            shift = noise * torch.randn(len(batch), 1, means.shape[2])
            means, present = means + shift, present + shift
        remembered = nn.functional.pad(member.lstm(means)[0], (0, 0, 1, 0))
        remembered = remembered.take_along_dim(rows[..., None] // system.stride, 1)
        if noise:
            remembered = nn.functional.dropout(remembered, _DROPOUT)
            present = nn.functional.dropout(present, _DROPOUT)
        corrections = member.corrections(remembered, present)
        # Passes of one inner fold share their counts, and so are corrected together.
        parts = [
            corrected(
                _joined([batch[n].answers(rows[n]) for n in own]),
                system.by_answer(corrections[own].flatten(0, 1)),
                self._vocabulary,
                batch[own[0]].ahead,
            )
            for _, run in itertools.groupby(range(len(batch)), lambda n: batch[n].ahead)
            if (own := list(run))
        ]
        return _joined(parts)

    def _surprisal(self, name: str, probs: Tensor, targets: Tensor) -> Tensor:
        """The mean negative log-likelihood of the known targets, and 0 if there are none."""
        if is_one_of_many(name, self._vocabulary):
            known = targets >= 0
            errors = -(probs.gather(1, targets.clamp(min=0)[:, None])[:, 0] + 1e-6).log()
            return (errors * known).sum() / known.sum().clamp(min=1)
        count = targets.isfinite().any(1).sum()
        if name in ("soon", "remaining"):
            count, targets = (targets > 0).sum(), getattr(self._ahead, name).outcomes(targets)
        known = targets.isfinite().float()
        errors = nn.functional.binary_cross_entropy(
            probs.clamp(1e-6, 1 - 1e-6), targets.nan_to_num(), known, reduction="sum"
        )
        return errors / count.clamp(min=1)

    def _trust(
        self, name: str, judged: list[tuple[_Lesson, Tensor]], pairs: list[tuple[Tensor, Tensor]]
    ) -> float:
        """The share with the least loss, if it is clearly better than none."""
        by_patient: dict[int, list[list[float]]] = {}
        for (lesson, rows), pair in zip(judged, pairs, strict=True):
            targets = lesson.targets[name][rows]
            losses = [self._error(name, torch.lerp(*pair, trust), targets) for trust in _TRUSTS]
            weight = 1 if lesson.is_whole else _STRETCH_WEIGHT
            by_patient.setdefault(lesson.patient, []).append([weight * each for each in losses])
        table = np.array([np.sum(each, 0) for each in by_patient.values()])
        return _TRUSTS[clearly_best(table, 0, _CONFIDENCE)]

    def _error(self, name: str, probs: Tensor, targets: Tensor) -> float:
        if not is_one_of_many(name, self._vocabulary):
            return float(self._surprisal(name, probs, targets))
        # The Brier score is bounded, so one video that is confidently wrong does not decide.
        errors = (probs - torch.eye(probs.shape[1])[targets.clamp(min=0)]).square().sum(1)
        return float((errors * (targets >= 0)).mean())

    def _tail(self, name: str, hazards: Tensor, minutes: Tensor) -> float:
        """The narrowest interval that holds enough held-out waits, as in conformal prediction."""
        waits = getattr(self._ahead, name)
        last = float(waits.edges[-1]) - 1e-3
        for tail in _TAILS:
            low, high = waits.quantiles(hazards, torch.stack([tail, 1 - tail])).unbind(2)
            truth = minutes.clamp(max=last)
            # An interval of nothing but the cap is nearly always right, and would flatter the rest.
            counts = (truth > 0) & ((truth < last) | (low < last))
            is_inside = (low.clamp(max=last) <= truth) & (truth <= high)
            if is_inside[counts].sum() >= _COVERAGE * counts.sum() > 0:
                break
        return float(tail)


@torch.no_grad()
def _lesson(patient: int, held_out: HeldOut) -> _Lesson:
    model, labels = held_out.model, held_out.labels
    course = model.new_course(torch.tensor(held_out.start, dtype=torch.float64))
    assert isinstance(course, LearnedCourse)
    times = labels.times[held_out.rows].cpu().double()
    gaps = times.diff(prepend=times[:1] - math.inf)
    prior = course.prior(model.answers(held_out.outputs), gaps, times)
    targets = {
        "step": labels.step,
        "action": labels.action,
        "risk": labels.risk[:, None],
        "next_step": labels.next_step,
        "soon": labels.soon,
        "remaining": labels.remaining[:, None],
    }
    targets = {name: values[held_out.rows].cpu() for name, values in targets.items()}
    return _Lesson(patient, held_out.is_whole, course.ahead, prior, targets)


def _joined(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([each[name] for each in parts]) for name in parts[0]}


def _spread(count: int) -> Tensor:
    return torch.arange(0, count, math.ceil(count / _JUDGED_ROWS))
