"""Training, validation and test splits, official and general. No patient is divided."""

import difflib
import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from medosjepa.core.errors import UserError
from medosjepa.datasets.episode import Dataset, Warn
from medosjepa.datasets.patients import videos_by_patient
from medosjepa.datasets.segmentation import MASKS_KIND

# These suit any dataset. "loo" leaves one patient out, and "louo" one user, who is the surgeon.
_GENERAL = ("holdout", "crossval", "loo", "louo")
ALL = "all"  # the split that tests on nothing, for a model to deploy
_FOLDS = 5  # "crossval" makes this many, and "holdout" tests on one part in this many
_IF_NOT_ONE_PATIENT = (
    "If they are of different patients, say which column tells them apart with --columns "
    "patient=HEADING, or that none does with --columns patient="
)


@dataclass(frozen=True)
class Fold:
    """The names of the training, validation and test videos of one split."""

    name: str
    train: list[str]
    val: list[str]
    test: list[str]
    ignore_null: bool = False  # whether AP_IVT leaves out the null triplets


def make_folds(
    dataset: Dataset, split: str | None, test: Sequence[str], val: Sequence[str], warn: Warn
) -> list[Fold]:
    """The folds that `--split`, `--test` and `--val` ask for: several for a cross-validation.

    Without `split` or `test`, it takes the dataset's first official split, or else "holdout".
    A choice that would part a patient's videos is a `UserError`.
    """
    names = [episode.name for episode in dataset.episodes]
    test = _match_names(test, names, "--test")
    val = _match_names(val, names, "--val")
    both = set(test) & set(val)
    if both:
        raise UserError(f"{min(both)} is in both --test and --val. A video can have one role.")
    if split and test:
        raise UserError("--split and --test both choose the test videos. Give one of them.")
    patients = videos_by_patient(dataset.episodes)
    _refuse_parted(patients, test, "--test")
    _refuse_parted(patients, val, "--val")
    official = _official_folds(dataset, names)
    split = (split or _default_split(dataset, official)).lower()
    if split == ALL:
        if len(val) == len(names):
            raise UserError("--val names every video. Leave some to train on.")
        return [_holding_out(ALL, [], val, names)]
    chosen = [
        name
        for name in official
        if name == split or (split == "crossval" and name.startswith("fold"))
    ]
    if test:
        folds = [_holding_out("custom", test, val, names)]
    elif chosen:
        folds = [_with_validation(official[name], val) for name in chosen]
        for fold in folds:
            _refuse_parted(patients, fold.test, f"The test set of the split {fold.name}")
            _refuse_parted(patients, fold.val, f"The validation set of the split {fold.name}")
            _warn_if_partial(dataset, fold, warn)
        # A partial dataset may lack all of a fold's test videos. The other folds can still run.
        folds = [fold for fold in folds if fold.test] or folds
    elif split in _GENERAL:
        test_sets = _test_sets(dataset, split, val)
        folds = [_holding_out(name, videos, val, names) for name, videos in test_sets.items()]
        folds = [_without_test_patients(fold, patients, warn) for fold in folds]
    else:
        known = ", ".join([*official, *_GENERAL, ALL])
        raise UserError(f"Unknown split '{split}' for {dataset.kind}. Use {known}, or --test.")
    if not folds or not all(fold.train and fold.test for fold in folds):
        which = f"The official split {split}" if chosen and not test else "This split"
        if len(patients) > 1:
            remedy = "Choose with --test or --split loo"
        elif len(names) > 1:
            remedy = f"They are all of one patient, so add another's. {_IF_NOT_ONE_PATIENT}"
        else:
            remedy = "Give at least two videos"
        raise UserError(
            f"{which} leaves none to train on or none to test on, of the {len(names)} video(s) "
            f"here. {remedy}."
        )
    return folds


def draw_training_videos(dataset: Dataset, fold: Fold, count: int | None, seed: int) -> Fold:
    """`fold` with only `count` of its labelled training videos, or as it is for None.

    Whole patients are drawn, so the last one may bring more videos than that. The draw depends on
    the seed and on names alone, so every backbone gets the same videos, and a larger count includes
    all that a smaller one draws.
    """
    if count is None:
        return fold
    training = set(fold.train)
    candidates = [
        episode
        for episode in dataset.episodes
        if episode.name in training
        and (episode.label_series() or episode.signals.robot or dataset.kind == MASKS_KIND)
    ]
    if count > len(candidates):
        raise UserError(
            f"--train-videos is {count}, and the split {fold.name} leaves {len(candidates)} "
            "labelled video(s) to train on. Give fewer, or hold fewer out."
        )
    patients = videos_by_patient(candidates)
    patients.sort(
        key=lambda videos: hashlib.sha256(ascii((seed, fold.name, videos[0])).encode()).digest()
    )
    drawn: set[str] = set()
    for videos in patients:
        if len(drawn) < count:
            drawn.update(videos)
    return replace(fold, train=[name for name in fold.train if name in drawn])


