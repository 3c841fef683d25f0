"""A video's cached features, paired with its labels at the same samples."""

from dataclasses import dataclass

import numpy as np

from medosjepa.core.settings.medos import Vocabulary
from medosjepa.datasets.episode import Dataset, Episode, class_indices
from medosjepa.datasets.forecasts import forecast_targets, minutes_until
from medosjepa.datasets.inputs import signals_at
from medosjepa.datasets.labels import Labels, labels_at
from medosjepa.features.feature_cache import Features
from medosjepa.video.frames import are_adjacent


@dataclass(frozen=True)
class LabelledVideo:
    """The N samples of one episode, ready to be trained on or scored."""

    episode: Episode
    features: Features
    clock: np.ndarray  # (N,) seconds at which the samples lie in the episode's time series
    labels: Labels

    @classmethod
    def of(
        cls, episode: Episode, features: Features, dataset: Dataset, rate: float
    ) -> "LabelledVideo":
        """Looks up the labels of `features`, which hold `rate` samples a second.

        Labels that run well beyond the video's end are a `UserError`.
        """
        last_second = episode.signals.clock(features.last_frame, features.last_time)
        episode.check_length(float(last_second))
        clock = episode.signals.clock(features.frames, features.times)
        has_next = are_adjacent(np.diff(features.times, append=np.inf), rate)
        return cls(episode, features, clock, labels_at(episode, dataset, clock, has_next))

    def minutes_until(self, vocabulary: Vocabulary) -> np.ndarray:
        """(N, anticipated), the targets of the forecast `until`."""
        labels, times = self.labels, self.features.times
        present = [np.empty((len(times), 0))]
        if "until" not in vocabulary.forecasts:
            return present[0]
        if "step" in vocabulary.heads:
            steps = class_indices(labels.step, vocabulary.steps)[:, None]
            present.append(np.where(steps == -1, np.nan, steps == range(len(vocabulary.steps))))
        groups = np.array(vocabulary.action_groups["ap_i"] if vocabulary.instruments else [])
        present += [labels.action[:, groups == each].max(1)[:, None] for each in np.unique(groups)]
        signals = signals_at(self.episode.signals, vocabulary, self.clock)[-1]
        present.append(signals[:, vocabulary.switch_columns])
        reaches_end = np.isfinite(forecast_targets(times, labels.step, vocabulary).remaining).any()
        return minutes_until(times, np.hstack(present), bool(reaches_end))
