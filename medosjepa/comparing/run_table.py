"""Fine-tuning runs side by side: what each is called, and which it is compared with."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from medosjepa.comparing.run_scores import (
    SPREADS,
    Difference,
    RunScores,
    as_number,
    deviation,
    paired_difference,
)
from medosjepa.core.errors import UserError
from medosjepa.core.scores import SCORES, gain
from medosjepa.core.settings.finetuning import FinetuneConfig
from medosjepa.core.text import printable
from medosjepa.evaluation.leakage import LEAK_MARK

TRIVIAL = "best trivial answer"  # the name of the best baseline's row and line
# These settings do not name a run: they are for speed, or follow from the number of videos.
_NOT_IN_NAMES = FinetuneConfig.FREE_ON_RESUME | {"train_videos", "seed"}


@dataclass(frozen=True)
class TableRow:
    """One run. Its scores, spreads and differences are by the scores' keys."""

    run: Path
    folder: str  # `run` as files show it, which is never an absolute path
    name: str  # the backbone, and the settings in which the table's runs differ
    backbone: str
    train_videos: int
    metrics: dict[str, float]
    spread: dict[str, float]  # standard deviations
    spread_over: str  # such as "3 seeds"
    baselines: dict[str, dict[str, float]]
    against: Path | None  # the run that is subtracted in `differences`
    differences: dict[str, Difference]
    caveats: list[str]  # a few words on each reason not to take the scores at face value

    @property
    def label(self) -> str:
        return with_caveats(self.name, self.caveats)

    @property
    def interval_over(self) -> str:
        return " or ".join(dict.fromkeys(d.over for d in self.differences.values() if d.over))

    def best_baseline(self, key: str) -> float | None:
        values = (scores[key] for scores in self.baselines.values() if key in scores)
        return max(values, key=lambda value: gain(key, value), default=None)


def with_caveats(name: str, caveats: Sequence[str]) -> str:
    """A name with its caveats spelled out, so that they survive when one row is copied."""
    return f"{name} ({'; '.join(dict.fromkeys(caveats))})" if caveats else name


def chosen_scores(runs: Sequence[RunScores], asked: list[str]) -> list[str]:
    """The columns' keys: those asked for, or else the usual ones that every run has."""
    known = dict.fromkeys(key for run in runs for key in run.metrics)
    if unknown := [key for key in asked if key not in known]:
        raise UserError(f"No run has the score {unknown[0]}. Use any of {', '.join(known)}.")
    usual = [key for key, score in SCORES.items() if score.in_table]
    shared = [key for key in usual if all(key in run.metrics for run in runs if not run.other)]
    if not (asked or shared):
        raise UserError("These runs have no main score in common. Name some with --scores.")
    return list(dict.fromkeys(asked)) or shared


def table_rows(
    runs: Sequence[RunScores], keys: Sequence[str], spread: str | None, warn: Callable[[str], None]
) -> list[TableRow]:
    """A row for each run, from the fewest training videos to the most.

    Each run is compared with the first that has as many training videos. If no two have as many,
    all are compared with the first that was given.

    Args:
        keys: The scores to show. A run may lack some.
        spread: One of SPREADS, or None for the first of them that each run has several of.
    """
    backbones = _backbone_names(runs)
    folders = _folder_names(runs)
    names = _row_names(runs, backbones, folders)
    sizes = [run.train_videos for run in runs]
    rows = []
    for run, folder, backbone, name, size in zip(
        runs, folders, backbones, names, sizes, strict=True
    ):
        caveats = _caveats(run, keys, warn)
        reference = runs[sizes.index(size) if len(set(sizes)) < len(sizes) else 0]
        if not _same_test_videos(run, runs[0]):
            caveats.append("other test videos")
            warn(
                f"The splits differ: {run.path} and {runs[0].path} were tested on other videos, so "
                "their scores cannot be compared. Fine-tune both with the same --split or --test."
            )
        is_paired = reference is not run and _is_comparable(run, reference, warn)
        present = [key for key in keys if key in run.metrics]
        over = spread or next((each for each in SPREADS if run.count(each) > 1), SPREADS[0])
        has_spread = run.count(over) > 1
        deviations = {key: deviation(run, key, over) for key in present if has_spread}
        rows.append(
            TableRow(
                run=run.path,
                folder=folder,
                name=name,
                backbone=backbone,
                train_videos=size,
                metrics={key: as_number(run.metrics[key]) for key in present},
                spread={key: value for key, value in deviations.items() if value is not None},
                spread_over=f"{run.count(over)} {over}" if has_spread else "",
                baselines={
                    baseline: {key: as_number(scores[key]) for key in keys if key in scores}
                    for baseline, scores in run.baselines.items()
                },
                against=reference.path if is_paired else None,
                differences={
                    key: paired_difference(run, reference, key)
                    for key in present
                    if is_paired and key in reference.metrics
                },
                caveats=caveats,
            )
        )
    return sorted(rows, key=lambda row: row.train_videos)