def _refuse_parted(patients: list[list[str]], held_out: list[str], chooser: str) -> None:
    """Refuses held-out videos that are only some of a patient's."""
    chosen = set(held_out)
    for videos in patients:
        inside = [name for name in videos if name in chosen]
        outside = [name for name in videos if name not in chosen]
        if inside and outside:
            raise UserError(
                f"{chooser} has {inside[0]} but not {', '.join(outside[:10])}, of the same "
                "patient, so the scores would be too good. Name all of a patient's videos in "
                f"--test or --val, or none. {_IF_NOT_ONE_PATIENT}."
            )


def _without_test_patients(fold: Fold, patients: list[list[str]], warn: Warn) -> Fold:
    """Drops the training videos of test patients, which a split by surgeon can leave."""
    test = set(fold.test)
    seen = {name for videos in patients if not test.isdisjoint(videos) for name in videos}
    if left_out := [name for name in fold.train if name in seen]:
        warn(
            f"Left {', '.join(left_out[:10])} out of the fold {fold.name}: another surgeon's video "
            "of the same patient is tested."
        )
    return replace(fold, train=[name for name in fold.train if name not in seen])


def _match_names(asked: Sequence[str], names: list[str], flag: str) -> list[str]:
    """The videos asked for, in any letter case, in the dataset's own spelling and order."""
    known = {name.casefold(): name for name in names}
    for name in asked:
        if name.casefold() not in known:
            ending = [video for key, video in known.items() if key.endswith(name.casefold())]
            close = ending or difflib.get_close_matches(name, names, cutoff=0)
            raise UserError(
                f"{flag} names {name}, which is not in the dataset. Did you mean {close[0]}?"
            )
    keys = set(map(str.casefold, asked))
    return [name for key, name in known.items() if key in keys]


def _holding_out(name: str, test: list[str], val: list[str], names: list[str]) -> Fold:
    """A fold that trains on every video outside `test` and `val`."""
    held_out = {*test, *val}
    return Fold(name, [video for video in names if video not in held_out], val, test)


def _official_folds(dataset: Dataset, names: list[str]) -> dict[str, Fold]:
    """The dataset's official splits over the videos that are present, by their names."""
    by_number = {int(re.sub(r"[^0-9]", "", name)[:9] or -1): name for name in names}

    def present(part: Sequence[int] | str) -> list[str]:
        if isinstance(part, str):
            return [name for name in names if re.fullmatch(part, name.rpartition("/")[2].lower())]
        return [by_number[number] for number in sorted(part) if number in by_number]

    folds = {}
    for split in dataset.official_splits:
        train, val, test = map(present, (split.train, split.val, split.test))
        if isinstance(split.test, str):
            if not test:  # a challenge may keep its test labels back
                val, test = [], val
            if not (train and test):
                continue
        folds[split.name] = Fold(split.name, train, val, test, split.ignore_null)
    return folds


def _default_split(dataset: Dataset, official: dict[str, Fold]) -> str:
    """The first official split, if there is one and the videos are enough for it."""
    if not official:
        return "holdout"
    first = dataset.official_splits[0]
    fold = official.get(first.name)
    is_lookalike = first.default_only_if_whole and len(dataset.episodes) != first.video_count
    return first.name if fold and fold.train and fold.test and not is_lookalike else "holdout"


def _with_validation(fold: Fold, val: list[str]) -> Fold:
    """An official split with the user's validation videos, if it has none of its own."""
    if not val:
        return fold
    if fold.val or not set(val) <= set(fold.train):
        raise UserError(
            f"The split {fold.name} sets its own validation or test videos. Use --val with --test."
        )
    return replace(fold, train=[name for name in fold.train if name not in val], val=val)


def _warn_if_partial(dataset: Dataset, fold: Fold, warn: Warn) -> None:
    count = len(fold.train + fold.val + fold.test)
    expected = next(each.video_count for each in dataset.official_splits if each.name == fold.name)
    if count < expected:
        warn(
            f"Only {count} of the official split's {expected} videos are here, so the scores are "
            "not comparable with published ones."
        )


def _test_sets(dataset: Dataset, split: str, val: list[str]) -> dict[str, list[str]]:
    """The test videos of each fold of a general split, by the fold's name."""
    validating = set(val)
    episodes = [episode for episode in dataset.episodes if episode.name not in validating]
    unattributed = [episode.name for episode in episodes if not episode.surgeon]
    if split == "louo" and unattributed:
        raise UserError(
            f"--split louo needs each video's surgeon, and {unattributed[0]} has none. "
            "Episodes give it in a surgeon column; otherwise use --split loo."
        )
    surgeons: dict[str, list[str]] = {}
    if not unattributed:
        for episode in episodes:
            surgeons.setdefault(str(episode.surgeon), []).append(episode.name)
    if split == "louo":
        return surgeons
    groups = videos_by_patient(episodes)
    if split == "loo":
        return {videos[0]: videos for videos in groups}
    if split == "crossval":
        return {
            f"fold{k + 1}": [name for videos in groups[k::_FOLDS] for name in videos]
            for k in range(min(_FOLDS, len(groups)))
        }
    # Holding out whole surgeons is the harder test, and possible if no patient has two.
    pairs = {(episode.patient or episode.name, episode.surgeon) for episode in episodes}
    if len(surgeons) > 1 and len(pairs) == len(groups):
        groups = list(surgeons.values())
    return {split: [name for last in groups[-math.ceil(len(groups) / _FOLDS) :] for name in last]}
