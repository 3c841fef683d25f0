"""`labels`: show what is read from a dataset's label files, and write it as one table."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.settings.finetuning import FinetuneConfig
from medosjepa.core.storage.csv_files import csv_file, refuse_to_replace_other_table
from medosjepa.core.storage.files import StrPath, check_outputs, require_suffix
from medosjepa.datasets.episode import Dataset, Warn
from medosjepa.datasets.inputs import warn_of_late_inputs
from medosjepa.datasets.labels import sample_rate_of
from medosjepa.datasets.patients import videos_by_patient
from medosjepa.datasets.readers.detect import read_dataset
from medosjepa.datasets.survey import SampledLabels, class_names, sample_labels
from medosjepa.workflows.reading_flags import Columns, reading_from_flags

_OUR_HEADER = r"video,frame,time,step,action,risk(,box[0-9]*_[a-z]+)+(,patient)?"


@dataclass(frozen=True)
class VideoSummary:
    name: str
    seconds: float
    samples: int
    coverage: float  # the share of its samples that have any label


@dataclass(frozen=True)
class ClassSummary:
    name: str
    share: float  # of the samples that have this kind of label
    videos: int  # how many show it


@dataclass(frozen=True)
class LabelsResult:
    format: str
    columns: dict[str, list[str]]  # for tables, the headings that were read, by their role
    videos: list[VideoSummary]
    hours: float
    sample_rate: float  # samples a second
    samples: int
    # The share of the samples with "any" label, and with a "step", "action", "risk" or "boxes".
    coverage: dict[str, float]
    classes: dict[str, list[ClassSummary]]  # of "step" and "action"
    out: Path | None
    warnings: list[str]
    patients: list[list[str]]  # each one's videos, which every split keeps together


def labels(
    dataset: StrPath,
    *,
    out: StrPath | None = None,
    labels: StrPath | None = None,
    columns: Columns = None,
    time_unit: str | None = None,
    label_fps: float | None = None,
    folder_fps: float | None = None,
    observer: Observer | None = None,
) -> LabelsResult:
    """Read a dataset's or one video's labels as training would. `out` gets a row a sample."""
    recorder = WarningRecorder(observer)
    reading = reading_from_flags(labels, columns, time_unit, label_fps, folder_fps)
    out = None if out is None else Path(out)
    require_suffix(out, ".csv")
    data = read_dataset(Path(dataset), recorder.warn, reading)
    data.note_assumptions(recorder.note)
    data = replace(data, sample_rate=sample_rate_of(data, FinetuneConfig()))
    files = {series.file for each in data.episodes for series in each.label_series().values()}
    guard = partial(refuse_to_replace_other_table, header=_OUR_HEADER, content="sampled labels")
    check_outputs([out], list(files), recorder.note, guard)

    classes = class_names(data)
    videos = []
    for index, episode in enumerate(data.episodes):
        recorder.progress("Reading", index, len(data.episodes), episode.name)
        videos.append(sample_labels(episode, data, classes, bool(out), recorder.warn))
        warn_of_late_inputs(episode.signals, episode.name, videos[-1].seconds, recorder.warn)
    if empty := [video.name for video in videos if not video.labels.annotated().any()]:
        recorder.warn(f"No sample of {', '.join(empty[:10])} has a step, action, risk or box.")
    summaries = {head: _class_summaries(videos, head, names) for head, names in classes.items()}
    _warn_of_classes(data, summaries, recorder.warn)
    patients = videos_by_patient(data.episodes)
    if out:
        max_boxes = max(1, *(video.max_boxes() for video in videos))
        with csv_file(out) as add_rows:
            for video, episode in zip(videos, data.episodes, strict=True):
                rows = video.columns(max_boxes)
                if len(patients) < len(videos):  # so that the file reads back with the same splits
                    rows["patient"] = [episode.patient] * len(video.frames)
                add_rows(rows)
    return LabelsResult(
        format=data.kind,
        columns=data.columns,
        videos=[
            VideoSummary(v.name, v.seconds, len(v.frames), float(v.labels.annotated().mean()))
            for v in videos
        ],
        hours=sum(video.seconds for video in videos) / 3600,
        sample_rate=data.sample_rate,
        samples=sum(len(video.frames) for video in videos),
        coverage=_coverage(videos),
        classes=summaries,
        out=out,
        warnings=recorder.warnings,
        patients=patients,
    )


def _warn_of_classes(data: Dataset, summaries: dict[str, list[ClassSummary]], warn: Warn) -> None:
    """Warns of a lone class, and of those in the files that no sample has."""
    for head, fixed in (("step", data.step_classes), ("action", data.action_classes)):
        classes = summaries[head]
        # A public set's list has classes that these videos need not show.
        if (not fixed or data.columns) and (lost := [c.name for c in classes if not c.videos]):
            warn(
                f"No sample has the {head}(s) {', '.join(lost[:10])}, whose labels fall between "
                f"the samples, at {data.sample_rate:g} a second. Check their ends."
            )
        if len(classes) == 1 and not fixed and (head == "step" or not summaries["step"]):
            warn(
                f"The only {head} is '{classes[0].name}', so there is nothing to tell apart. If "
                f"another column has the classes, give --columns {head}=HEADING."
            )


def _coverage(videos: list[SampledLabels]) -> dict[str, float]:
    masks = {
        "any": [video.labels.annotated() for video in videos],
        "step": [video.labels.known("step") for video in videos],
        "action": [video.labels.known("action") for video in videos],
        "risk": [video.labels.known("risk") for video in videos],
        "boxes": [video.labels.known("heatmap") for video in videos],
    }
    return {kind: float(np.concatenate(each).mean()) for kind, each in masks.items()}


def _class_summaries(
    videos: list[SampledLabels], head: str, names: list[str]
) -> list[ClassSummary]:
    """Each class's share. Where several hold at once, the shares add up to more than 1."""
    labelled = [[each for each in video.names[head] if each is not None] for video in videos]
    counts = [Counter(name for sample in samples for name in sample) for samples in labelled]
    total = sum(map(len, labelled))
    return [
        ClassSummary(name, sum(c[name] for c in counts) / total, sum(name in c for c in counts))
        for name in (names if total else [])
    ]
