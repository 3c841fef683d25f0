"""Fitting a model's `Calibration` to answers on videos that were not trained on."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from medosjepa.compute.distributed import single_process
from medosjepa.features.extraction import Chunk
from medosjepa.features.labelled_video import LabelledVideo
from medosjepa.finetuning.data.training_set import TrainingSet
from medosjepa.finetuning.loss import label_terms
from medosjepa.medos.calibration import CHAIN_SHARES, DIRECT_SHARES, Calibration
from medosjepa.medos.heads import ForecastHead, blend_paths
from medosjepa.medos.model import MedOS
from medosjepa.medos.operation import other_than_present
from medosjepa.medos.step_chain import tempered
from medosjepa.prediction.online import OnlinePredictor

_SHARES = np.array([0, 0.25, 0.5, 0.75, 1])
_SLOW_SHARES = (0.0, 0.5, 1.0)
_MIN_VIDEOS_FOR_SLOW = 4  # held out, to show that System 2's read-out helps
# For each `step_memory`, the `evidence_seconds` to try, as fractions of a typical step's duration.
# Steps in a strict order gain from a whole memory, and gestures from one that forgets.
_FILTERS = {1.0: (1 / 32, 1 / 16, 1 / 8, 1 / 4), 0.4: (1e-4,)}
_Shares = tuple[float, float]  # the direct path's, and System 2's
_TEMPERATURES = np.geomspace(0.5, 16, 21)


@dataclass(frozen=True)
class HeldOut:
    """A model's raw outputs on a video that it was not trained on."""

    model: MedOS
    outputs: dict[str, Tensor]  # (paths, N, outputs), by the name of the read-out or "forecast"
    labels: TrainingSet  # of this video alone
    starts_at: float | None  # what the model was told of the video's start


def hold_out(model: MedOS, video: LabelledVideo, chunks: Iterable[Chunk]) -> list[HeldOut]:
    """The outputs with the start given and without, since one calibration must serve both."""
    starts = (0.0, None)
    predictors = [OnlinePredictor(model, video.episode.signals, start) for start in starts]
    parts: list[dict[str, list[Tensor]]] = [{} for _ in starts]
    for chunk in chunks:
        for predictor, kept in zip(predictors, parts, strict=True):
            outputs, _ = predictor.observe(chunk)
            for name, paths in {**outputs.readouts, "forecast": outputs.forecast}.items():
                if paths is not None:
                    kept.setdefault(name, []).append(paths)
    labels = TrainingSet([video], model.config.vocabulary, model.device)
    return [
        HeldOut(model, {name: torch.cat(each, 1) for name, each in kept.items()}, labels, start)
        for start, kept in zip(starts, parts, strict=True)
    ]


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
        each for each in videos if "step" in each.outputs and (each.labels.step >= 0).any()
    ]
    if with_steps:
        _calibrate_steps(calibration, [_Steps(video) for video in with_steps])


def describe_blend(model: MedOS) -> str:
    """A sentence on how a model's read-outs are blended, if it has any."""
    if not model.readouts:
        return ""
    shares = ", ".join(f"{head} {model.direct_share(head):.0%}" for head in model.readouts)
    if model.calibration["is_fitted"]:
        return f"Calibrated on held-out videos. The linear read-outs' shares: {shares}."
    return (
        "Not calibrated, which takes validation videos, or two training videos and 100 steps. The "
        f"linear read-outs' shares: {shares}."
    )


