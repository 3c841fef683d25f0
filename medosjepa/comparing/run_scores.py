"""A fine-tuning run's saved scores: their spread, and the paired difference between two runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field

from medosjepa.evaluation.anticipation_metrics import POOLED
from medosjepa.evaluation.label_metrics import binned_calibration_error, mean_of_known
from medosjepa.evaluation.scoring import VideoScores, average_folds
from medosjepa.evaluation.segmentation_metrics import mask_scores
from medosjepa.evaluation.significance import jackknife_margin
from medosjepa.formats.results import Shortfall

SPREADS = ("seeds", "folds", "videos")  # what a standard deviation can be over, by preference
SavedScores = dict[str, float | list[float | None]]
# For each seed, its folds. A fold has scores by test video, or else one entry for the whole fold.
Units = dict[int, list[dict[str, VideoScores]]]


class SavedFoldScores(BaseModel):
    """`FoldScores` in `scores.json`."""

    metrics: SavedScores
    videos: dict[str, dict[str, float | list[float | None] | dict[str, float]]]
    calibration: dict[str, Annotated[list[float], Field(min_length=11, max_length=11)]]
    pixels: dict[str, dict[str, tuple[int, int, int, int, int]]] = {}
    counts: dict[str, dict[str, dict[str, float]]] = {}


class SavedFold(SavedFoldScores):
    """One fold of one seed in `scores.json`."""

    name: str = ""
    train: list[str] = Field(min_length=1)
    val: list[str]
    test: list[str] = Field(min_length=1)
    finished: bool
    seed: int
    rivals: dict[str, SavedFoldScores] = {}


class RunScores(BaseModel):
    """What a table needs of a run."""

    path: Path
    backbone: str | None  # its name, if that is known
    weights_hash: str  # of the backbone
    test_hashes: set[str]  # of the test videos' content
    settings: dict[str, Any]  # by dotted keys
    metrics: SavedScores
    baselines: dict[str, SavedScores]
    folds: list[SavedFold] = Field(min_length=1)
    leaks: dict[str, str]  # by test video, how its models had already seen it
    patients: dict[str, int]  # by test video; one that is absent counts as a patient of its own
    shortfalls: list[Shortfall]
    other: str = ""  # if these are not the run's own scores: a rival's name, or another tool's

    def as_other(
        self, name: str, metrics: Mapping[str, Any], folds: list[SavedFold]
    ) -> "RunScores":
        """The same test, with the scores of another predictor."""
        changes = {"other": name, "metrics": metrics, "folds": folds, "shortfalls": []}
        return self.model_copy(update=changes)

    def with_rivals(self) -> list["RunScores"]:
        """The run, and then each model that its `--baselines` trained."""
        names = [name for name in self.folds[0].rivals if name in self.baselines]
        trivial = {name: each for name, each in self.baselines.items() if name not in names}
        own = self.model_copy(update={"baselines": trivial})
        folds = {n: [f.model_copy(update=dict(f.rivals[n])) for f in self.folds] for n in names}
        return [own, *(own.as_other(n.upper(), self.baselines[n], folds[n]) for n in names)]

    @property
    def train_videos(self) -> int:
        """The number of training videos, as a rounded mean over the folds."""
        return round(np.mean([len(fold.train) for fold in self.folds]).item())

    @property
    def has_video_scores(self) -> bool:
        return all(fold.videos for fold in self.folds)

    def units(self, key: str, by_video: bool) -> Units:
        """One score, for each test video or for each fold, where it is defined."""
        units: Units = {}
        for fold in self.folds:
            parts: dict[str, Any] = {"\n".join(fold.test): fold.metrics}
            if by_video and fold.videos:
                parts = fold.videos
            if by_video and fold.calibration and key == "step_ece":
                bins = fold.calibration.items()
                parts = {name: {key: binned_calibration_error(each)} for name, each in bins}
            if by_video and fold.pixels:
                parts = {
                    name: mask_scores(np.array(list(counts.values())), list(counts))
                    for name, counts in fold.pixels.items()
                }
            for family, scores_from in POOLED.items() if by_video else ():
                counts = {
                    name: each[family] for name, each in fold.counts.items() if family in each
                }
                if counts and key in scores_from(next(iter(counts.values()))):
                    parts = {name: scores_from(each) for name, each in counts.items()}
            scored = {name: {key: each[key]} for name, each in parts.items() if _has(each, key)}
            if scored:
                units.setdefault(fold.seed, []).append(scored)
        return units

    def count(self, over: str) -> int:
        """How many seeds, folds or test videos have scores of their own."""
        if over == "seeds":
            return len({fold.seed for fold in self.folds})
        if over == "folds":
            return len({tuple(fold.test) for fold in self.folds})
        return len(self.test_videos) if self.has_video_scores else 0

    @property
    def test_videos(self) -> set[str]:
        return {name for fold in self.folds for name in fold.test}


@dataclass(frozen=True)
class Difference:
    """One run's score minus another's."""

    value: float
    low: float | None  # the 95% interval's ends; None with one test video and one seed
    high: float | None
    over: str  # what the interval is over, such as "8 videos and 3 seeds"


def as_number(score: float | list) -> float:
    """A score as one number. That of the waypoints is the mean over their horizons."""
    return float(mean_of_known(np.ravel(score)))


def deviation(run: RunScores, key: str, over: str) -> float | None:
    """A score's sample standard deviation over one of SPREADS, with the others averaged."""
    units = run.units(key, by_video=over != "folds")
    if over == "seeds":
        values = [_mean(units, key, {seed}, _names(units)) for seed in units]
    else:
        values = [_mean(units, key, set(units), {name}) for name in _names(units)]
    return float(np.std(values, ddof=1)) if len(values) > 1 else None


