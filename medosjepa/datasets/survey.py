"""A dataset's labels at its samples, or its masks' pixels, counted for checking before training."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medosjepa.core.keys import class_key
from medosjepa.core.observer import WarningRecorder
from medosjepa.core.storage.csv_files import csv_file
from medosjepa.core.storage.outputs import csv_guard
from medosjepa.datasets.episode import BOX, CLASS_SEPARATOR, NO_CLASS, Dataset, Episode, Warn
from medosjepa.datasets.inputs import warn_of_late_inputs
from medosjepa.datasets.kinematics import TIME_TOLERANCE
from medosjepa.datasets.labels import Labels, class_names, labels_at
from medosjepa.datasets.patients import videos_by_patient
from medosjepa.datasets.sampling import episode_samples, lone_labels
from medosjepa.datasets.segmentation import MaskDataset
from medosjepa.datasets.spans import first_time, video_seconds
from medosjepa.video.frames import Frame, sample_interval
from medosjepa.video.images import ImageSequence

SAMPLES_CSV = csv_guard(
    r"video,frame,time,step,action,risk(,box[0-9]*_[a-z]+)+(,patient)?", "sampled labels"
)
PIXELS_CSV = csv_guard(r"picture,patient,unknown_pixels,.*", "counts of pixels")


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


@dataclass(frozen=True)
class MaskClassSummary:
    name: str
    share: float  # of all pixels
    pictures: int  # how many show it


@dataclass(frozen=True)
class MaskLabelsResult:
    format: str
    pictures: int
    patients: dict[str, int]  # how many pictures each has
    classes: list[MaskClassSummary]
    unknown_share: float  # of all pixels, so it adds up to 1 with the classes' shares
    out: Path | None
    warnings: list[str]


@dataclass(frozen=True)
class SampledLabels:
    """The labels of one episode's N samples."""

    name: str
    seconds: float  # the video's length
    frames: np.ndarray  # (N,) frame numbers
    times: np.ndarray  # (N,) seconds
    labels: Labels
    # For "step" and "action": each sample's class names, or None if it has no such label.
    names: dict[str, list[list[str] | None]]

    def columns(self, max_boxes: int) -> dict[str, Iterable]:
        """The columns of an episode's CSV, which read back as the same labels."""
        columns: dict[str, Iterable] = {
            "video": [self.name] * len(self.frames),
            "frame": self.frames.tolist(),
            "time": self.times.round(3).tolist(),
        }
        for head, samples in self.names.items():
            cells = ["" if n is None else CLASS_SEPARATOR.join(n) or NO_CLASS for n in samples]
            columns[head] = cells
        columns["risk"] = self.labels.risk
        # Each sample's boxes move to the front, and public sets' boxes may leave the picture.
        boxes = self.labels.boxes
        order = np.isnan(boxes[..., :1]).argsort(1, kind="stable")
        boxes = np.take_along_axis(boxes, order, 1).clip(0, 1)
        boxes = np.pad(boxes, [(0, 0), (0, max_boxes), (0, 0)], constant_values=np.nan)
        for number, part in np.ndindex(max_boxes, 4):
            heading = BOX[part].replace("box", f"box{number + 1}") if number else BOX[part]
            columns[heading] = boxes[:, number, part]
        return columns


def survey_masks(
    data: MaskDataset, root: Path, out: Path | None, recorder: WarningRecorder
) -> MaskLabelsResult:
    """Sums up the masks that were read from `root`. `out` gets a CSV with a row a picture."""
    if data.split_refusal:
        recorder.warn(f"No patients can be held out. {data.split_refusal}")
    counts = dict(zip(data.classes, data.pixel_counts.T, strict=True))
    if out:
        patient_of = {row: patient for patient, rows in data.patients.items() for row in rows}
        with csv_file(out) as add_rows:
            add_rows(
                {
                    "picture": [image.relative_to(root).as_posix() for image in data.images],
                    "patient": [patient_of[row] for row in range(len(data.images))],
                    "unknown_pixels": data.unknown_counts,
                    **{f"pixels_{name}": pixels for name, pixels in counts.items()},
                }
            )
    total = data.pixel_counts.sum() + data.unknown_counts.sum()
    return MaskLabelsResult(
        format=data.format,
        pictures=len(data.images),
        patients={patient: len(rows) for patient, rows in data.patients.items()},
        classes=[
            MaskClassSummary(name, float(pixels.sum() / total), int((pixels > 0).sum()))
            for name, pixels in counts.items()
        ],
        unknown_share=data.unknown_share,
        out=out,
        warnings=recorder.warnings,
    )


