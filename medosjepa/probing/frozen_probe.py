"""Linear and k-NN probes of a frozen encoder's embedding, scored on held-out videos."""

import bisect
import hashlib
import io
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer
from medosjepa.core.scores import KNN_PREFIX
from medosjepa.core.settings.finetuning import FinetuneConfig
from medosjepa.core.settings.medos import Head, Vocabulary
from medosjepa.core.storage.files import write_atomically
from medosjepa.datasets.episode import Dataset, Episode, class_indices
from medosjepa.datasets.labels import Labels, make_vocabulary
from medosjepa.datasets.patients import videos_by_patient
from medosjepa.datasets.splits import ALL, Fold, make_folds
from medosjepa.evaluation import classifiers
from medosjepa.evaluation.baselines import Baselines
from medosjepa.evaluation.label_metrics import grouped_average_precision
from medosjepa.evaluation.scoring import (
    VideoScores,
    score_video,
    single_label_classes,
    without_null_triplets,
)
from medosjepa.features.extraction import embed, embed_in_batches
from medosjepa.features.feature_cache import FeatureCache
from medosjepa.features.labelled_video import LabelledVideo
from medosjepa.mcjepa.frozen import FrozenEncoder
from medosjepa.medos.layers import Standardise
from medosjepa.video.images import ImageSequence

MAX_FRAMES = 500  # the default limit on the samples of one video
_LEAVE_ONE_OUT_UP_TO = 10  # videos; a larger dataset is cross-validated by default
_HEADS: tuple[Head, ...] = ("step", "action", "risk")  # the labels that are probed
# Each classifier, by the prefix of its scores' keys.
_CLASSIFIERS = {"": classifiers.linear, KNN_PREFIX: classifiers.nearest_neighbours}


def probe_folds(
    data: Dataset, observer: Observer, split: str | None = None, test: Sequence[str] = ()
) -> list[Fold]:
    """The probe's folds. By default they test every video, since noise is estimated over videos."""
    if split and split.lower() == ALL:
        raise UserError("--split all leaves nothing to score a probe on. Choose another split.")
    if not split and not test:
        patients = len(videos_by_patient(data.episodes))
        split = "loo" if patients <= _LEAVE_ONE_OUT_UP_TO else "crossval"
    return make_folds(data, split, test, (), observer.warn)


