"""`predict`'s work: each video's CSV, segments, timeline, ELAN file and overlay, and a summary."""

import itertools
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import torch

from medosjepa.archive.concealing import concealer, redaction_of
from medosjepa.core.errors import UserError
from medosjepa.core.keys import column_name
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.settings.reading import ReadingConfig
from medosjepa.core.skipping import Skipped
from medosjepa.core.storage.csv_files import csv_bytes
from medosjepa.core.storage.files import file_hash, make_folder, remove_leftovers, write_atomically
from medosjepa.core.storage.outputs import write_editable
from medosjepa.core.text import printable
from medosjepa.datasets.episode import Signals
from medosjepa.datasets.inputs import warn_of_late_inputs, warn_of_unmatched_inputs
from medosjepa.datasets.predictions import Predictions, concatenate_predictions, predictions_csv
from medosjepa.datasets.readers.episode_csv import read_signals
from medosjepa.features.extraction import Chunk, extract_features
from medosjepa.features.feature_cache import BlankFeatures
from medosjepa.medos.answers import Answers
from medosjepa.medos.course.learned import consistent
from medosjepa.medos.model import MedOS
from medosjepa.prediction.cases import Case, Record, read_record
from medosjepa.prediction.elan import elan_document
from medosjepa.prediction.online import OnlinePredictor
from medosjepa.prediction.overlay import Overlay, overlay_size
from medosjepa.prediction.segments import Segment, seconds_by_step, segments_csv, step_segments
from medosjepa.prediction.timeline import timeline
from medosjepa.reporting.charts import class_colours
from medosjepa.video.fingerprint import fingerprint
from medosjepa.video.frames import NoVideo, Pixels, Source
from medosjepa.video.reader import VideoFile
from medosjepa.video.source_reading import confirmed, read_samples
from medosjepa.video.writer import write_drawn_video

_FORECASTS_VERSION = 2  # raise it when the same model would forecast otherwise


@dataclass(frozen=True)
class PredictedVideo:
    """One video's files. The three that show steps are None for a model without that head."""

    name: str
    source: str
    predictions: Path
    segments: Path | None
    timeline: Path | None
    elan: Path | None
    overlay: Path | None
    rows: int
    minutes: dict[str, float]  # in each step
    cached: bool  # whether an earlier command had done it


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


