"""Training, validation and test splits, official and general. No patient is divided."""

import difflib
import hashlib
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from medosjepa.core.errors import UserError
from medosjepa.datasets.episode import Dataset, Episode
from medosjepa.datasets.patients import videos_by_patient

Parts = tuple[Iterable[int], Iterable[int], Iterable[int]]  # video numbers: train, val, test


def _ids(text: str) -> list[int]:
    return list(map(int, text.split()))


# CholecT50's official cross-validation folds. Their order picks the validation videos, and
# CholecT45 lacks the last video of each.
_CHOLECT_FOLDS = [
    _ids("79 2 51 6 25 14 66 23 50 111"),
    _ids("80 32 5 15 40 47 26 48 70 96"),
    _ids("31 57 36 18 52 68 10 8 73 103"),
    _ids("42 29 60 27 65 75 22 49 12 110"),
    _ids("78 43 62 35 74 1 56 4 13 92"),
]


def _cholect50(validation: str, test: str) -> Parts:
    """A split of CholecT50 that trains on every video not listed."""
    held_out = {*_ids(validation), *_ids(test)}
    train = [video for fold in _CHOLECT_FOLDS for video in fold if video not in held_out]
    return train, _ids(validation), _ids(test)


def _cholect_folds(videos_in_fold: int) -> dict[str, Parts]:
    """Five splits. Each tests on one fold, and validates on the last five of the other videos."""
    folds = [fold[:videos_in_fold] for fold in _CHOLECT_FOLDS]
    parts: dict[str, Parts] = {}
    for number, test in enumerate(folds, 1):
        others = [video for fold in folds if fold is not test for video in fold]
        parts[f"fold{number}"] = (others[:-5], others[-5:], test)
    return parts


# Each dataset's first split is its default.
_OFFICIAL: dict[str, dict[str, Parts]] = {
    "CholecT50": {
        "rdv": _cholect50("8 12 29 50 78", "6 10 14 32 42 51 73 74 80 111"),
        "challenge": _cholect50("5 18 36 65 74", "92 96 103 110 111"),
        **_cholect_folds(10),
    },
    "CholecT45": _cholect_folds(9),
    "Cholec80": {
        "40-8-32": (range(1, 41), range(41, 49), range(49, 81)),
        "40-40": (range(1, 41), (), range(41, 81)),
        "32-8-40": (range(1, 33), range(33, 41), range(41, 81)),
    },
    "AutoLaparo": {"10-4-7": (range(1, 11), range(11, 15), range(15, 22))},
}
# These sets' videos have their role in their names: a pattern for train, val and test.
_NAMED_ROLES = {
    "CATARACTS": ("train[0-9]+", "dev[0-9]+", "test[0-9]+"),
    "M2CAI16": ("workflow_video_[0-9]+", "", "test_workflow_video_[0-9]+"),
}
# These suit any dataset. "loo" leaves one patient out, and "louo" one user, who is the surgeon.
_GENERAL = ("holdout", "crossval", "loo", "louo")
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
    dataset: Dataset,
    split: str | None,
    test: Sequence[str],
    val: Sequence[str],
    warn: Callable[[str], None],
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
    official = _official_folds(dataset.kind, names)
    split = (split or _default_split(dataset.kind, official, len(names))).lower()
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
            _warn_if_partial(dataset.kind, fold, warn)
        # A partial dataset may lack all of a fold's test videos. The other folds can still run.
        folds = [fold for fold in folds if fold.test] or folds
    elif split in _GENERAL:
        test_sets = _test_sets(dataset, split, val)
        folds = [_holding_out(name, videos, val, names) for name, videos in test_sets.items()]
        folds = [_without_test_patients(fold, patients, warn) for fold in folds]
    else:
        known = ", ".join([*official, *_GENERAL])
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
        if episode.name in training and (episode.label_series() or episode.signals.robot)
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


def _without_test_patients(
    fold: Fold, patients: list[list[str]], warn: Callable[[str], None]
) -> Fold:
    """A split by surgeon does not train on the videos that others made of a test patient."""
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


def _official_folds(kind: str, names: list[str]) -> dict[str, Fold]:
    """The dataset's official splits over the videos that are present, by their names."""
    if kind in _NAMED_ROLES:
        train, val, test = (
            [name for name in names if re.fullmatch(pattern, name.rpartition("/")[2].lower())]
            for pattern in _NAMED_ROLES[kind]
        )
        if not test:  # a challenge may keep its test labels back
            val, test = [], val
        return {"official": Fold("official", train, val, test)} if train and test else {}
    by_number = {int(re.sub(r"[^0-9]", "", name)[:9] or -1): name for name in names}
    folds = {}
    for split, parts in _OFFICIAL.get(kind, {}).items():
        train, val, test = ([by_number[n] for n in sorted(p) if n in by_number] for p in parts)
        folds[split] = Fold(split, train, val, test, ignore_null=split == "challenge")
    return folds


def _default_split(kind: str, official: dict[str, Fold], videos: int) -> str:
    """The first official split, if there is one and the videos are enough for it."""
    first = next(iter(official.values()), None)
    # AutoLaparo is known only by its files' names, which a lab's own few videos may have too.
    is_lookalike = kind == "AutoLaparo" and videos != 21
    return first.name if first and first.train and first.test and not is_lookalike else "holdout"


def _with_validation(fold: Fold, val: list[str]) -> Fold:
    """An official split with the user's validation videos, if it has none of its own."""
    if not val:
        return fold
    if fold.val or not set(val) <= set(fold.train):
        raise UserError(
            f"The split {fold.name} sets its own validation or test videos. Use --val with --test."
        )
    return replace(fold, train=[name for name in fold.train if name not in val], val=val)


def _warn_if_partial(kind: str, fold: Fold, warn: Callable[[str], None]) -> None:
    count = len(fold.train + fold.val + fold.test)
    expected = sum(len(list(part)) for part in _OFFICIAL.get(kind, {}).get(fold.name, ()))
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
    surgeons = {} if unattributed else _videos_by_surgeon(episodes)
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


def _videos_by_surgeon(episodes: list[Episode]) -> dict[str, list[str]]:
    videos: dict[str, list[str]] = {}
    for episode in episodes:
        videos.setdefault(str(episode.surgeon), []).append(episode.name)
    return videos