def paired_difference(run: RunScores, reference: RunScores, key: str) -> Difference:
    """`run`'s score minus that of `reference`, which was tested on the same videos.

    Another set of patients would give another difference, and so would other seeds. The interval
    allows for both, by leaving out each patient and each seed in turn.
    """
    by_video = run.has_video_scores and reference.has_video_scores
    ours, theirs = (each.units(key, by_video) for each in (run, reference))
    names = _names(ours) | _names(theirs)
    our_seeds = set(ours)
    their_seeds = set(theirs)

    def difference(names: set[str], our_seeds: set[int], their_seeds: set[int]) -> float:
        return _mean(ours, key, our_seeds, names) - _mean(theirs, key, their_seeds, names)

    left_out: list[tuple[str, list[float]]] = []
    patients: dict[int | str, set[str]] = {}
    for name in sorted(names):
        patients.setdefault(run.patients.get(name, name) if by_video else name, set()).add(name)
    if len(patients) > 1 and _names(ours) == _names(theirs):
        values = [difference(names - own, our_seeds, their_seeds) for own in patients.values()]
        unit = "videos" if len(patients) == len(names) else "patients"
        left_out.append((unit if by_video else "folds", values))
    our_rests = [our_seeds - {seed} for seed in our_seeds if len(our_seeds) > 1]
    their_rests = [their_seeds - {seed} for seed in their_seeds if len(their_seeds) > 1]
    if our_seeds == their_seeds:  # a seed draws the same training videos in both, so they pair up
        left_out.append(("seeds", [difference(names, rest, rest) for rest in our_rests]))
    else:
        left_out.append(("seeds", [difference(names, rest, their_seeds) for rest in our_rests]))
        left_out.append(("seeds", [difference(names, our_seeds, rest) for rest in their_rests]))
    left_out = [(unit, values) for unit, values in left_out if values]
    value = as_number(run.metrics[key]) - as_number(reference.metrics[key])
    if not left_out:
        return Difference(value, None, None, "")
    margin = jackknife_margin(*(values for _, values in left_out))
    over = " and ".join(f"{len(values)} {unit}" for unit, values in left_out)
    return Difference(value, value - margin, value + margin, over)


def _has(scores: VideoScores, key: str) -> bool:
    return scores.get(key, {}) != {}


def _names(units: Units) -> set[str]:
    return {name for folds in units.values() for fold in folds for name in fold}


def _mean(units: Units, key: str, seeds: set[int], names: set[str]) -> float:
    """The score over these seeds and videos alone, averaged in the same order as in `finetune`."""
    by_seed = []
    for seed in seeds:
        folds = [[each for name, each in fold.items() if name in names] for fold in units[seed]]
        by_seed.append(as_number(average_folds([fold for fold in folds if fold]).get(key, np.nan)))
    return float(mean_of_known(by_seed))
