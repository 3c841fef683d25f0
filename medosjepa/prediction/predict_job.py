"""`predict`'s work on all its videos. In a folder, one that fails is skipped."""

from dataclasses import dataclass
from pathlib import Path

from medosjepa.core.errors import DiskFault, UserError
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.settings.medos import Vocabulary
from medosjepa.core.storage.csv_files import csv_bytes
from medosjepa.core.storage.files import remove_leftovers
from medosjepa.core.storage.outputs import write_editable
from medosjepa.core.text import printable
from medosjepa.datasets.episode import Signals
from medosjepa.datasets.inputs import warn_of_unmatched_inputs
from medosjepa.datasets.readers.episode_csv import read_signals
from medosjepa.prediction.cases import Case
from medosjepa.prediction.predict_video import PredictedVideo, VideoPredictor


@dataclass(frozen=True)
class PredictResult:
    out: Path  # one video's CSV, or the folder that holds a folder for each video
    overlay: Path | None  # of a single video
    rows: int  # of all videos
    sample_rate: float  # rows a second
    heads: list[str]  # the heads whose outputs were written
    warnings: list[str]
    videos: list[PredictedVideo]
    skipped: dict[str, str]  # the reason, by source name
    summary: Path | None  # for a folder: each video's minutes in each step


def predict_cases(
    predictor: VideoPredictor,
    cases: list[Case],
    skipped: dict[str, str],
    summary: Path | None,
    recorder: WarningRecorder,
) -> PredictResult:
    """Predict one video or, given the path of their `summary`, a folder's.

    Args:
        skipped: The reason for each source that is left out, by its name. More may be added.
    """
    for case in cases:
        files = [case.predictions, case.record_file, *case.step_files, case.overlay]
        remove_leftovers(filter(None, files))
    for name, reason in skipped.items():
        _warn_of_skipping(name, reason, recorder)
    if summary:
        videos = _predict_all(predictor, cases, skipped, recorder)
        remove_leftovers([summary])
        write_editable(summary, _summary_csv(videos), recorder.warn)
    else:
        signals = _signals(cases[0], predictor.vocabulary, recorder)
        videos = [predictor.predict(cases[0], signals, "Predicting")]
    return PredictResult(
        out=summary.parent if summary else cases[0].predictions,
        overlay=None if summary else cases[0].overlay,
        rows=sum(each.rows for each in videos),
        sample_rate=predictor.vocabulary.sample_rate,
        heads=predictor.outputs,
        warnings=recorder.warnings,
        videos=videos,
        skipped=skipped,
        summary=summary,
    )


def _signals(case: Case, vocabulary: Vocabulary, observer: Observer) -> Signals:
    signals = read_signals(case.source, case.episode, observer.warn) if case.episode else Signals()
    remedy = f"Add that to {case.episode}" if case.episode else "Give a CSV with --episode"
    warn_of_unmatched_inputs(signals, vocabulary, remedy, observer.warn)
    return signals


def _predict_all(
    predictor: VideoPredictor, cases: list[Case], skipped: dict[str, str], observer: Observer
) -> list[PredictedVideo]:
    """Predict the cases that are not done yet. One that has a fault is added to `skipped`."""
    videos = []
    for number, case in enumerate(cases, 1):
        try:
            signals = _signals(case, predictor.vocabulary, observer)
            if finished := predictor.finished(case):
                videos.append(finished)
                continue
            case.check_outputs(observer.note)
            videos.append(predictor.predict(case, signals, f"Predicting {number} of {len(cases)}"))
        except UserError as error:
            if isinstance(error, DiskFault):  # every other video would meet it too
                raise
            skipped[case.source.name] = getattr(error, "reason", str(error))
            _warn_of_skipping(case.source.name, skipped[case.source.name], observer)
    if not videos:
        raise UserError("Every video was skipped. The warnings give each one's reason.")
    return videos


def _warn_of_skipping(name: str, reason: str, observer: Observer) -> None:
    observer.warn(printable(f"Skipped {name}: {reason.rstrip('.')}."))


def _summary_csv(videos: list[PredictedVideo]) -> bytes:
    columns: dict[str, list] = {
        "video": [printable(each.name) for each in videos],
        "rows": [each.rows for each in videos],
    }
    if videos[0].minutes:
        columns["minutes"] = [round(sum(each.minutes.values()), 4) for each in videos]
    for step in videos[0].minutes:
        columns[f"minutes:{step}"] = [each.minutes[step] for each in videos]
    return csv_bytes(columns)
