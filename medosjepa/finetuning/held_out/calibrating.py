"""Fitting a model's `Calibration` to answers on videos that were not trained on."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from medosjepa.compute.distributed import single_process
from medosjepa.finetuning.held_out.passes import HeldOut
from medosjepa.finetuning.loss import label_terms
from medosjepa.medos.calibration import DIRECT_SHARES, Calibration
from medosjepa.medos.course.step_chain import tempered
from medosjepa.medos.course.system2 import System2
from medosjepa.medos.model import MedOS

_SHARES = np.array([0, 0.25, 0.5, 0.75, 1])
# For each `step_memory`, the `evidence_seconds` to try, as fractions of a typical step's duration.
# Steps in a strict order gain from a whole memory, and gestures from one that forgets.
_FILTERS = {1.0: (1 / 32, 1 / 16, 1 / 8, 1 / 4), 0.4: (1e-4,)}
_TEMPERATURES = np.geomspace(0.5, 16, 21)
_MAX_SAMPLES = 100_000  # in all passes, on which the step filter is chosen
_SCORED_SAMPLES = 300  # of each pass


@torch.no_grad()
def calibrate(calibration: Calibration, videos: Sequence[HeldOut]) -> None:
    """Choose each number by its mean loss over the videos. Without labels for it, it is kept."""
    calibration["is_fitted"] = 1.0
    for head in ("action", "risk", "waypoints"):
        if labelled := [video for video in videos if video.labels.counts.get(head)]:
            losses = [[_loss(video, head, share) for share in _SHARES] for video in labelled]
            calibration[DIRECT_SHARES[head]] = _best(_SHARES, losses)
    # A video whose steps are all unknown to the model says nothing either.
    with_steps = [
        each for each in videos if "step" in each.outputs.readouts and (each.labels.step >= 0).any()
    ]
    if with_steps:
        before = np.cumsum([0, *(each.labels.lengths[0] for each in with_steps)])
        _calibrate_steps(
            calibration, [*map(_Steps, with_steps[: int(np.sum(before < _MAX_SAMPLES))])]
        )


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

    def filtered(self, shares: Tensor, memory: float, seconds: Tensor) -> tuple[Tensor, Tensor]:
        """The beliefs and likelihoods (..., N, stages), for the direct path's (...) `shares`."""
        deep, direct = self.video.outputs.readouts["step"].cpu().double()
        log_probs = (deep + shares[..., None, None] * (direct - deep)).log_softmax(-1)
        chain = self.chain(memory)
        likelihoods = chain.likelihoods(log_probs, self.gaps, seconds[..., None])
        start = chain.start(self._times[0] + self.video.start)
        return chain.filtered(start, likelihoods, self.gaps), likelihoods

    def briers(self, beliefs: Tensor) -> np.ndarray:
        """The Brier scores (..., temperatures) of (..., N, stages).

        It is bounded, so unlike the log loss it is not dominated by one bad video.
        """
        probs = self.chain(1.0).steps(beliefs[..., self._rows, :])
        errors = [(tempered(probs, each) - self._truth).square() for each in _TEMPERATURES]
        return torch.stack([each.sum(-1).mean(-1) for each in errors], -1).nan_to_num(2).numpy()


def _calibrate_steps(calibration: Calibration, videos: list[_Steps]) -> None:
    fixed_share = videos[0].video.model.config.heads.direct_share
    directs = torch.tensor(_SHARES if fixed_share is None else [fixed_share]).double()
    typical_seconds = float(np.median([video.typical_seconds for video in videos]))
    scores: dict[tuple[float, ...], float] = {}
    for memory, fractions in _FILTERS.items():
        shares, seconds = torch.cartesian_prod(
            directs, torch.tensor(fractions).double() * typical_seconds
        ).T
        table = np.mean([v.briers(v.filtered(shares, memory, seconds)[0]) for v in videos], 0)
        for (row, column), score in np.ndenumerate(table):
            choice = (shares[row], seconds[row], _TEMPERATURES[column])
            scores[memory, *map(float, choice)] = score
    best = min(scores, key=scores.__getitem__)
    names = ("step_memory", "direct_share_step", "evidence_seconds", "temperature")
    for name, value in zip(names, best, strict=True):
        calibration[name] = value
    offline = []
    for video in videos:
        filtered = video.filtered(torch.tensor(best[1]), best[0], torch.tensor(best[2]))
        offline.append(video.briers(video.chain(best[0]).smoothed(*filtered, video.gaps)).tolist())
    calibration["temperature_offline"] = _best(_TEMPERATURES, offline)


def _best(candidates: np.ndarray, losses: Sequence[Sequence[float]]) -> float:
    """The candidate with the least mean loss, given each video's loss for each candidate."""
    return float(candidates[np.nan_to_num(np.mean(losses, 0), nan=np.inf).argmin()])
