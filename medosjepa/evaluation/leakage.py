"""Checks for data leakage: test videos that training or pretraining has already seen."""

from medosjepa.core.observer import Observer
from medosjepa.datasets.episode import Dataset
from medosjepa.datasets.splits import Fold
from medosjepa.video.fingerprint import fingerprint, public_id
from medosjepa.weights.store import ModelCard


def warn_of_leaks(
    data: Dataset, folds: list[Fold], models: dict[str, ModelCard], observer: Observer
) -> None:
    """Warns of test videos that are copies of training videos, or that a model was pretrained on.

    `models` maps the name that a warning gives each model to its card.
    """
    hashes = {episode.name: fingerprint(episode.source) for episode in data.episodes}
    for fold in folds:
        train_by_hash = {hashes[name]: name for name in fold.train}
        for name in fold.test:
            if twin := train_by_hash.get(hashes[name]):
                observer.warn(f"The test video {name} is a copy of the training video {twin}.")
    tested = dict.fromkeys(name for fold in folds for name in fold.test)
    for model, card in models.items():
        leaked = [
            name
            for name in tested
            if hashes[name] in card.video_hashes or public_id(name) in card.public_videos
        ]
        if leaked:
            observer.warn(
                f"{model} was pretrained on the test video(s) {', '.join(leaked)}, so the scores "
                "may be too good. Pretrain without them, or test on others."
            )
