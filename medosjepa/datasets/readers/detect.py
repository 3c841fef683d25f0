"""Detection of a labelled dataset's format from its folder layout."""

from collections import Counter
from pathlib import Path

from medosjepa.core.errors import UserError
from medosjepa.core.settings.reading import ReadingConfig
from medosjepa.datasets.episode import Dataset, Warn
from medosjepa.datasets.readers.cholec80 import read_cholec80
from medosjepa.datasets.readers.cholect import read_cholect45, read_cholect50
from medosjepa.datasets.readers.episodes import read_episodes
from medosjepa.datasets.readers.jigsaws import read_jigsaws, task_folders
from medosjepa.datasets.readers.masks import subfolder
from medosjepa.datasets.readers.pairing import stem_of
from medosjepa.datasets.tables.layout import parse_columns, warn_of_fixed_format
from medosjepa.video.discovery import discover
from medosjepa.video.reader import VIDEO_SUFFIXES
from medosjepa.video.viewing import Viewing


def holds_masks(root: Path) -> bool:
    """Whether `root` has images/ and masks/, and no labelled videos, which would come first."""
    if not (root.is_dir() and subfolder(root, "images") and subfolder(root, "masks")):
        return False
    markers = ("labels/VID*.json", "triplet/VID*.txt", "phase_annotations")
    if any(any(root.glob(marker)) for marker in markers) or task_folders(root):
        return False
    # An episode's CSV is named like its video or frame folder. Any other is only a list.
    tables = {str(path.with_suffix("")).casefold() for path in root.rglob("*.[cC][sS][vV]")}
    for source in discover([root]).footage if tables else []:
        if str(stem_of(source)).casefold() in tables:
            return False
    return True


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
    parse_columns(reading.columns)  # a fault in the flag is no fault of any one file
    if not reading.labels and holds_masks(root):
        raise UserError(
            f"{root} holds segmentation masks, which only the command probe takes. Give videos "
            "with steps, actions or other labels over time."
        )
    dataset = _read_own_layout(root, Path(reading.labels or root), reading, warn)
    if dataset is None:
        # Other labels for such a dataset name its videos, and count its frames, as it does.
        known = reading.labels and _read_own_layout(root, root, reading, lambda _: None)
        dataset = read_episodes(root, warn, reading, known or None)
    if not dataset.episodes:
        raise UserError(f"{root} has labels, but no video that goes with them. Add the videos.")
    name, count = Counter(episode.name.casefold() for episode in dataset.episodes).most_common(1)[0]
    if count > 1:
        raise UserError(f"{count} videos in {root} are called {name}. Rename or remove one.")
    for episode in dataset.episodes:
        episode.source = episode.source.viewed(viewing)
    return dataset


def _read_own_layout(
    root: Path, labels: Path, reading: ReadingConfig, warn: Warn
) -> Dataset | None:
    """The dataset, if the folder `labels` has a layout with a reader of its own."""
    flags = ["columns", "folder_fps", "label_fps", "time_unit"]  # those that the layout fixes
    if labels.name == "phase_annotations":
        labels = labels.parent
    if any(labels.glob("labels/VID*.json")):
        dataset = read_cholect50(root, labels)
    elif any(labels.glob("triplet/VID*.txt")):
        dataset = read_cholect45(root, labels)
    elif (labels / "phase_annotations").is_dir():
        dataset = read_cholec80(root, labels, reading, warn)
        flags = ["columns"]
    elif labels == root and task_folders(root):
        dataset = read_jigsaws(root, warn)
    else:
        return None
    warn_of_fixed_format(reading, flags, dataset.kind, warn)
    return dataset
