"""What `finetune` returns and saves: the scores over all folds and seeds, and of every video."""

import json
from dataclasses import dataclass
from pathlib import Path

from medosjepa.core.constants import SCORES_FILE
from medosjepa.core.json_values import json_value
from medosjepa.core.storage.csv_files import csv_file
from medosjepa.core.storage.files import write_atomically
from medosjepa.core.text import printable
from medosjepa.datasets.splits import Fold
from medosjepa.evaluation.by_class import (
    Confusion,
    FoldScores,
    confusions,
    fold_scores,
    named_scores,
    scores_by_class,
)
from medosjepa.evaluation.phase_metrics import ByClass
from medosjepa.evaluation.scoring import (
    MODEL,
    ScoredVideo,
    Scores,
    average,
    average_folds,
    baselines_in,
    spread,
)
from medosjepa.finetuning import score_sections
from medosjepa.finetuning.rivals import RIVALS
from medosjepa.mcjepa.backbone import Backbone
from medosjepa.reporting.page import REPORT_FILE, Page


@dataclass(frozen=True)
class ScoredFold:
    """One trained model, with its scored test videos."""

    fold: Fold
    seed: int
    model: Path  # the weights file
    steps: int
    finished: bool
    tested: list[ScoredVideo]


@dataclass(frozen=True)
class FoldResult(FoldScores):
    """One fold's videos, weights and test scores, for one seed."""

    name: str
    model: Path  # the weights file
    train: list[str]  # the videos' names, as in `val` and `test`
    val: list[str]
    test: list[str]
    steps: int
    finished: bool  # false if the time limit came before the end of the schedule
    seed: int
    rivals: dict[str, FoldScores]  # of the models that `--baselines` asked for


@dataclass(frozen=True)
class FinetuneResult:
    """What `finetune` returns, and writes to `scores.json`."""

    out: Path
    model: Path | None  # None with several folds or seeds, each of which has its own
    report: Path
    dataset: str
    metrics: Scores
    spread: Scores  # the standard deviation over seeds or, with one seed, over folds
    baselines: dict[str, Scores]
    folds: list[FoldResult]  # every fold of the first seed, then of the next
    warnings: list[str]
    backbone: str
    seeds: list[int]
    videos: dict[str, Scores]  # by test video, averaged over seeds
    classes: dict[str, ByClass]  # by score, for those that have a value for each class
    confusion: dict[str, Confusion]  # by head, summed over test videos and seeds
    leaks: dict[str, str]  # for each test video that a model had already seen, how it had
    patients: dict[str, int]  # by test video, a number that one patient's videos share


def summarise(
    out: Path, dataset: str, backbone: Backbone, scored: list[ScoredFold], warnings: list[str]
) -> FinetuneResult:
    """Average the scores over folds and then seeds, and save them in `out`."""
    tested = [video for each in scored for video in each.tested]
    seeds = list(dict.fromkeys(each.seed for each in scored))

    def of_seed(seed: int, predictor: str) -> Scores:
        tests = [each.tested for each in scored if each.seed == seed]
        return average_folds([[v.scores.get(predictor, {}) for v in test] for test in tests])

    folds = [
        FoldResult(
            name=each.fold.name,
            model=each.model,
            train=each.fold.train,
            val=each.fold.val,
            test=each.fold.test,
            steps=each.steps,
            finished=each.finished,
            seed=each.seed,
            rivals={
                n: fold_scores(each.tested, n) for n in baselines_in(each.tested) if n in RIVALS
            },
            **vars(fold_scores(each.tested)),
        )
        for each in scored
    ]
    model_scores = [of_seed(seed, MODEL) for seed in seeds]
    baselines = {name: average([of_seed(s, name) for s in seeds]) for name in baselines_in(tested)}
    result = FinetuneResult(
        out=out,
        model=folds[0].model if len(folds) == 1 else None,
        report=(out if tested else folds[0].model.parent) / REPORT_FILE,
        dataset=dataset,
        metrics=average(model_scores),
        spread=spread(model_scores if len(seeds) > 1 else [fold.metrics for fold in folds]),
        baselines={name: scores for name, scores in baselines.items() if scores},
        folds=folds,
        warnings=warnings,
        backbone=backbone.name,
        seeds=seeds,
        videos=score_sections.scores_by_video(tested),
        classes=scores_by_class(tested),
        confusion=confusions(tested),
        leaks={video.name: video.leak for video in tested if video.leak},
        patients={video.name: video.patient for video in tested},
    )
    write_atomically(out / SCORES_FILE, json.dumps(json_value(result), indent=1).encode())
    _write_scores_csv(out / "scores.csv", scored, tested)
    if len(folds) > 1 and tested:
        _write_report(result, backbone, scored)
    return result


def _write_scores_csv(path: Path, scored: list[ScoredFold], tested: list[ScoredVideo]) -> None:
    """Every score of every test video, one value a row, for the model and for each baseline."""
    places = [(each.seed, each.fold.name, video) for each in scored for video in each.tested]
    headings = ("seed", "fold", "video", "predictor", "score", "class", "value", "leak")
    rows = []
    for predictor in (MODEL, *baselines_in(tested)):
        for (seed, fold, video), scores in zip(
            places, named_scores(tested, predictor), strict=True
        ):
            place = (seed, printable(fold), printable(video.name), predictor)
            leak = printable(video.leak)
            for key, value in average([scores]).items():
                # A waypoint's error has one value for each horizon, numbered from 1.
                parts: dict = dict(enumerate(value, 1)) if isinstance(value, list) else {"": value}
                by_class = scores[key]
                parts |= by_class if isinstance(by_class, dict) else {}
                rows += [
                    (*place, key, part, round(score, 6), leak) for part, score in parts.items()
                ]
    with csv_file(path) as add_rows:
        add_rows({name: [row[i] for row in rows] for i, name in enumerate(headings)})


def _write_report(result: FinetuneResult, backbone: Backbone, scored: list[ScoredFold]) -> None:
    tested = [video for each in scored for video in each.tested]
    seeds = len(result.seeds)
    folds = len(result.folds) // seeds
    kind = "Cross-validation" if folds > 1 else "Fine-tuning"
    over = "seeds" if seeds > 1 else "folds"
    page = Page(f"{kind} on {result.dataset}", result.warnings)
    page.text(f"Backbone: {backbone.description}. Research use only.")
    page.section(
        "Test scores",
        f"Over {folds} fold(s) and {seeds} seed(s), beside the baselines. Each "
        f"model's curves are in its own report, under {over}/.",
    )
    model = score_sections.marked(MODEL, tested)
    page.scores(
        {model: result.metrics, f"deviation over {over}": result.spread, **result.baselines}
    )
    labels = [
        score_sections.marked(f"{each.fold.name}, seed {each.seed}", each.tested) for each in scored
    ]
    page.scores(
        {label: fold.metrics for label, fold in zip(labels, result.folds, strict=True)}, "By fold"
    )
    trained_on = zip(labels, (", ".join(fold.train) for fold in result.folds), strict=True)
    page.table(["fold", "training videos"], trained_on, "Training videos")
    score_sections.add_test_videos(page, tested)
    page.save(result.out)
