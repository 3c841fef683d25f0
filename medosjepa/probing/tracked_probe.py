"""The linear probe that `pretrain --probe` runs at each validation."""

from collections.abc import Callable, Iterable

import numpy as np

from medosjepa.archive.store import PreparedCopy
from medosjepa.core.model_card import ModelCard
from medosjepa.core.observer import Observer
from medosjepa.core.scores import HEADLINE_SCORES, PROBE_PREFIX
from medosjepa.core.settings.config import ModelConfig
from medosjepa.core.storage.default_paths import feature_cache_folder
from medosjepa.datasets.episode import Dataset
from medosjepa.evaluation.leakage import warn_of_leaks
from medosjepa.evaluation.scoring import average
from medosjepa.mcjepa.backbone import Backbone
from medosjepa.mcjepa.frozen import FrozenViT
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.probing.frozen_probe import MAX_FRAMES, Probe, probe_folds

_FRAMES = 4000  # about how many labelled frames it uses


def tracked_probe(
    data: Dataset,
    copies: Iterable[PreparedCopy],
    origins: Iterable[Backbone | None],
    learns_timelines: bool,
    observer: Observer,
) -> Callable[[MCJEPA, int], dict[str, float]]:
    """A function that gives the scores to log for a model at a step.

    A test video has leaked if it is among the run's `copies`, or if one of `origins`, its start and
    its teacher, has seen it. Their number is logged with the scores.
    """
    folds = probe_folds(data, observer)
    card = ModelCard(model=ModelConfig(), knows_timelines=learns_timelines)
    for origin in filter(None, origins):
        card = card.with_videos_of(origin.card)
    card = card.with_videos((copy.summary.fingerprint, copy.summary.public_id) for copy in copies)
    leaks = warn_of_leaks(data, folds, {"The probed model": card}, observer)
    leaked = sum(map(len, leaks.values()))
    frames_per_video = min(max(_FRAMES // len(data.episodes), 1), MAX_FRAMES)
    probe = Probe(data, folds, frames_per_video, feature_cache_folder(), observer)

    def score(model: MCJEPA, step: int) -> dict[str, float]:
        scores = average(probe.score(FrozenViT(model), f"step {step}", keep=False))
        keys = [key for key in HEADLINE_SCORES if key in scores]
        logged = {PROBE_PREFIX + key: float(np.mean(scores[key])) for key in keys}
        return logged | ({"probe_leaked_videos": leaked} if leaked else {})

    return score
