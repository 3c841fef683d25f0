"""Detection of a labelled dataset's format from its folder layout."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from medosjepa.core.errors import UserError
from medosjepa.core.settings.reading import ReadingConfig
from medosjepa.datasets.episode import Dataset, Warn
from medosjepa.datasets.masks.reading import holds_masks
from medosjepa.datasets.readers.episodes import read_episodes
from medosjepa.datasets.readers.label_formats import FOLDER_LAYOUTS
from medosjepa.datasets.readers.signals import with_signals
from medosjepa.datasets.tables.layout import Layout, warn_of_fixed_format
from medosjepa.video.reader import VIDEO_SUFFIXES
from medosjepa.video.viewing import Viewing


def read_dataset(root: Path, warn: Warn, reading: ReadingConfig | None = None) -> Dataset:
    """Reads the dataset in `root`, or that one video, with the reader for its format."""
    reading = reading or ReadingConfig()
    if not root.exists():
        raise UserError(f"{root} does not exist. Give the folder of a labelled dataset.")
    if root.is_file() and root.suffix.lower() not in VIDEO_SUFFIXES:
        raise UserError(
            f"{root} is a file, and no video. Give the videos' folder, and a label file that lies "
            "elsewhere with --labels."
        )
    viewing = Viewing.of(reading.layout, reading.tone)
    Layout().overridden(reading)  # checked first, so that its error is not blamed on a file
    try:
        dataset = _read_own_layout(root, Path(reading.labels or root), reading, warn)
        if dataset is None:
            # With --labels, a known layout still gives the videos' names and frame numbers.
            known = reading.labels and _read_own_layout(root, root, reading, lambda _: None)
            dataset = read_episodes(root, warn, reading, known or None)
    except UserError as error:
        # Asked last, since a folder may have both, as CVAT's polygons beside its tags.
        if reading.labels or not holds_masks(root):
            raise
        raise UserError(
            f"{root} holds segmentation masks, and no labels over time. Give videos with steps or "
            "actions. The commands labels, probe and finetune take masks."
        ) from error
    if not dataset.episodes:
        raise UserError(f"{root} has labels, but no video that goes with them. Add the videos.")
    name, count = Counter(episode.name.casefold() for episode in dataset.episodes).most_common(1)[0]
    if count > 1:
        raise UserError(f"{count} videos in {root} are called {name}. Rename or remove one.")
    for episode in dataset.episodes:
        episode.source = episode.source.viewed(viewing)
    return with_signals(dataset, reading.signal_headings, warn) if reading.signals else dataset


def _read_own_layout(
    root: Path, labels: Path, reading: ReadingConfig, warn: Warn
) -> Dataset | None:
    """The dataset, if the folder `labels` has a layout with a reader of its own."""
    if labels.name == "phase_annotations":  # --labels may name Cholec80's inner folder
        labels = labels.parent
    for layout in FOLDER_LAYOUTS:
        if layout.matches(root, labels):
            dataset = layout.read(root, labels, reading, warn)
            warn_of_fixed_format(reading, layout.unused_flags, layout.name, warn)
            return replace(dataset, kind=layout.name, official_splits=layout.splits)
    return None
