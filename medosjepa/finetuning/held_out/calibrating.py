"""Fitting a model's `Calibration` to answers on videos that were not trained on."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from medosjepa.compute.distributed import single_process
from medosjepa.finetuning.held_out.choosing import clearly_best
from medosjepa.finetuning.held_out.passes import HeldOut
from medosjepa.finetuning.loss import label_terms
from medosjepa.medos.calibration import DIRECT_SHARES, Calibration
from medosjepa.medos.course.step_chain import USUAL_EVIDENCE, tempered
from medosjepa.medos.course.system2 import System2
from medosjepa.medos.model import MedOS

_SHARES = np.array([0, 0.25, 0.5, 0.75, 1])
# The `evidence_seconds` to try, as fractions of a typical step's duration.
_EVIDENCE = (1 / 32, 1 / 16, USUAL_EVIDENCE, 1 / 4)
# Steps in a strict order gain from a whole `step_memory`, and gestures from one that forgets.
_FORGETFUL = (0.4, 1e-4)  # that memory, and its fraction
# That a choice beats the usual one. A few patients may share a camera, so the deep path can win on
# all of them, and then lose 50 points on the next.
_CONFIDENCE = 0.975
_TEMPERATURES = np.geomspace(0.5, 16, 21)
_MAX_SAMPLES = 100_000  # in all passes, on which the step filter is chosen
_SCORED_SAMPLES = 300  # of each pass


@torch.no_grad()
def calibrate(calibration: Calibration, passes: Sequence[tuple[int, HeldOut]]) -> None:
    """Choose each number by its loss on `hold_out`'s passes, which come with their patients.

    Without labels for it, a number is kept.
    """
    calibration["is_fitted"] = 1.0
    for head in ("action", "risk", "waypoints"):
        if labelled := [video for _, video in passes if video.labels.counts.get(head)]:
            losses = [[_loss(video, head, share) for share in _SHARES] for video in labelled]
            calibration[DIRECT_SHARES[head]] = _best(_SHARES, losses)
    # A video whose steps are all unknown to the model says nothing either.
    with_steps = [
        (patient, each)
        for patient, each in passes
        if "step" in each.outputs.readouts and (each.labels.step >= 0).any()
    ]
    if with_steps:
        before = np.cumsum([0, *(each.labels.lengths[0] for _, each in with_steps)])
        patients, videos = zip(*with_steps[: int(np.sum(before < _MAX_SAMPLES))], strict=True)
        _calibrate_steps(calibration, [*map(_Steps, videos)], np.array(patients))


def describe_blend(model: MedOS) -> str:
    """A sentence on how a model's read-outs are blended, if it has any."""
    if not model.readouts:
        return ""
    shares = ", ".join(f"{head} {model.direct_share(head):.0%}" for head in model.readouts)
    if model.calibration["is_fitted"]:
        text = f"Calibrated on held-out videos. The linear read-outs' shares: {shares}."
        if isinstance(model.system2, System2):
            trusts = (f"{n} {model.calibration[f'trust_{n}']:.0%}" for n in model.system2.outputs)
            text += f" System 2's: {', '.join(trusts).replace('soon', 'waits')}."
        return text
    return (
        "Not calibrated, which takes validation videos, or two training videos and 100 steps. The "
        f"linear read-outs' shares: {shares}."
    )


def _loss(video: HeldOut, head: str, share: float) -> float:
    """A head's training loss, for one blend of its two paths."""
    deep, direct = video.outputs.readouts[head]
    blend = torch.lerp(deep, direct, share).expand(2, -1, -1)
    rows = torch.arange(blend.shape[1], device=blend.device)
    with single_process():
        (loss,) = label_terms(video.model, {head: blend}, video.labels, rows).values()
    return float(loss)


