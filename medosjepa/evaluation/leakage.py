"""Checks for data leakage: test videos that training or pretraining has already seen."""

from dataclasses import replace

from medosjepa.core.model_card import ModelCard
from medosjepa.core.observer import Observer, Silent
from medosjepa.datasets.episode import Dataset
from medosjepa.datasets.patients import patient_numbers, videos_by_patient
from medosjepa.datasets.splits import Fold
from medosjepa.evaluation.scoring import ScoredVideo
from medosjepa.video.fingerprint import fingerprint, public_id

LEAK_MARK = "test data leaked"  # shown beside a score that may be too good
# The `public_id`s of a set's videos that other sets contain too. CholecT50 and CholecSeg8k keep
# Cholec80's numbers, and CholecT50's five others have higher ones.
_SHARED_VIDEOS = {"Cholec80": {f"cholec:{number}" for number in range(1, 81)}}
_HINDSIGHT = "It learned the timelines of its videos, so no score on them is an online one."
Leaks = dict[str, str]  # by test video, a sentence on how it was seen


def warn_of_leaks(
    data: Dataset, folds: list[Fold], models: dict[str, ModelCard], observer: Observer
) -> dict[str, Leaks]:
    """Finds and warns of each model's leaks. `models` and the result are by the models' names."""
    hashes = {episode.name: fingerprint(episode.source) for episode in data.episodes}
    copies = {}
    for fold in folds:
        for role, names in (("validation", fold.val), ("training", fold.train)):
            by_hash = {hashes[name]: name for name in names}
            for name in fold.test:
                if twin := by_hash.get(hashes[name]):
                    copies[name] = f"The test video {name} is a copy of the {role} video {twin}."
    for sentence in copies.values():
        observer.warn(sentence)
    tested = list(dict.fromkeys(name for fold in folds for name in fold.test))
    leaks = {}
    for model, card in models.items():
        leaks[model] = dict(copies)
        # The weights may then tell a frame's place in its operation, and so what lies ahead.
        hindsight = f" {_HINDSIGHT}" if card.knows_timelines else ""
        verb, remedy = ("pretrained", "Pretrain") if card.kind == "mcjepa" else ("trained", "Train")
        for how, seen in _seen_videos(data, hashes, card).items():
            if leaked := [name for name in tested if name in seen]:
                observer.warn(
                    f"{model} was {verb} on {how} {', '.join(leaked)}, so the scores may be "
                    f"too good.{hindsight} {remedy} without them, or test on others."
                )
                for name in leaked:
                    leaks[model][name] = f"It was {verb} on {how} {name}.{hindsight}"
    return leaks


def marked_videos(
    tested: list[ScoredVideo], data: Dataset, fold: Fold, card: ModelCard
) -> list[ScoredVideo]:
    """A fold's test videos, each marked with its patient and with any leak into training."""
    # The command has warned of them already, before it began to train.
    (leaks,) = warn_of_leaks(data, [fold], {"": card}, Silent()).values()
    names = (episode.name for episode in data.episodes)
    patients = dict(zip(names, patient_numbers(data.episodes), strict=True))
    return [
        replace(video, leak=leaks.get(video.name, ""), patient=patients[video.name])
        for video in tested
    ]


def _seen_videos(data: Dataset, hashes: dict[str, str], card: ModelCard) -> dict[str, set[str]]:
    """The dataset's videos that a model has seen, keyed by the warning's phrase for how."""
    own = {
        name
        for name, video_hash in hashes.items()
        if video_hash in card.video_hashes or public_id(name) in card.public_videos
    }
    patients = (videos for videos in videos_by_patient(data.episodes) if own.intersection(videos))
    seen = {
        "the test video(s)": own,
        "the patient of the test video(s)": {name for videos in patients for name in videos} - own,
    }
    for public_set in card.public_sets:
        shared = _SHARED_VIDEOS.get(public_set, ())
        seen[f"{public_set}, which by their names has the test video(s)"] = {
            name for name in hashes if data.kind == public_set or public_id(name) in shared
        }
    return seen
