"""Scoring a fine-tuned model on held-out videos, beside the baselines."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from medosjepa.core.indices import run_bounds
from medosjepa.core.settings.medos import Vocabulary
from medosjepa.datasets.episode import Signals, class_indices
from medosjepa.datasets.forecasts import forecast_targets
from medosjepa.datasets.predictions import (
    Predictions,
    active_actions,
    concatenate_predictions,
    predictions_csv,
)
from medosjepa.evaluation.baselines import Baselines
from medosjepa.evaluation.forecast_baselines import ForecastBaselines
from medosjepa.evaluation.scoring import (
    MODEL,
    ScoredVideo,
    VideoScores,
    predicted_classes_of,
    score_classes_and_segments,
    score_forecasts,
    score_video,
    score_waits,
)
from medosjepa.features.extraction import Chunk
from medosjepa.features.labelled_video import LabelledVideo
from medosjepa.medos.model import MedOS
from medosjepa.prediction.online import OnlinePredictor
from medosjepa.video.frames import are_adjacent

ROLLOUT_STEPS = 3  # how many samples ahead the world model is scored

_CLIP_SECONDS = 60
# The test also predicts the step with hindsight, without the start, and clip by clip.
_STEP_VARIANTS = {
    "step_offline": "step_accuracy_offline",
    "step_no_start": "step_accuracy_no_start",
    "step_clips": "step_accuracy_clips",
}


class Tester:
    """Scores videos, beside baselines that are fitted on the same labels as the model."""

    def __init__(self, train: list[LabelledVideo], vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.rivals: dict[str, Callable[[LabelledVideo], Predictions]] = {}  # trained baselines
        labels = [video.labels for video in train]
        times = [video.features.times for video in train]
        self._baselines = Baselines(labels, times, vocabulary)
        self._forecast_baselines = ForecastBaselines(labels, times, vocabulary)

    def score(
        self, model: MedOS, video: LabelledVideo, chunks: Iterable[Chunk], csv: Path | None = None
    ) -> ScoredVideo:
        """Predict a video online, with its start given, and score it.

        With `csv` this is the test: the predictions are saved there, and scored in full.
        """
        vocabulary = self._vocabulary
        signals = video.episode.signals
        predictor = OnlinePredictor(model, signals, 0.0)
        has_variants = csv is not None and model.step_chain is not None
        no_start = OnlinePredictor(model, signals, None)
        clips = _ClipPredictor(model, signals)
        parts = []
        for chunk in chunks:
            parts.append(part := predictor(chunk))
            if has_variants:
                part["step_no_start"] = no_start(chunk)["step"]
                part["step_clips"] = clips(chunk)
        predictions = concatenate_predictions(parts)
        times = predictions["time"]
        if has_variants:
            predictions["step_offline"] = predictor.operation.offline_steps(predictions)
        trained = {MODEL: predictions} | {name: rival(video) for name, rival in self.rivals.items()}
        scores = self._scores_by_predictor(video, trained, csv is not None)
        forecasts = self._forecast_scores(video, trained)
        rollouts = _rollout_scores(model, video, predictions)
        for name, each in [*forecasts.items(), *rollouts.items()]:
            scores[name] = scores.get(name, {}) | each
        if csv is not None:
            with predictions_csv(csv, vocabulary) as write_rows:
                write_rows(predictions, _truth_columns(predictions, video, vocabulary))
        classes = predicted_classes_of(predictions, video.labels, vocabulary)
        return ScoredVideo(video.episode.name, scores, vocabulary, times, classes)

    def _scores_by_predictor(
        self, video: LabelledVideo, trained: dict[str, Predictions], in_full: bool
    ) -> dict[str, VideoScores]:
        """One video's scores for the `trained` models, and for each trivial baseline."""
        labels = video.labels
        vocabulary = self._vocabulary
        scores = {}
        robot = video.episode.signals.robot
        velocity = robot.velocity(video.clock) if robot else None
        baselines = self._baselines(video.features.times, velocity)
        for name, predicted in (trained | baselines).items():
            each = score_video(predicted, labels, vocabulary)
            for variant, key in _STEP_VARIANTS.items():
                # The clock has no answer where the start is not given.
                applies = name in (MODEL, "majority") or (name, variant) == (
                    "clock",
                    "step_offline",
                )
                if variant in trained[MODEL] and "step_accuracy" in each and applies:
                    steps = {"step": predicted.get(variant, predicted["step"])}
                    each[key] = score_video(steps, labels, vocabulary)["step_accuracy"]
            if in_full:
                each |= score_classes_and_segments(
                    predicted, labels, vocabulary, video.features.times
                )
            # Tables keep this order, in which the step's scores stand together.
            keys = sorted(each, key=lambda key: not key.startswith(("step", "phase")))
            scores[name] = {key: each[key] for key in keys}
        return scores

    def _forecast_scores(
        self, video: LabelledVideo, trained: dict[str, Predictions]
    ) -> dict[str, VideoScores]:
        """The scores of the forecasts, by predictor."""
        predictions = trained[MODEL]
        vocabulary = self._vocabulary
        if not vocabulary.forecasts:
            return {}
        times = video.features.times
        truth = forecast_targets(times, video.labels.step, vocabulary)
        waits = video.minutes_until(vocabulary)
        steps = predictions["step"].argmax(1) if "step" in predictions else np.full(len(times), -1)
        forecasts = trained | self._forecast_baselines(times, steps)
        return {
            name: score_forecasts(each, truth, vocabulary) | score_waits(each, waits, vocabulary)
            for name, each in forecasts.items()
        }


