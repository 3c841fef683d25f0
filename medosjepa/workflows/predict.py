"""`predict`: a fine-tuned model's outputs over a video."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from medosjepa.config import Vocabulary
from medosjepa.data.datasets.episode import Signals
from medosjepa.data.datasets.episode_csv import read_episode
from medosjepa.data.discovery import discover
from medosjepa.data.frames import Pixels, Source, at_rate
from medosjepa.data.video_writer import write_video
from medosjepa.devices import choose_device
from medosjepa.errors import UserError
from medosjepa.files import StrPath, atomic_path, refuse_to_overwrite
from medosjepa.io.overlay import Overlay, overlay_size
from medosjepa.io.predictions import Predictions, predictions_csv
from medosjepa.io.weights import load, read_card
from medosjepa.models.medos import MedOS
from medosjepa.observer import Observer, WarningRecorder
from medosjepa.training.predictor import follow
from medosjepa.training.watching import watch
from medosjepa.workflows.arguments import default_folder


@dataclass(frozen=True)
class PredictResult:
    out: Path
    overlay: Path | None
    rows: int
    sample_rate: float
    heads: list[str]
    warnings: list[str]


def predict(
    video: StrPath,
    *,
    model: StrPath,
    out: StrPath | None = None,
    overlay: StrPath | None = None,
    episode: StrPath | None = None,
    folder_fps: float = 1.0,
    device: str | None = None,
    observer: Observer | None = None,
) -> PredictResult:
    """Write a CSV of predictions over time. `episode` is a CSV with vitals and robot state."""
    recorder, target, video = WarningRecorder(observer), choose_device(device), Path(video)
    out = Path(out or default_folder("predict", [video]) / "predictions.csv")
    overlay, episode = (Path(path) if path else None for path in (overlay, episode))
    for path, suffix in ((out, ".csv"), (overlay, ".mp4")):
        if path and path.suffix.lower() != suffix:
            raise UserError(f"The name {path} must end in {suffix}. Choose another.")
    refuse_to_overwrite([out, overlay], [video, video.with_suffix(".csv"), episode or video])
    source, network = _one_source(video, folder_fps), _fine_tuned(model).to(target)
    words, size = network.config.vocabulary, (network.config.backbone.image_size,) * 2
    signals = (
        read_episode(video.stem, source, episode, recorder.warn).signals if episode else Signals()
    )
    _warn_of_absent_inputs(signals, words, episode, recorder)
    expected, rows = source.expected_frames(), 0

    with predictions_csv(out, words) as add:

        def written() -> Iterator[Predictions]:
            nonlocal rows
            frames = at_rate(source.frames(recorder.warn), words.sample_rate)
            samples = ((frame.number, frame.time, frame.pixels(size)) for frame in frames)
            for found in follow(
                network, watch(network.backbone, samples, words.sample_rate), signals
            ):
                add(found, {})
                rows += len(found["frame"])
                done = min(found["frame"][-1], expected or 0)
                recorder.progress("Predicting", done, expected, f"{rows} samples")
                yield found

        predictions = written()
        if overlay:
            with atomic_path(overlay) as partial:
                write_video(partial, _drawn(source, predictions, words), source.frame_rate())
        for _ in predictions:
            pass
    heads = [head for head in words.heads if head != "world"]
    return PredictResult(out, overlay, rows, words.sample_rate, list(heads), recorder.warnings)


def _one_source(video: Path, folder_fps: float) -> Source:
    footage = discover([video], folder_fps).footage
    if len(footage) != 1:
        raise UserError(
            f"{video} holds {len(footage)} videos. Give one video, or one folder of frames."
        )
    return footage[0]


def _fine_tuned(model: StrPath) -> MedOS:
    network = load(model)
    if not isinstance(network, MedOS):
        raise UserError(
            f"{model} is only pretrained. Run finetune on it, and give that run's folder."
        )
    if not read_card(model).steps:
        raise UserError(f"The heads of {model} were never trained. Fine-tune it for some steps.")
    return network


def _warn_of_absent_inputs(
    signals: Signals, words: Vocabulary, episode: Path | None, observer: Observer
) -> None:
    has_robot = signals.robot is not None and signals.robot.tools == words.tools
    absent = {
        "vitals": [f"vital_{name}" for name in words.vitals if name not in signals.vitals],
        "context": [f"context_{name}" for name in words.context if name not in signals.context],
        "robot": [f"the pose of {words.tools} tool(s)"] if words.tools and not has_robot else [],
    }
    names = [name for kind, found in absent.items() if kind not in words.without for name in found]
    if names:
        remedy = f"Add that to {episode}" if episode else "Give a CSV with --episode"
        observer.warn(f"The model was trained with {', '.join(names)}, and goes without. {remedy}.")


def _drawn(
    source: Source, predictions: Iterator[Predictions], words: Vocabulary
) -> Iterator[Pixels]:
    """Every frame under its latest sample's overlay.

    The video is decoded a second time, in step: holding a chunk's frames would take gigabytes.
    """
    samples = ((found, row) for found in predictions for row in range(len(found["frame"])))
    frames, upcoming = source.frames(lambda _: None), next(samples, None)
    first = next(frames)
    size, shown = overlay_size(first.size), None
    for frame in itertools.chain([first], frames):
        if upcoming and upcoming[0]["frame"][upcoming[1]] <= frame.number:
            shown, upcoming = Overlay(size, *upcoming, words), next(samples, None)
        yield shown.on(frame.pixels(size)) if shown else frame.pixels(size)
