"""A video's cached features, paired with its labels at the same samples."""

from dataclasses import dataclass

import numpy as np

from medosjepa.datasets.episode import Dataset, Episode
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
