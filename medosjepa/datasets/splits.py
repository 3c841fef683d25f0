"""Training, validation and test splits, official and general. A video is never divided."""

import difflib
import hashlib
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from medosjepa.core.errors import UserError
from medosjepa.datasets.episode import Dataset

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
# These suit any dataset. "loo" leaves one video out, and "louo" one user, who is the surgeon.
_GENERAL = ("holdout", "crossval", "loo", "louo")
_FOLDS = 5  # "crossval" makes this many, and "holdout" tests on one part in this many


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
    """
    names = [episode.name for episode in dataset.episodes]
    test = _match_names(test, names, "--test")
    val = _match_names(val, names, "--val")
    both = set(test) & set(val)
    if both:
        raise UserError(f"{min(both)} is in both --test and --val. A video can have one role.")
    if split and test:
        raise UserError("--split and --test both choose the test videos. Give one of them.")
    official = _OFFICIAL.get(dataset.kind, {})
    # AutoLaparo is known only by its files' names, which a lab's own few videos may have too.
    is_lookalike = dataset.kind == "AutoLaparo" and len(names) != 21
    split = (split or next(iter(() if is_lookalike else official), "holdout")).lower()
    chosen = [
        name
        for name in official
        if name == split or (split == "crossval" and name.startswith("fold"))
    ]
    if test:
        folds = [_holding_out("custom", test, val, names)]
    elif chosen:
        if val:
            raise UserError(
                f"The split {split} sets its own validation videos. Use --val with --test."
            )
        folds = [_official_fold(name, official[name], names, warn) for name in chosen]
        # A partial dataset may lack all of a fold's test videos. The other folds can still run.
        folds = [fold for fold in folds if fold.test] or folds
    elif split in _GENERAL:
        test_sets = _test_sets(dataset, split, val)
        folds = [_holding_out(name, videos, val, names) for name, videos in test_sets.items()]
    else:
        known = ", ".join([*official, *_GENERAL])
        raise UserError(f"Unknown split '{split}' for {dataset.kind}. Use {known}, or --test.")
    if not folds or not all(fold.train and fold.test for fold in folds):
        which = f"The official split {split}" if chosen and not test else "This split"
        several = len(names) > 1
        remedy = "Choose with --test or --split loo" if several else "Give at least two videos"
        raise UserError(
            f"{which} leaves none to train on or none to test on, of the {len(names)} video(s) "
            f"here. {remedy}."
        )
    return folds


def draw_training_videos(dataset: Dataset, fold: Fold, count: int | None, seed: int) -> Fold:
    """`fold` with only `count` of its labelled training videos, or as it is for None.

    The draw depends on the seed and on names alone, so every backbone gets the same videos, and a
    larger count includes all that a smaller one draws.
    """
    if count is None:
        return fold
    labelled = {each.name for each in dataset.episodes if each.label_series() or each.signals.robot}
    candidates = [name for name in fold.train if name in labelled]
    if count > len(candidates):
        raise UserError(
            f"--train-videos is {count}, and the split {fold.name} leaves {len(candidates)} "
            "labelled video(s) to train on. Give fewer, or hold fewer out."
        )
    candidates.sort(
        key=lambda name: hashlib.sha256(ascii((seed, fold.name, name)).encode()).digest()
    )
    drawn = set(candidates[:count])
    return replace(fold, train=[name for name in fold.train if name in drawn])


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


def _official_fold(name: str, parts: Parts, names: list[str], warn: Callable[[str], None]) -> Fold:
    """An official split over the videos that are present, matched by the number in each name."""
    by_number = {int(re.sub(r"[^0-9]", "", video) or -1): video for video in names}

    def present(numbers: Iterable[int]) -> list[str]:
        return [by_number[number] for number in sorted(numbers) if number in by_number]

    train, val, test = map(present, parts)
    count = len(train + val + test)
    expected = sum(len(list(part)) for part in parts)
    if count < expected:
        warn(
            f"Only {count} of the official split's {expected} videos are here, so the scores are "
            "not comparable with published ones."
        )
    return Fold(name, train, val, test, ignore_null=name == "challenge")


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
    several_surgeons = not unattributed and len({episode.surgeon for episode in episodes}) > 1
    by_surgeon = split == "louo" or (split == "holdout" and several_surgeons)
    groups: dict[str, list[str]] = {}
    for episode in episodes:
        key = str(episode.surgeon) if by_surgeon else episode.name
        groups.setdefault(key, []).append(episode.name)
    if split == "holdout":
        last = list(groups.values())[-math.ceil(len(groups) / _FOLDS) :]
        return {split: [name for group in last for name in group]}
    if split == "crossval":
        names = list(groups)
        return {f"fold{k + 1}": names[k::_FOLDS] for k in range(min(_FOLDS, len(names)))}
    return groups
