"""A dataset's labels at its samples, as names and as counts, for checking before any training."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from medosjepa.datasets.episode import (
    BOX,
    CLASS_SEPARATOR,
    NO_CLASS,
    Dataset,
    Episode,
    Warn,
    class_key,
)
from medosjepa.datasets.kinematics import TIME_TOLERANCE
from medosjepa.datasets.labels import Labels, labels_at, spelled_classes
from medosjepa.datasets.sampling import episode_samples, lone_labels
from medosjepa.datasets.spans import first_time, video_seconds
from medosjepa.video.frames import Frame, Pixels, Size, sample_interval
from medosjepa.video.images import ImageSequence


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
            heading = BOX[part].replace("_", f"{number + 1 if number else ''}_")
            columns[heading] = boxes[:, number, part]
        return columns

    def max_boxes(self) -> int:
        """The most boxes that one sample has."""
        return int(np.isfinite(self.labels.boxes[..., 0]).sum(1).max())


def class_names(dataset: Dataset) -> dict[str, list[str]]:
    """The dataset's classes of "step" and of "action", spelled as a model would spell them."""
    fixed = {"step": dataset.step_classes, "action": dataset.action_classes}
    columns = {head: filter(None, [getattr(e, head) for e in dataset.episodes]) for head in fixed}
    return {
        head: classes or spelled_classes(name for series in columns[head] for name in series.values)
        for head, classes in fixed.items()
    }


def sample_labels(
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
    if isinstance(source, ImageSequence):
        last_frame = source.numbers[-1]
        intervals = [sample_interval(number / fps, rate) for number in source.numbers]
        frames = np.array(source.numbers)[np.unique(intervals, return_index=True)[1]]
    else:
        last_frame = max(round((seconds - first) * fps) - 1, 0)
        starts = np.arange(sample_interval(first + last_frame / fps, rate) + 1) / rate - first
        frames = np.unique(np.ceil((starts - TIME_TOLERANCE / 2) * fps).clip(0)).astype(int)
    times = first + frames / fps
    label_fps = episode.signals.frame_rate
    episode.check_length(last_frame / label_fps if label_fps else first + last_frame / fps)
    is_folder = isinstance(source, ImageSequence)
    samples: Iterable[Frame] = source.sampled(rate, warn) if decode and not is_folder else []
    if lone_labels(episode).size:
        numbers = source.numbers if isinstance(source, ImageSequence) else range(last_frame + 1)
        unread = (Frame(n, first + n / fps, (0, 0), _no_pixels) for n in numbers)
        every = source.frames(warn) if decode and not is_folder else unread
        samples = episode_samples(every, episode, rate)
    if found := [(frame.number, frame.time) for frame in samples]:
        frames, times = map(np.array, zip(*found, strict=True))
    clock = episode.signals.clock(frames, times)
    labels = labels_at(episode, dataset, clock, np.ones(len(clock), bool))
    names = {head: _names(getattr(labels, head), classes[head]) for head in classes}
    return SampledLabels(episode.name, seconds, frames, times, labels, names)


def _no_pixels(size: Size | None) -> Pixels:
    """Stands in for the picture of a frame of which only the time is needed."""
    return np.empty((0, 0, 3), np.uint8)


def _names(values: np.ndarray, classes: list[str]) -> list[list[str] | None]:
    """Each sample's classes, from (N,) keys or from (N, classes) of 0 and 1."""
    if values.ndim == 1:
        spellings = {class_key(name): name for name in classes}
        return [[spellings.get(key) or str(key)] if key else None for key in values]
    return [
        None if np.isnan(row).any() else [classes[index] for index in np.flatnonzero(row)]
        for row in values
    ]