class _Steps:
    """One held-out video under its own model's step chain."""

    def __init__(self, video: HeldOut) -> None:
        assert video.model.step_chain is not None
        self.video = video
        self.chain = video.model.chain_inference
        self.typical_seconds = float(video.model.step_chain.typical_seconds)
        self._times = video.labels.times.cpu().double()
        self.gaps = self._times.diff(prepend=self._times[:1] - math.inf)
        truth = video.labels.step.cpu()
        rows = (truth >= 0).nonzero()[:, 0]
        self._rows = rows[:: math.ceil(len(rows) / _SCORED_SAMPLES)]
        self._truth = torch.eye(len(video.model.step_chain.prior))[truth[self._rows]]

    def filtered(
        self, shares: Sequence[float], memory: float, seconds: Sequence[float]
    ) -> tuple[Tensor, Tensor]:
        """The beliefs and likelihoods (K, N, stages) of K candidates, in one loop over the samples.

        Either the direct path's `shares` or the evidence's `seconds` has K values, the other one.
        """
        deep, direct = self.video.outputs.readouts["step"].cpu().double()
        chain = self.chain(memory)
        log_probs = deep.lerp(direct, deep.new_tensor(shares)[:, None, None]).log_softmax(-1)
        likelihoods = chain.likelihoods(log_probs, self.gaps, deep.new_tensor(seconds)[:, None])
        start = chain.start(self._times[0] + self.video.start)
        return chain.filtered(start, likelihoods, self.gaps), likelihoods

    def briers(self, beliefs: Tensor) -> np.ndarray:
        """The Brier scores (..., temperatures) of (..., N, stages).

        It is bounded, so unlike the log loss it is not dominated by one bad video.
        """
        probs = self.chain(1.0).steps(beliefs[..., self._rows, :])
        errors = [(tempered(probs, each) - self._truth).square() for each in _TEMPERATURES]
        return torch.stack([each.sum(-1).mean(-1) for each in errors], -1).nan_to_num(2).numpy()


def _calibrate_steps(calibration: Calibration, videos: list[_Steps], patients: np.ndarray) -> None:
    typical_seconds = float(np.median([video.typical_seconds for video in videos]))
    fixed_share = videos[0].video.model.config.heads.direct_share
    shares = _SHARES.tolist() if fixed_share is None else [fixed_share]

    def briers(shares: list[float], memory: float, fractions: Sequence[float]) -> np.ndarray:
        """(passes, candidates, temperatures)"""
        seconds = [fraction * typical_seconds for fraction in fractions]
        return np.array([each.briers(each.filtered(shares, memory, seconds)[0]) for each in videos])

    def by_patient(table: np.ndarray) -> np.ndarray:
        """(patients, candidates), each at its best temperature."""
        losses = table[:, range(table.shape[1]), table.mean(0).argmin(1)]
        return np.array([losses[patients == each].mean(0) for each in np.unique(patients)])

    memory, fraction = _FORGETFUL
    whole = by_patient(briers(shares[-1:], 1.0, _EVIDENCE))
    if whole.mean(0).min() <= by_patient(briers(shares[-1:], memory, [fraction])).mean():
        usual = _EVIDENCE.index(USUAL_EVIDENCE)
        memory, fraction = 1.0, _EVIDENCE[clearly_best(whole, usual, _CONFIDENCE)]
    table = briers(shares, memory, [fraction])
    chosen = clearly_best(by_patient(table), len(shares) - 1, _CONFIDENCE)
    share, seconds = shares[chosen], fraction * typical_seconds
    calibration["step_memory"] = memory
    calibration["direct_share_step"] = share
    calibration["evidence_seconds"] = seconds
    calibration["temperature"] = _best(_TEMPERATURES, table[:, chosen].tolist())
    offline = []
    for video in videos:
        (beliefs,), (likelihoods,) = video.filtered([share], memory, [seconds])
        smoothed = video.chain(memory).smoothed(beliefs, likelihoods, video.gaps)
        offline.append(video.briers(smoothed).tolist())
    calibration["temperature_offline"] = _best(_TEMPERATURES, offline)


def _best(candidates: np.ndarray, losses: Sequence[Sequence[float]]) -> float:
    """The candidate with the least mean loss, given each video's loss for each candidate."""
    return float(candidates[np.nan_to_num(np.mean(losses, 0), nan=np.inf).argmin()])
