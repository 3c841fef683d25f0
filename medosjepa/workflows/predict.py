"""`predict`: a fine-tuned model's outputs over a video, or over every video in a folder."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from medosjepa.compute.devices import choose_device, without_tf32
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.storage.default_paths import default_folder
from medosjepa.core.storage.files import StrPath, file_hash, require_suffix, sole_writer
from medosjepa.core.text import printable
from medosjepa.datasets.sources import find_sources, relative_name, require_rates, videos_outside
from medosjepa.medos.model import MedOS
from medosjepa.prediction.cases import (
    PREDICTIONS_FILE,
    TABLE_SUFFIXES,
    Case,
    cases_of_folder,
    holds_predictions_of,
    own_table,
    tables_in,
)
from medosjepa.prediction.predict_video import PredictResult, VideoPredictor
from medosjepa.video.viewing import Viewing
from medosjepa.weights.store import load, read_card, weights_path
from medosjepa.workflows.arguments import seconds_of, split_names


@without_tf32()
def predict(
    video: StrPath,
    *,
    model: StrPath,
    out: StrPath | None = None,
    overlay: StrPath | None = None,
    episode: StrPath | None = None,
    signals: str | Sequence[str] = (),
    label_fps: float | None = None,
    starts_at: float | str | None = None,
    offline: bool = False,
    folder_fps: float | None = None,
    layout: str | None = "auto",
    tone: str | None = "auto",
    device: str | None = None,
    observer: Observer | None = None,
) -> PredictResult:
    """Write a CSV of predictions over time. `episode` is a CSV with the inputs besides the picture.

    For a model of signals, `video` may be such a table alone, or a folder of them. `signals` then
    gives their headings, if those differ from training's.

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
    is_table = video.suffix.lower() in TABLE_SUFFIXES and video.is_file()
    found = find_sources([] if is_table else [video], folder_fps, Viewing.of(layout, tone))
    vocabulary = read_card(model).vocabulary
    if vocabulary and vocabulary.signals and not found.footage:
        found.footage = tables_in(video, Path(out) if out else None)
        if found.footage and (overlay or episode):
            raise UserError(f"{video} has no video, so leave out --overlay and --episode.")
    elif is_table:
        raise UserError(f"{video} is a table, and {model} has no signals. Give a video.")
    is_own = partial(holds_predictions_of, found.footage)
    folder = Path(out or default_folder("predict", [video], is_own=is_own))
    sources = videos_outside(folder, video, found.footage)
    if not sources:
        raise UserError(f"{video} holds 0 videos. Give a video, its frames, or a folder of either.")
    require_rates([source for source in found.untimed if source in sources])
    # A folder that holds just one video counts as that video, unless `out` is a folder too.
    names_a_csv = not out or folder.suffix.lower() == ".csv"
    if len(sources) == 1 and (names_a_csv or sources[0].name == str(video)):
        summary = None
        out = folder if out else folder / PREDICTIONS_FILE
        require_suffix(out, ".csv")
        episode = episode or own_table(sources[0])
        cases = [Case(relative_name(sources[0], video).name, sources[0], episode, out, overlay)]
        cases[0].check_outputs(recorder.note)
    else:
        out = folder
        summary = out / "summary.csv"
        cases = cases_of_folder(video, sources, out, overlay, episode)
        if episode and (alone := [case.name for case in cases if not case.episode]):
            recorder.warn(printable(f"{episode} has no CSV for {', '.join(alone)}."))
    with sole_writer(summary or out):
        network = _load_finetuned(model).to(torch_device)
        model_hash = file_hash(weights_path(model))
        predictor = VideoPredictor(
            network, model_hash, recorder, starts_at, offline, split_names(signals), label_fps
        )
        return predictor.run(cases, found.skipped, summary)


def _load_finetuned(model: StrPath) -> MedOS:
    if read_card(model).kind == "segmenter":
        raise UserError(f"{model} gives masks. Run segment with it.")
    network = load(model)
    if not isinstance(network, MedOS):
        raise UserError(
            f"{model} is only pretrained. Run finetune on it, and give that run's folder."
        )
    if not read_card(model).steps:
        raise UserError(f"The heads of {model} were never trained. Fine-tune it for some steps.")
    return network
