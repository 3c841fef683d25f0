"""`predict`: a fine-tuned model's outputs over a video, or over every video in a folder."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from medosjepa.compute.devices import choose_device, without_tf32
from medosjepa.core.errors import DiskFault, UserError
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.settings.medos import Vocabulary
from medosjepa.core.storage.csv_files import csv_bytes
from medosjepa.core.storage.default_paths import default_folder
from medosjepa.core.storage.editable_files import file_hash
from medosjepa.core.storage.files import (
    StrPath,
    check_outputs,
    remove_leftovers,
    require_suffix,
    sole_writer,
)
from medosjepa.core.text import printable
from medosjepa.datasets.episode import Signals
from medosjepa.datasets.inputs import warn_of_unmatched_inputs
from medosjepa.datasets.predictions import refuse_to_replace_labels
from medosjepa.datasets.readers.episode_csv import read_signals
from medosjepa.datasets.sources import find_sources, require_rates
from medosjepa.medos.model import MedOS
from medosjepa.prediction.predict_video import (
    PREDICTIONS_FILE,
    Case,
    PredictedVideo,
    VideoPredictor,
    holds_predictions_of,
    refuse_to_replace_corrections,
    write_unless_edited,
)
from medosjepa.video.frames import Source
from medosjepa.video.reader import VideoFile
from medosjepa.video.viewing import Viewing
from medosjepa.video.writer import refuse_to_replace_recording
from medosjepa.weights.store import load, read_card, weights_path
from medosjepa.workflows.arguments import seconds_of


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


@without_tf32()
def predict(
    video: StrPath,
    *,
    model: StrPath,
    out: StrPath | None = None,
    overlay: StrPath | None = None,
    episode: StrPath | None = None,
    starts_at: float | str | None = None,
    offline: bool = False,
    folder_fps: float | None = None,
    layout: str | None = "auto",
    tone: str | None = "auto",
    device: str | None = None,
    observer: Observer | None = None,
) -> PredictResult:
    """Write a CSV of predictions over time. `episode` is a CSV with vitals and robot state.

    `starts_at` is how far into the operation the video begins, in seconds or as "12:30". With
    `offline`, the step at each moment is judged from the later frames too.

    For a folder of videos, `out` and `episode` are folders, and the same call resumes.
    """
    recorder = WarningRecorder(observer)
    torch_device = choose_device(device, recorder.warn)
    video = Path(video)
    if isinstance(starts_at, str):
        starts_at = seconds_of(starts_at, "--starts-at")
    overlay = Path(overlay) if overlay else None
    episode = Path(episode) if episode else None
    require_suffix(overlay, ".mp4")
    found = find_sources([video], folder_fps, Viewing.of(layout, tone))
    is_own = partial(holds_predictions_of, found.footage)
    folder = Path(out or default_folder("predict", [video], is_own=is_own))
    sources = _videos_outside(folder, video, found.footage)
    require_rates([source for source in found.untimed if source in sources])
    skipped = found.skipped
    # A folder that holds just one video counts as that video, unless `out` is a folder too.
    names_a_csv = not out or folder.suffix.lower() == ".csv"
    is_single = len(sources) == 1 and (names_a_csv or sources[0].name == str(video))
    if is_single:
        out = folder if out else folder / PREDICTIONS_FILE
        require_suffix(out, ".csv")
        cases = [Case(_relative_name(sources[0], video).name, sources[0], episode, out, overlay)]
        _check_outputs(cases[0], recorder.note)
    else:
        out = folder
        cases = _cases_of_folder(video, sources, out, overlay, episode)
        if episode and (alone := [case.name for case in cases if not case.episode]):
            recorder.warn(printable(f"{episode} has no CSV for {', '.join(alone)}."))
    summary = None if is_single else out / "summary.csv"
    with sole_writer(summary or out):
        network = _load_finetuned(model).to(torch_device)
        model_hash = file_hash(weights_path(model))
        predictor = VideoPredictor(network, model_hash, recorder, starts_at, offline)
        vocabulary = predictor.vocabulary
        for case in cases:
            files = [case.predictions, case.record_file, *case.step_files, case.overlay]
            remove_leftovers(filter(None, files))
        for name, reason in skipped.items():
            _warn_of_skipping(name, reason, recorder)
        if summary:
            videos = _predict_all(predictor, cases, skipped, recorder)
            remove_leftovers([summary])
            write_unless_edited(summary, _summary_csv(videos), recorder.warn)
        else:
            signals = _signals(cases[0], vocabulary, recorder)
            videos = [predictor.predict(cases[0], signals, "Predicting")]
    return PredictResult(
        out=out,
        overlay=overlay if is_single else None,
        rows=sum(each.rows for each in videos),
        sample_rate=vocabulary.sample_rate,
        heads=_outputs_of(network),
        warnings=recorder.warnings,
        videos=videos,
        skipped=skipped,
        summary=summary,
    )


def _outputs_of(network: MedOS) -> list[str]:
    vocabulary = network.config.vocabulary
    heads: list[str] = [head for head in vocabulary.heads if head != "world"]
    if network.shows_salience:
        heads.append("salience")
    heads += vocabulary.forecasts
    if network.world is not None and not network.is_design_1:
        heads.append("surprise")
    return heads


def _videos_outside(out: Path, root: Path, footage: list[Source]) -> list[Source]:
    """The videos under `root`, but for overlays in `out`."""
    if root.is_dir() and root.resolve().is_relative_to(out.resolve()):
        raise UserError(f"{out} holds the videos. Give the results a folder of their own.")
    sources = [
        source
        for source in footage
        if not (root.is_dir() and source.files[0].resolve().is_relative_to(out.resolve()))
    ]
    if not sources:
        raise UserError(f"{root} holds 0 videos. Give a video, its frames, or a folder of either.")
    return sources


def _relative_name(source: Source, root: Path) -> Path:
    """A video's path below `root`, without its suffix. `root` itself goes by its own name."""
    path = Path(source.name).relative_to(root)
    if not path.name:
        path = Path(root.resolve().name if root.is_dir() else root.name)
    # One of several series of frames in a folder is named by a pattern, such as `left_*`.
    return path.with_name(
        path.stem if isinstance(source, VideoFile) else path.name.replace("*", "N")
    )