@dataclass
class VideoPredictor:
    """A fine-tuned model that writes one video's results at a time."""

    network: MedOS
    model_hash: str  # it identifies the weights
    observer: WarningRecorder
    starts_at: float | None  # the seconds of the operation before each video begins, if known
    offline: bool  # whether the steps are judged from the later frames too
    headings: Sequence[str] = ()  # of the model's signals in order, if the tables have others
    label_fps: float | None = None  # at which those count frames, if not the video's

    def __post_init__(self) -> None:
        self.network.checked_start(self.starts_at)
        if self.offline and self.network.step_chain is None:
            raise UserError(
                "--offline improves the steps alone, and needs a model that predicts them and is "
                "not from an earlier release. Leave it out, or fine-tune again into a new folder."
            )
        self.vocabulary = self.network.config.vocabulary
        known = list(self.vocabulary.signals)
        if self.headings and len(self.headings) != len(known):
            raise UserError(
                f"--signals must name this model's, in order: {', '.join(known) or 'none'}."
            )
        if {*map(column_name, self.headings)} <= {*known}:
            self.headings = known

    def run(
        self, cases: list[Case], skipped: dict[str, str], summary: Path | None
    ) -> PredictResult:
        """Predict one video or, given the path of their `summary`, those of a folder.

        Args:
            skipped: The reason for each source that is left out, by its name.
        """
        for case in cases:
            files = [case.predictions, case.record_file, *case.step_files, case.overlay]
            remove_leftovers(filter(None, files))
        skips = Skipped(self.observer.warn, skipped)
        if summary:
            videos = self._predict_all(cases, skips)
            remove_leftovers([summary])
            write_editable(summary, _summary_csv(videos), self.observer.warn)
        else:
            videos = [self._predict(cases[0], self._signals(cases[0]), "Predicting")]
        heads: list[str] = [head for head in self.vocabulary.heads if head != "world"]
        if self.network.shows_salience:
            heads.append("salience")
        heads += self.vocabulary.forecasts
        if self.network.shows_surprise:
            heads.append("surprise")
        return PredictResult(
            out=summary.parent if summary else cases[0].predictions,
            overlay=None if summary else cases[0].overlay,
            rows=sum(each.rows for each in videos),
            sample_rate=self.vocabulary.sample_rate,
            heads=heads,
            warnings=self.observer.warnings,
            videos=videos,
            skipped=skips.reasons,
            summary=summary,
        )

    def _predict_all(self, cases: list[Case], skipped: Skipped) -> list[PredictedVideo]:
        """Predict the cases that are not done yet. One that has a fault is added to `skipped`."""
        videos = []
        for number, case in enumerate(cases, 1):
            with skipped.if_it_fails(case.source.name):
                signals = self._signals(case)
                if not (video := self._finished(case)):
                    case.check_outputs(self.observer.note)
                    video = self._predict(case, signals, f"Predicting {number} of {len(cases)}")
                videos.append(video)
        if not videos:
            raise UserError("Every video was skipped. The warnings give each one's reason.")
        return videos

    def _signals(self, case: Case) -> Signals:
        warn = self.observer.warn
        reading = ReadingConfig(signals=",".join(self.headings), label_fps=self.label_fps)
        signals = (
            read_signals(case.source, case.episode, warn, reading) if case.episode else Signals()
        )
        names = zip(self.vocabulary.signals, map(column_name, self.headings), strict=True)
        signals.columns = {
            name: signals.columns[own] for name, own in names if own in signals.columns
        }
        if isinstance(case.source, NoVideo) and not signals.columns:
            raise UserError(f"{case.episode} has none of the signals {', '.join(self.headings)}.")
        remedy = f"Add that to {case.episode}" if case.episode else "Give a CSV with --episode"
        warn_of_unmatched_inputs(signals, self.vocabulary, remedy, warn)
        return signals

    def _finished(self, case: Case) -> PredictedVideo | None:
        """An earlier command's results, if they are from the same inputs and all still there."""
        record = read_record(case.record_file)
        result = self._result(case, record, cached=True)
        files = [result.predictions, result.segments, result.timeline, result.elan, result.overlay]
        if record.inputs != self._inputs(case, fingerprint(case.source)):
            return None
        if not all(path.is_file() for path in files if path):
            return None
        if case.overlay and case.overlay.name != record.overlay:  # that file may show another model
            return None
        if case.overlay and record.hidden != redaction_of(case.source):
            return None
        for warning in record.warnings:
            self.observer.warn(warning)
        return result

    def _predict(self, case: Case, signals: Signals, task: str) -> PredictedVideo:
        """Write the video's results. `task` is the label of the progress bar."""
        vocabulary = self.vocabulary
        source = case.source
        recorder = WarningRecorder(self.observer)
        content = fingerprint(source)
        inputs = self._inputs(case, content)
        duration = (source.expected_frames() or 0) / source.frame_rate()
        side = self.network.config.backbone.image_size
        in_rgb = self.network.config.heads.rgb_resize
        rate = vocabulary.sample_rate
        if isinstance(source, NoVideo):
            chunks = BlankFeatures(source, rate, self.network.backbone, None).chunks(
                self.network.device
            )
        else:
            samples = read_samples(
                source, content, rate, lambda frame: frame.model_input(side, in_rgb), recorder.warn
            )
            chunks = extract_features(self.network.backbone, samples, rate)
        make_folder(case.predictions.parent)
        # The overlay's timeline needs the whole video first, so its heatmaps are spooled to disk.
        with tempfile.TemporaryFile(dir=case.predictions.parent) as spool:
            times, *likeliest = self._write_csv(case, chunks, signals, spool, recorder, task)
            record = Record(csv_hash=file_hash(case.predictions), rows=len(times))
            write_atomically(case.record_file, record.model_dump_json().encode())
            record.warnings = [text.encode(errors="replace").decode() for text in recorder.warnings]
            segments = []
            if likeliest:
                steps = vocabulary.steps
                segments = step_segments(times, likeliest[0], likeliest[1], steps, rate, duration)
                seconds = seconds_by_step(segments, steps)
                record.minutes = {step: round(each / 60, 4) for step, each in seconds.items()}
                self._write_step_files(case, segments)
            if case.overlay:
                record.hidden = redaction_of(source)
                end = segments[-1].end if segments else max(duration, times[-1])
                frames = self._overlaid_frames(source, _unspooled(spool), segments, (times[0], end))
                write_drawn_video(
                    case.overlay, confirmed(frames, source, content), source.frame_rate()
                )
                record.overlay = case.overlay.name.encode(errors="replace").decode()
        record.inputs = inputs
        write_atomically(case.record_file, record.model_dump_json().encode())
        return self._result(case, record, cached=False)

    def _inputs(self, case: Case, content: str) -> str:
        """All that the results depend on. `content` is the video's fingerprint."""
        source = case.source
        fps = None if isinstance(source, VideoFile) else source.frame_rate()
        episode = case.episode and file_hash(case.episode)
        inputs = f"{self.model_hash} {content}{source.picture.key} {fps} {episode}"
        if self.starts_at is not None or self.offline:
            inputs += f" {self.starts_at} {self.offline}"
        if self.headings:
            inputs += f" {self.headings!a} {self.label_fps}"
        if "remaining" in self.vocabulary.forecasts:
            inputs += f" forecasts {_FORECASTS_VERSION}"
        return inputs

    def _result(self, case: Case, record: Record, cached: bool) -> PredictedVideo:
        segments, picture, elan = case.step_files if "step" in self.vocabulary.heads else [None] * 3
        return PredictedVideo(
            name=case.name,
            source=case.source.name,
            predictions=case.predictions,
            segments=segments,
            timeline=picture,
            elan=elan,
            overlay=case.overlay,
            rows=record.rows,
            minutes=record.minutes,
            cached=cached,
        )

    def _write_csv(
        self,
        case: Case,
        features: Iterator[Chunk],
        signals: Signals,
        spool: IO[bytes],
        observer: Observer,
        task: str,
    ) -> list[np.ndarray]:
        """Predict the video into its CSV and, for an overlay, into `spool`.

        Returns:
            (N,) seconds and, with a step head, the (N,) likeliest steps and their probabilities.
        """
        network = self.network
        rate = self.vocabulary.sample_rate
        expected_frames = case.source.expected_frames()
        predictor = OnlinePredictor(network, signals, self.starts_at)

        def online() -> Iterator[Predictions]:
            for chunk in map(predictor, features):
                done = min(chunk["frame"][-1], expected_frames or 0)
                observer.progress(task, done, expected_frames, f"{chunk['time'][-1]:.0f} s")
                yield chunk

        chunks = _with_hindsight(online(), predictor, case, rate) if self.offline else online()
        kept = []
        with predictions_csv(case.predictions, self.vocabulary) as write_rows:
            for chunk in chunks:
                write_rows(chunk, {})
                if case.overlay:
                    pickle.dump(chunk, spool)
                step = [chunk["step"].argmax(1), chunk["step"].max(1)] if "step" in chunk else []
                kept.append([chunk["time"], *step])
            # From here on, no record may describe the CSV that is about to be replaced.
            case.record_file.unlink(missing_ok=True)
        last_second = signals.clock(chunk["frame"], chunk["time"])[-1]
        warn_of_late_inputs(signals, case.source.name, last_second, observer.warn)
        return [np.concatenate(parts) for parts in zip(*kept, strict=True)]

    def _write_step_files(self, case: Case, segments: list[Segment]) -> None:
        steps = self.vocabulary.steps
        table, picture, elan = case.step_files
        video = case.source.files[0] if isinstance(case.source, VideoFile) else None
        warn = self.observer.warn
        write_editable(table, segments_csv(segments), warn)
        write_editable(picture, timeline(case.name, segments, steps), warn)
        write_editable(elan, elan_document(segments, steps, video, elan.parent), warn)

    def _overlaid_frames(
        self,
        source: Source,
        predictions: Iterator[Predictions],
        segments: list[Segment],
        span: tuple[float, float],
    ) -> Iterator[tuple[float, Pixels]]:
        """Every frame of the video with its time, overlaid with the latest prediction."""
        samples = ((chunk, row) for chunk in predictions for row in range(len(chunk["frame"])))
        frames = source.frames(lambda _: None)  # the first decoding gave the warnings
        expected_frames = source.expected_frames()
        upcoming = next(samples, None)
        first = next(frames)
        size = overlay_size(first.size)
        colours = class_colours(len(self.vocabulary.steps))
        overlay = Overlay(size, self.vocabulary, segments, colours, span)
        conceal = concealer(source, self.observer.note)
        for count, frame in enumerate(itertools.chain([first], frames)):
            while upcoming and upcoming[0]["frame"][upcoming[1]] <= frame.number:
                overlay.show(*upcoming)
                upcoming = next(samples, None)
                self.observer.progress("Drawing", count, expected_frames, f"{frame.time:.0f} s")
            pixels = conceal(frame.pixels(size), frame.time, frame.number)
            yield frame.time, overlay.on(pixels, frame.time)


def _with_hindsight(
    chunks: Iterator[Predictions], predictor: OnlinePredictor, case: Case, rate: float
) -> Iterator[Predictions]:
    """The same chunks, with their steps smoothed over the whole video. They are spooled to disk."""
    with tempfile.TemporaryFile(dir=case.predictions.parent) as spool:
        kept = []
        for chunk in chunks:
            pickle.dump(chunk, spool)
            kept.append({name: chunk[name] for name in chunk if name.startswith(("time", "step"))})
        steps = predictor.operation.offline_steps(concatenate_predictions(kept))
        for chunk in _unspooled(spool):
            chunk["step"], steps = np.split(steps, [len(chunk["time"])])
            tensors = {k: torch.tensor(v) for k, v in chunk.items() if k not in ("frame", "time")}
            yield chunk | consistent(Answers(**tensors), rate).arrays()


def _unspooled(spool: IO[bytes]) -> Iterator[Predictions]:
    """The chunks that this process has just written to its unnamed file."""
    end = spool.tell()
    spool.seek(0)
    while spool.tell() < end:
        yield pickle.load(spool)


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