def survey_labels(data: Dataset, out: Path | None, recorder: WarningRecorder) -> LabelsResult:
    """Samples every episode's labels, and sums them up. `out` gets a CSV with a row a sample."""
    classes = class_names(data, data.episodes)
    videos = []
    for index, episode in enumerate(data.episodes):
        recorder.progress("Reading", index, len(data.episodes), episode.name)
        videos.append(_sample_labels(episode, data, classes, bool(out), recorder.warn))
        warn_of_late_inputs(episode.signals, episode.name, videos[-1].seconds, recorder.warn)
    if empty := [video.name for video in videos if not video.labels.annotated().any()]:
        recorder.warn(f"No sample of {', '.join(empty[:10])} has a step, action, risk or box.")
    summaries = {head: _class_summaries(videos, head, names) for head, names in classes.items()}
    _warn_of_classes(data, summaries, recorder.warn)
    patients = videos_by_patient(data.episodes)
    if out:
        box_counts = (np.isfinite(video.labels.boxes[..., 0]).sum(1) for video in videos)
        max_boxes = max(1, *(int(counts.max()) for counts in box_counts))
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
    overall = sum(counts, Counter[str]())
    shown_in = Counter(name for video in counts for name in video)
    return [ClassSummary(name, overall[name] / total, shown_in[name]) for name in names if total]


def _sample_labels(
    episode: Episode, dataset: Dataset, classes: dict[str, list[str]], decode: bool, warn: Warn
) -> SampledLabels:
    """An episode's labels at the dataset's sample rate.

    Args:
        classes: From `class_names`.
        decode: Whether to find the samples by decoding a video, as training does. Otherwise its
            frames are taken to be evenly spaced, and only its header is read.
    """
    source = episode.source
    fps = source.frame_rate()
    last_label = max((series.start[-1] for series in episode.label_series().values()), default=0)
    seconds = video_seconds(source, last_label)
    rate = dataset.sample_rate
    first = first_time(source)
    is_folder = isinstance(source, ImageSequence)
    count = max(round((seconds - first) * fps), 1)
    numbers = source.numbers if isinstance(source, ImageSequence) else range(count)
    last_time = first + numbers[-1] / fps
    label_fps = episode.signals.frame_rate
    episode.check_length(numbers[-1] / label_fps if label_fps else last_time)
    samples: Iterable[Frame] = source.sampled(rate, warn) if decode and not is_folder else []
    if is_folder or lone_labels(episode).size:
        empty = np.empty((0, 0, 3), np.uint8)  # only the frames' times are needed
        unread = (Frame(n, first + n / fps, (0, 0), lambda size: empty) for n in numbers)
        every = source.frames(warn) if decode and not is_folder else unread
        samples = episode_samples(every, episode, rate)
    if found := [(frame.number, frame.time) for frame in samples]:
        frames, times = map(np.array, zip(*found, strict=True))
    else:
        starts = np.arange(sample_interval(last_time, rate) + 1) / rate - first
        frames = np.unique(np.ceil((starts - TIME_TOLERANCE / 2) * fps).clip(0)).astype(int)
        times = first + frames / fps
    clock = episode.signals.clock(frames, times)
    labels = labels_at(episode, dataset, clock, np.ones(len(clock), bool))
    names = {
        "step": _names(labels.step, classes["step"]),
        "action": _names(labels.action, classes["action"]),
    }
    return SampledLabels(episode.name, seconds, frames, times, labels, names)


def _names(values: np.ndarray, classes: list[str]) -> list[list[str] | None]:
    """Each sample's classes, from (N,) keys or from (N, classes) of 0 and 1."""
    if values.ndim == 1:
        spellings = {class_key(name): name for name in classes}
        return [[spellings.get(key) or str(key)] if key else None for key in values]
    return [
        None if np.isnan(row).any() else [classes[index] for index in np.flatnonzero(row)]
        for row in values
    ]