class Probe:
    """Probes any number of encoders on one dataset, all with the same samples and folds.

    Args:
        data: The labelled dataset.
        folds: Their validation videos are not used.
        max_frames: A video with more samples than this is sampled less often.
        cache: The feature cache's folder, where the decoded frames are kept.
        observer: Receives progress and warnings.
    """

    def __init__(
        self, data: Dataset, folds: list[Fold], max_frames: int, cache: Path, observer: Observer
    ) -> None:
        used = {name for fold in folds for name in (*fold.train, *fold.test)}
        self._episodes = [episode for episode in data.episodes if episode.name in used]
        self._data = data
        self._folds = folds
        self._max_frames = max_frames
        self._cache = cache
        self._observer = observer
        self._videos_by_size: dict[int, dict[str, LabelledVideo]] = {}

    def score(self, encoder: FrozenEncoder, name: str, keep: bool) -> list[VideoScores]:
        """Fits both probes on each fold, and gives the scores of each test video in turn.

        Args:
            name: What messages call the encoder.
            keep: Whether to cache its features, for a model that may be probed again.
        """
        videos = self.videos(encoder.image_size)
        model_hash = encoder.identity() if keep else None
        features = {}
        for index, (key, video) in enumerate(videos.items()):
            progress = partial(self._progress, f"Probing {name}", index)
            features[key] = self._features(encoder, video, model_hash, progress).to(encoder.device)
            if not features[key].isfinite().all():
                raise UserError(f"The features of {name} are not finite. Its run has diverged.")
        scores = []
        for fold, vocabulary in self._vocabularies(videos):
            fold_scores = _score_fold(fold, vocabulary, videos, features)
            scores += [_as_reported(video_scores, fold) for video_scores in fold_scores]
        return scores

    def baselines(self, size: int) -> dict[str, list[VideoScores]]:
        """Each baseline's scores on each test video. `size` is as in `videos`."""
        videos = self.videos(size)
        scores: dict[str, list[VideoScores]] = {}
        for fold, vocabulary in self._vocabularies(videos):
            labels = [videos[key].labels for key in fold.train]
            times = [videos[key].features.times for key in fold.train]
            baselines = Baselines(labels, times, vocabulary)
            for key in fold.test:
                video = videos[key]
                for name, predictions in baselines(video.features.times).items():
                    video_scores = score_video(predictions, video.labels, vocabulary)
                    scores.setdefault(name, []).append(_as_reported(video_scores, fold))
        return scores

    def videos(self, size: int) -> dict[str, LabelledVideo]:
        """The videos by name, with images of `size` pixels a side. Each size is decoded once."""
        if size in self._videos_by_size:
            return self._videos_by_size[size]
        cache = FeatureCache(self._cache, size, None, self._observer)
        jobs = [(episode, self._sample_rate(episode)) for episode in self._episodes]
        cache.announce(jobs, "pixels")
        videos = {}
        for index, (episode, rate) in enumerate(jobs):
            progress = partial(self._progress, "Reading", index)
            samples = cache.of(episode, rate, "pixels", progress)
            videos[episode.name] = LabelledVideo.of(episode, samples, self._data, rate)
        if not any(_labelled(video.labels).any() for video in videos.values()):
            raise UserError(
                "The dataset has no step, action or risk label at any sampled frame. Check "
                "its label files, or raise --max-frames."
            )
        self._videos_by_size[size] = videos
        return videos

    def _sample_rate(self, episode: Episode) -> float:
        """The dataset's rate, lowered to fit `max_frames`.

        It is divided by a whole number, so that the samples stay on labelled frames.
        """
        source = episode.source
        rate = self._data.sample_rate
        if not isinstance(source, ImageSequence):
            samples = (source.expected_frames() or 1) * min(rate / source.frame_rate(), 1)
            return rate / math.ceil(samples / self._max_frames)
        # A folder's frame numbers may have gaps, so the samples are counted at each rate.
        intervals = source.sample_intervals(rate)

        def fits(divisor: int) -> bool:
            return len(np.unique(intervals // divisor)) <= self._max_frames

        divisors = range(1, intervals[-1] + 2)
        return rate / divisors[bisect.bisect_left(divisors, True, key=fits)]

    def _progress(self, task: str, index: int, fraction: float) -> None:
        total = len(self._episodes)
        self._observer.progress(task, index + fraction, total, f"video {index + 1} of {total}")

    def _vocabularies(self, videos: dict[str, LabelledVideo]) -> Iterator[tuple[Fold, Vocabulary]]:
        """Each fold with the vocabulary of its training videos, limited to the probed heads."""
        for fold in self._folds:
            episodes = [videos[name].episode for name in fold.train]
            labels = [videos[name].labels for name in fold.train]
            vocabulary = make_vocabulary(self._data, episodes, labels, FinetuneConfig())
            heads = tuple(head for head in vocabulary.heads if head in _HEADS)
            yield fold, vocabulary.model_copy(update={"heads": heads})

    def _features(
        self,
        encoder: FrozenEncoder,
        video: LabelledVideo,
        model_hash: str | None,
        progress: Callable[[float], None],
    ) -> Tensor:
        """(N, width) embeddings, zero for unlabelled samples. With `model_hash` they are cached."""
        pixels = video.features.array("pixels")
        rows = np.flatnonzero(_labelled(video.labels))
        key = hashlib.sha256(f"{model_hash}".encode() + rows.tobytes()).hexdigest()[:24]
        path = video.features.folder / f"{key}.npy"
        if model_hash and path.exists():
            return torch.from_numpy(np.load(path))
        embeddings = []
        for batch in embed_in_batches(encoder, "cls", (pixels[row] for row in rows)):
            embeddings.append(batch)
            progress(sum(map(len, embeddings)) / len(rows))
        # A video without labels needs the width too, and only an embedding shows it.
        embedded = np.concatenate(embeddings or [embed(encoder, "cls", [pixels[0]])[:0]])
        features = np.zeros((len(pixels), embedded.shape[1]), np.float32)
        features[rows] = embedded
        if model_hash:
            buffer = io.BytesIO()
            np.save(buffer, features)
            with suppress(UserError):  # the entry may be another user's, and this only saves time
                write_atomically(path, buffer.getvalue())
        return torch.from_numpy(features)


def _as_reported(scores: VideoScores, fold: Fold) -> VideoScores:
    return without_null_triplets(scores) if fold.ignore_null else scores


def _labelled(labels: Labels) -> np.ndarray:
    """An (N,) mask of the samples that have any of the probed labels."""
    return np.logical_or.reduce([labels.known(head) for head in _HEADS])


def _targets(head: Head, labels: Labels, vocabulary: Vocabulary) -> np.ndarray:
    """(N, columns) targets: one column for the risk, or one for each class.

    Multi-label actions instead have a column for each group of each AP score, side by side.
    """
    if head == "risk":
        return labels.risk[:, None]
    if head == "action" and vocabulary.action_groups:
        columns = [
            labels.action[:, np.equal(groups, group)].max(1)
            for groups in vocabulary.action_groups.values()
            for group in np.unique(groups)
        ]
        return np.stack(columns, 1)
    classes = single_label_classes(vocabulary)[head]
    keys = labels.step if head == "step" else labels.action
    return class_indices(keys, classes)[:, None] == np.arange(len(classes))


def _score_fold(
    fold: Fold,
    vocabulary: Vocabulary,
    videos: dict[str, LabelledVideo],
    features: dict[str, Tensor],
) -> list[VideoScores]:
    """Fits each classifier for each head on the training videos, and scores each test video."""
    train = [videos[name].labels for name in fold.train]
    train_features = torch.cat([features[name] for name in fold.train])
    test_features = [features[name] for name in fold.test]
    scores: list[VideoScores] = [{} for _ in fold.test]
    test_lengths = [len(each) for each in test_features]
    for head in vocabulary.heads:
        known = np.concatenate([labels.known(head) for labels in train])
        targets = np.concatenate([_targets(head, labels, vocabulary) for labels in train])
        known_features = train_features[np.flatnonzero(known).tolist()]
        standardise = Standardise(known_features.shape[1]).to(known_features.device)
        standardise.fit(known_features)
        train_inputs = standardise(known_features)
        train_targets = torch.from_numpy(targets[known]).to(known_features)
        test_inputs = standardise(torch.cat(test_features))
        exclusive = head in single_label_classes(vocabulary)
        for prefix, classify in _CLASSIFIERS.items():
            all_probs = classify(train_inputs, train_targets, test_inputs, exclusive)
            probs_by_video = all_probs.cpu().split(test_lengths)
            for name, probs, video_scores in zip(fold.test, probs_by_video, scores, strict=True):
                head_scores = _score_head(head, probs.numpy(), videos[name].labels, vocabulary)
                video_scores.update({prefix + key: value for key, value in head_scores.items()})
    return scores


def _score_head(
    head: Head, probs: np.ndarray, labels: Labels, vocabulary: Vocabulary
) -> VideoScores:
    """One video's scores for one head, from `probs` with the columns of `_targets`."""
    if head != "action" or not vocabulary.action_groups:
        return score_video({head: probs[:, 0] if head == "risk" else probs}, labels, vocabulary)
    known = labels.known(head)
    if not known.any():
        return {}
    # Each column is already a group. Score them all, then divide them among the AP scores.
    truth = _targets(head, labels, vocabulary)[known]
    precisions = grouped_average_precision(probs[known], truth, range(truth.shape[1]))
    ends = np.cumsum([len(set(groups)) for groups in vocabulary.action_groups.values()])
    return dict(zip(vocabulary.action_groups, np.split(precisions, ends[:-1]), strict=True))
