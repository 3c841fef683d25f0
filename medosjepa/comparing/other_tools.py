"""Another tool's prediction files, scored against the labels of a run's test videos."""

from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

import numpy as np

from medosjepa.comparing.run_scores import RunScores, SavedFold
from medosjepa.core.errors import UserError
from medosjepa.core.keys import class_key
from medosjepa.core.settings.medos import Vocabulary
from medosjepa.core.settings.reading import ReadingConfig
from medosjepa.core.text import first_few, printable
from medosjepa.datasets.episode import class_indices
from medosjepa.datasets.labels import Labels
from medosjepa.datasets.readers.pairing import VideoIndex, find_label_files, names_no_video
from medosjepa.datasets.readers.parts import Part, PartReader
from medosjepa.datasets.tables.csv_table import read_columns
from medosjepa.datasets.tables.layout import Layout
from medosjepa.datasets.tables.table import Table
from medosjepa.evaluation.by_class import fold_scores
from medosjepa.evaluation.scoring import (
    MODEL,
    ScoredVideo,
    average_folds,
    predicted_classes_of,
    score_classes_and_segments,
    score_video,
)
from medosjepa.video.frames import NoVideo

_MIN_COVERAGE = 0.99  # of the labelled samples. With less, a warning says so
_NO_ANSWER = "(no answer)"
# These need a probability for each class, and a file of labels has none.
_NEED_PROBABILITIES = ("phase_ap", "action_ap", "step_ece")


def scores_of_files(
    place: Path, run: RunScores, reading: ReadingConfig, warn: Callable[[str], None]
) -> RunScores:
    """`run` with the scores of the files in `place`, which are read as labels are."""
    folds = [fold for fold in run.folds if fold.seed == run.folds[0].seed]
    truths = {name: _truth(run, fold, name) for fold in folds for name in fold.test}
    sources = [NoVideo(f"{name}.csv", [table.path]) for name, table in truths.items()]
    reading = reading.model_copy(update={"labels": str(place)})
    reader = PartReader([*sources], list(truths), reading, Layout())
    # Beside a single test video, another one's `case2/segments.csv` would be taken for its own.
    index = VideoIndex([*sources], list(truths))
    files = [
        file
        for file in find_label_files(place, str(place))
        if place in (file, file.parent)
        or not names_no_video(file)
        or index.find(str(file), file) is not None
    ]
    reader.read_files({}, files)
    if missing := [name for number, name in enumerate(truths) if number not in reader.parts]:
        reasons = " ".join(list(reader.left_out.values())[:2])
        raise UserError(
            f"{place} has no predictions for the test video(s) {first_few(missing)} of {run.path}. "
            f"Name a file after each, with time and step. {reasons}".strip()
        )
    videos = {
        name: _scored(name, table, reader.parts[number], warn)
        for number, (name, table) in enumerate(truths.items())
    }
    tests = [[videos[name] for name in fold.test] for fold in folds]
    metrics = average_folds([[video.scores[MODEL] for video in test] for test in tests])
    if not metrics:
        raise UserError(f"{place} predicts nothing that {run.path} has labels for.")
    scored = [
        SavedFold.model_validate(dict(fold) | vars(fold_scores(test)) | {"finished": True})
        for fold, test in zip(folds, tests, strict=True)
    ]
    name = printable(place.absolute().stem)
    return run.as_other(name, metrics, scored).model_copy(
        update={"path": place, "leaks": {}, "backbone": None}
    )


def _truth(run: RunScores, fold: SavedFold, video: str) -> Table:
    """The run's own predictions for a test video, which have the labels beside them."""
    folder = run.path / f"seeds/{fold.seed}" if run.count("seeds") > 1 else run.path
    folder = folder / "folds" / quote(fold.name, "") if run.count("folds") > 1 else folder
    path = folder / "predictions" / f"{video}.csv"
    if not path.is_file():
        raise UserError(f"{path} is missing, and it holds the labels. Repeat that run's finetune.")
    return read_columns(path, "frame", "time")


def _scored(name: str, truth: Table, parts: list[Part], warn: Callable[[str], None]) -> ScoredVideo:
    times = truth.numbers("time")
    labels = {
        head: np.array([*map(class_key, truth.columns.get(f"true_{head}", [""] * len(times)))])
        for head in ("step", "action")
    }
    risk = truth.numbers("true_risk") if "true_risk" in truth.columns else times * np.nan
    predictions, classes = {}, {}
    for head, series in (pair for part in parts for pair in part.episode.label_series().items()):
        is_known = np.isfinite(risk) if head == "risk" else labels.get(head, np.array([""])) != ""
        if not is_known.any():
            continue
        if head == "risk":
            answers = series.at(times, np.nan)
            predictions[head], is_given = np.nan_to_num(answers), np.isfinite(answers)
        else:
            answers = np.array([class_key(each) for each in series.at(times, _NO_ANSWER)])
            if any("|" in key for key in {*labels[head], *answers}):
                warn("Actions of which several hold at once are not scored for another tool.")
                continue
            if not {*answers} & {*labels[head]}:
                raise UserError(
                    f"{series.file} has the {head}s {first_few(sorted({*answers}))}, and the "
                    f"labels have {first_few(sorted({*labels[head][is_known]}))}. Use their names."
                )
            classes[head] = tuple(sorted({*answers, *labels[head][is_known]}))
            predictions[head] = np.eye(len(classes[head]))[class_indices(answers, classes[head])]
            is_given = answers != _NO_ANSWER
        if (share := is_given[is_known].mean()) < _MIN_COVERAGE:
            warn(f"{series.file} has a {head} for {share:.0%} of the labels. The rest are wrong.")
    vocabulary = Vocabulary(steps=classes.get("step", ()), actions=classes.get("action", ()))
    nothing = np.full((len(times), 0), np.nan)
    known = Labels(labels["step"], labels["action"], risk, nothing, nothing, nothing)
    scores = score_video(predictions, known, vocabulary)
    scores |= score_classes_and_segments(predictions, known, vocabulary, times)
    scores = {key: value for key, value in scores.items() if key not in _NEED_PROBABILITIES}
    pairs = predicted_classes_of(predictions, known, vocabulary)
    return ScoredVideo(name, {MODEL: scores}, vocabulary, times, pairs)