def _loss(video: HeldOut, head: str, share: float) -> float:
    """A head's training loss, for one blend of its two paths."""
    blend = blend_paths(video.outputs[head], share).expand(2, -1, -1)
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
        self.truth = video.labels.step.cpu().numpy()
        self._times = video.labels.times.cpu().double().numpy()
        self.gaps = np.diff(self._times, prepend=-np.inf)

    def filtered(
        self, shares: _Shares, memory: float, seconds: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The beliefs and the likelihoods (..., N, stages), for `evidence_seconds` (..., 1)."""
        log_probs = blend_paths(self.video.outputs["step"], *shares).log_softmax(1).cpu().numpy()
        chain = self.chain(memory)
        likelihoods = chain.likelihoods(log_probs, self.gaps, seconds)
        start = chain.start(None if self.video.starts_at is None else float(self._times[0]))
        return chain.filtered(start, likelihoods, self.gaps), likelihoods

    def briers(self, probs: np.ndarray) -> list[float]:
        """The Brier score of (N, steps) at each of _TEMPERATURES.

        It is bounded, so unlike the log loss it is not dominated by one bad video.
        """
        known = self.truth >= 0
        truth = np.eye(probs.shape[1])[self.truth[known]]
        return [np.square(tempered(probs[known], t) - truth).sum(1).mean() for t in _TEMPERATURES]


def _calibrate_steps(calibration: Calibration, videos: list[_Steps]) -> None:
    fixed_share = videos[0].video.model.config.heads.direct_share
    directs = _SHARES.tolist() if fixed_share is None else [fixed_share]
    shares = [
        (direct, slow) for direct in directs for slow in _SLOW_SHARES if direct < 1 or not slow
    ]
    typical_seconds = np.median([video.typical_seconds for video in videos])
    scores = {}
    for share, (memory, fractions) in itertools.product(shares, _FILTERS.items()):
        seconds = typical_seconds * np.array(fractions)
        by_video = []
        for video in videos:
            beliefs, _ = video.filtered(share, memory, seconds[:, None])
            by_video.append([video.briers(probs) for probs in video.chain(1.0).steps(beliefs)])
        for each, table in zip(seconds, np.nan_to_num(by_video, nan=2).swapaxes(0, 1), strict=True):
            best = table.mean(0).argmin()
            scores[share, memory, float(each), _TEMPERATURES[best]] = table[:, best]
    ranked = sorted(scores, key=lambda candidate: scores[candidate].mean())
    without_slow = next(candidate for candidate in ranked if not candidate[0][1])
    # System 2's read-out fails badly on an operation whose pace is unlike any that it has seen. A
    # few held-out videos can miss that, so it must win clearly. Each video has two entries.
    gains = (scores[without_slow] - scores[ranked[0]]).reshape(-1, 2).mean(1)
    is_clear = (
        len(gains) >= _MIN_VIDEOS_FOR_SLOW
        and gains.mean() > 2 * gains.std(ddof=1) / len(gains) ** 0.5
    )
    share, memory, evidence_seconds, temperature = ranked[0] if is_clear else without_slow
    calibration["direct_share_step"], calibration["slow_share"] = share
    calibration["step_memory"] = memory
    calibration["evidence_seconds"] = evidence_seconds
    calibration["temperature"] = temperature

    offline = []
    errors: dict[str, list[list[float]]] = {}
    for video in videos:
        chain = video.chain(memory)
        beliefs, likelihoods = video.filtered(share, memory, evidence_seconds)
        offline.append(video.briers(chain.steps(chain.smoothed(beliefs, likelihoods, video.gaps))))
        for name, each in _forecast_errors(video, beliefs).items():
            errors.setdefault(name, []).append(each)
    calibration["temperature_offline"] = _best(_TEMPERATURES, offline)
    for name, losses in errors.items():
        calibration[CHAIN_SHARES[name]] = _best(_SHARES, losses)


def _forecast_errors(steps: _Steps, beliefs: np.ndarray) -> dict[str, list[float]]:
    """The error of each forecast that has targets in this video, at each of the chain's _SHARES."""
    video = steps.video
    if "forecast" not in video.outputs:
        return {}
    by_chain = steps.chain(1.0).forecasts(beliefs)
    by_head = ForecastHead.answers(video.outputs["forecast"][0].cpu())
    errors: dict[str, list[float]] = {}
    for name in video.model.config.vocabulary.forecasts:
        truth = getattr(video.labels, name).cpu().numpy()
        known = truth >= 0
        if not known.any():
            continue
        blends = [share * by_chain[name] + (1 - share) * by_head[name].numpy() for share in _SHARES]
        if name == "next_step":
            present = steps.chain(1.0).steps(beliefs)
            one_hot = np.eye(present.shape[1] + 1)[truth]
            misses = [
                np.square(other_than_present(each, present) - one_hot).sum(1) for each in blends
            ]
        else:
            misses = [abs(each - truth) for each in blends]
        errors[name] = [each[known].mean() for each in misses]
    return errors


def _best(candidates: np.ndarray, losses: Sequence[Sequence[float]]) -> float:
    """The candidate with the least mean loss, given each video's loss for each candidate."""
    return float(candidates[np.nan_to_num(np.mean(losses, 0), nan=np.inf).argmin()])