def _backbone_names(runs: Sequence[RunScores]) -> list[str]:
    """A name for each run's backbone. The start of its hash tells equal names apart."""
    by_hash: dict[str, str] = {}
    for run in runs:
        if run.backbone:
            by_hash.setdefault(run.weights_hash, run.backbone)
    known = list(by_hash.values())
    names = []
    for run in runs:
        name = by_hash.get(run.weights_hash, "unnamed")
        name = name if known.count(name) == 1 else f"{name} {run.weights_hash[:6]}"
        if run.other:  # another tool's files have no backbone
            name = f"{run.other} on {name}" if run.backbone else run.other
        names.append(printable(name))
    return names


def _folder_names(runs: Sequence[RunScores]) -> list[str]:
    """Each run's path. Absolute ones lose the folders that they share, which may name a person."""
    parents = [run.path.parent for run in runs if run.path.is_absolute()]
    shared = os.path.commonpath(parents) if parents else ""
    paths = (run.path.relative_to(shared) if run.path.is_absolute() else run.path for run in runs)
    return [printable(str(path)) for path in paths]


def _row_names(runs: Sequence[RunScores], backbones: list[str], folders: list[str]) -> list[str]:
    """Each backbone's name, with the settings that differ, and its folder if that is not enough."""
    differing = [
        key
        for key, value in runs[0].settings.items()
        if key not in _NOT_IN_NAMES and any(run.settings[key] != value for run in runs)
    ]
    names = [
        ", ".join([backbone, *(f"{key}={run.settings[key]}" for key in differing if not run.other)])
        for run, backbone in zip(runs, backbones, strict=True)
    ]
    places = [(name, run.train_videos) for name, run in zip(names, runs, strict=True)]
    return [
        place[0] if places.count(place) == 1 else f"{place[0]} in {folder}"
        for place, folder in zip(places, folders, strict=True)
    ]


def _caveats(run: RunScores, keys: Sequence[str], warn: Callable[[str], None]) -> list[str]:
    """What a run's row must say beside its scores. A warning gives the details of each."""
    caveats = []
    if run.leaks:
        caveats.append(LEAK_MARK)
        warn(f"{run.path}: {printable(' '.join(run.leaks.values()))}")
    if not all(fold.finished for fold in run.folds):
        caveats.append("unfinished")
        warn(f"{run.path} has steps left. Repeat its finetune command to finish it.")
    for each in run.shortfalls:
        if each.score is None or (each.score in keys and each.score in run.metrics):
            warn(each.warning)
            if each.caveat:
                caveats.append(each.caveat)
    return caveats


def _same_test_videos(run: RunScores, other: RunScores) -> bool:
    return (run.test_videos, run.test_hashes) == (other.test_videos, other.test_hashes)


def _is_comparable(run: RunScores, reference: RunScores, warn: Callable[[str], None]) -> bool:
    """Whether two runs can be paired. It warns of any other difference between their splits."""
    both = f"The splits differ: {run.path} and {reference.path}"
    if not _same_test_videos(run, reference):
        warn(f"{both} were tested on other videos, so no difference is given.")
        return False
    ours, theirs = (
        {(fold.seed, *fold.test): fold for fold in each.folds} for each in (run, reference)
    )
    pairs = [(ours[place], theirs[place]) for place in ours.keys() & theirs.keys()]
    same_size = run.train_videos == reference.train_videos
    if {place[1:] for place in ours} != {place[1:] for place in theirs}:
        warn(f"{both} divide the test videos into other folds.")
    elif any(a.val != b.val or (same_size and a.train != b.train) for a, b in pairs):
        warn(f"{both} have other training or validation videos, which may explain a difference.")
    return True
