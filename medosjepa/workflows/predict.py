"""`predict`: a fine-tuned model's outputs over a video."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from medosjepa.compute.devices import choose_device
from medosjepa.core.config import Vocabulary
from medosjepa.core.errors import UserError
from medosjepa.core.files import StrPath, check_outputs
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.datasets.episode import Signals
from medosjepa.datasets.inputs import warn_of_late_inputs, warn_of_unmatched_inputs
from medosjepa.datasets.readers.episode_csv import read_signals
from medosjepa.inference.extraction import extract_features
from medosjepa.inference.online import predict_online
from medosjepa.inference.overlay import Overlay, overlay_size
from medosjepa.inference.predictions import Predictions, predictions_csv, refuse_to_replace_labels
from medosjepa.medos.model import MedOS
from medosjepa.video.discovery import one_source
from medosjepa.video.frames import Pixels, Source
from medosjepa.video.writer import refuse_to_replace_recording, write_drawn_video
from medosjepa.weights.store import load, read_card
from medosjepa.workflows.arguments import default_folder


@dataclass(frozen=True)
class PredictResult:
    out: Path
    overlay: Path | None
    rows: int
    sample_rate: float  # rows a second
    heads: list[str]  # the heads whose outputs were written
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
    recorder = WarningRecorder(observer)
    torch_device = choose_device(device, recorder.warn)
    video = Path(video)
    out = Path(out or default_folder("predict", [video]) / "predictions.csv")
    overlay = Path(overlay) if overlay else None
    episode = Path(episode) if episode else None
    for path, suffix in ((out, ".csv"), (overlay, ".mp4")):
        if path and path.suffix.lower() != suffix:
            raise UserError(f"The name {path} must end in {suffix}. Choose another.")
    inputs = [video, video.with_suffix(".csv"), episode or video]
    guards = refuse_to_replace_labels, refuse_to_replace_recording
    check_outputs([out, overlay], inputs, recorder.note, *guards)
    source = one_source(video, folder_fps)
    network = _load_finetuned(model).to(torch_device)
    vocabulary = network.config.vocabulary
    size = (network.config.backbone.image_size,) * 2
    signals = read_signals(source, episode, recorder.warn) if episode else Signals()
    remedy = f"Add that to {episode}" if episode else "Give a CSV with --episode"
    warn_of_unmatched_inputs(signals, vocabulary, remedy, recorder.warn)
    expected_frames = source.expected_frames()
    rows = 0
    last_second = 0.0

    with predictions_csv(out, vocabulary) as write_rows:

        def predict_and_write() -> Iterator[Predictions]:
            nonlocal rows, last_second
            frames = source.sampled(vocabulary.sample_rate, recorder.warn)
            samples = ((frame.number, frame.time, frame.pixels(size)) for frame in frames)
            features = extract_features(network.backbone, samples, vocabulary.sample_rate)
            for chunk in predict_online(network, features, signals):
                write_rows(chunk, {})
                rows += len(chunk["frame"])
                last_second = signals.clock(chunk["frame"], chunk["time"])[-1]
                done = min(chunk["frame"][-1], expected_frames or 0)
                recorder.progress("Predicting", done, expected_frames, f"{rows} samples")
                yield chunk

        predictions = predict_and_write()
        if overlay:
            overlaid = _overlaid_frames(source, predictions, vocabulary)
            write_drawn_video(overlay, overlaid, source.frame_rate())
        # The generator writes the CSV as it runs, so exhaust whatever the overlay did not consume.
        for _ in predictions:
            pass
    warn_of_late_inputs(signals, source.name, last_second, recorder.warn)
    heads = [head for head in vocabulary.heads if head != "world"]
    return PredictResult(out, overlay, rows, vocabulary.sample_rate, list(heads), recorder.warnings)


def _load_finetuned(model: StrPath) -> MedOS:
    network = load(model)
    if not isinstance(network, MedOS):
        raise UserError(
            f"{model} is only pretrained. Run finetune on it, and give that run's folder."
        )
    if not read_card(model).steps:
        raise UserError(f"The heads of {model} were never trained. Fine-tune it for some steps.")
    return network


def _overlaid_frames(
    source: Source, predictions: Iterator[Predictions], vocabulary: Vocabulary
) -> Iterator[tuple[float, Pixels]]:
    """Every frame of the video with its time, overlaid with the latest prediction.

    The video is decoded a second time, alongside the predictions, because holding a chunk's frames
    would take gigabytes.
    """
    samples = ((chunk, row) for chunk in predictions for row in range(len(chunk["frame"])))
    frames = source.frames(lambda _: None)  # the first decoder gives the warnings
    upcoming = next(samples, None)
    first = next(frames)
    size = overlay_size(first.size)
    overlay = None
    for frame in itertools.chain([first], frames):
        if upcoming:
            chunk, row = upcoming
            if chunk["frame"][row] <= frame.number:
                overlay = Overlay(size, chunk, row, vocabulary)
                upcoming = next(samples, None)
        pixels = frame.pixels(size)
        yield frame.time, overlay.on(pixels) if overlay else pixels