def _cases_of_folder(
    root: Path, sources: list[Source], out: Path, overlay: Path | None, episodes: Path | None
) -> list[Case]:
    """A case for each video, with a folder under `out` that is named as it is under `root`."""
    many = f"{root} holds {len(sources)} videos, so"
    if out.suffix.lower() == ".csv" or out.is_file():
        raise UserError(f"{many} --out must be a folder, not {out}.")
    if overlay and overlay != Path(overlay.name):
        raise UserError(f"{many} --overlay must be a bare name, which goes into each one's folder.")
    if episodes and not episodes.is_dir():
        raise UserError(f"{many} --episode must be a folder with a CSV named after each.")
    names = [_relative_name(source, root).as_posix() for source in sources]
    counts = Counter(name.casefold() for name in names)
    taken: set[str] = set()
    cases = []
    for source, name in zip(sources, names, strict=True):
        episode = episodes / f"{name}.csv" if episodes else None
        if counts[name.casefold()] > 1 and isinstance(source, VideoFile):
            name += source.files[0].suffix  # such as case1.mp4 beside case1.avi
        while name.casefold() in taken:  # many disks do not tell A from a
            name += "_"
        taken.add(name.casefold())
        folder = out / name
        episode = episode if episode and episode.is_file() else None
        cases.append(
            Case(name, source, episode, folder / PREDICTIONS_FILE, overlay and folder / overlay)
        )
    return cases


def _check_outputs(case: Case, note: Callable[[str], None]) -> None:
    video = Path(case.source.name)
    inputs = [video, video.absolute().with_suffix(".csv"), case.episode or video]
    guards = refuse_to_replace_labels, refuse_to_replace_recording
    refuse_to_replace_corrections(case)
    check_outputs([case.predictions, case.overlay], inputs, note, *guards)


def _load_finetuned(model: StrPath) -> MedOS:
    network = load(model)
    if not isinstance(network, MedOS):
        raise UserError(
            f"{model} is only pretrained. Run finetune on it, and give that run's folder."
        )
    if not read_card(model).steps:
        raise UserError(f"The heads of {model} were never trained. Fine-tune it for some steps.")
    return network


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
            _check_outputs(case, observer.note)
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