class _ClipPredictor:
    """Predicts the step in each minute of a video as if that clip were all there is."""

    def __init__(self, model: MedOS, signals: Signals) -> None:
        self._new_predictor = lambda: OnlinePredictor(model, signals, None)
        self._clip = -1

    def __call__(self, chunk: Chunk) -> np.ndarray:
        """The step's probabilities (n, steps) for the video's next chunk."""
        clips = (chunk.times + 1e-3) // _CLIP_SECONDS
        steps = []
        for start, end in zip(*run_bounds(clips), strict=True):
            part = chunk[start:end]
            if clips[start] != self._clip:
                self._clip = clips[start]
                self._predictor = self._new_predictor()
                part = part.as_first()
            steps.append(self._predictor(part)["step"])
        return np.concatenate(steps)


def _truth_columns(
    predictions: Predictions, video: LabelledVideo, vocabulary: Vocabulary
) -> dict[str, list]:
    """The ground truth's columns in the predictions CSV, for the heads that were trained."""

    def spelled(keys: np.ndarray, classes: tuple[str, ...]) -> list[str]:
        numbers = class_indices(keys, classes)
        return [classes[n] if n >= 0 else str(key) for n, key in zip(numbers, keys, strict=True)]

    labels = video.labels
    columns = {}
    if "step" in predictions:
        columns["true_step"] = spelled(labels.step, vocabulary.steps)
    if "action" in predictions and vocabulary.action_groups:
        columns["true_action"] = [
            " | ".join(active_actions(row, vocabulary)) if known else ""
            for row, known in zip(labels.action, labels.known("action"), strict=True)
        ]
    elif "action" in predictions:
        columns["true_action"] = spelled(labels.action, vocabulary.actions)
    if "risk" in predictions:
        columns["true_risk"] = list(labels.risk)
    return columns


@torch.no_grad()
def _rollout_scores(
    model: MedOS, video: LabelledVideo, predictions: Predictions
) -> dict[str, VideoScores]:
    """Scores the world model on rollouts of ROLLOUT_STEPS from every sample of one video.

    Returns:
        By predictor, "rollout_error": the squared error of the final state over that of copying
        the first. One baseline permutes the action sequences among the rollouts. The model also has
        "state_deviation", the states' mean standard deviation over time. Nothing if no rollout has
        all its actions.
    """
    if "state" not in predictions:
        return {}
    vocabulary = model.config.vocabulary
    states = predictions["state"]  # (N, state width), the belief state D_t at each sample
    moves = video.labels.moves  # (N, actions), the action a_t after each sample, or NaN
    if not vocabulary.tools:
        gaps = np.diff(video.features.times, append=np.inf)
        moves = np.roll(predictions["world_action"], -1, 0)
        moves[~are_adjacent(gaps, vocabulary.sample_rate)] = np.nan
    windows = np.arange(len(moves) - ROLLOUT_STEPS)[:, None] + np.arange(ROLLOUT_STEPS)
    windows = windows[np.isfinite(moves[windows]).all((1, 2))]
    if not len(windows):
        return {}
    start = states[windows[:, 0]]
    end = states[windows[:, -1] + 1]
    as_tensor = partial(torch.tensor, dtype=torch.float32, device=model.device)

    def error(actions: np.ndarray) -> float:
        reached = model.rollout(as_tensor(start), as_tensor(actions))[:, -1].cpu().numpy()
        return np.square(reached - end).sum() / max(np.square(start - end).sum(), 1e-12)

    shuffled = np.random.default_rng(0).permutation(moves[windows])
    return {
        MODEL: {"rollout_error": error(moves[windows]), "state_deviation": states.std(0).mean()},
        "shuffled_actions": {"rollout_error": error(shuffled)},
        "hold_still": {"rollout_error": 1.0},
    }
