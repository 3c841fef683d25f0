"""The frame rate of a folder of frames, where the files around it show one."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.datasets.readers.cholec80 import FPS, picture_rate, read_phases
from medosjepa.datasets.tables.csv_table import read_columns
from medosjepa.video.images import ImageSequence

_CHOLECSEG8K = re.compile(r"video[0-9]+_[0-9]+/frame_[0-9]+_endo")
_TIME_UNITS = {"": "s", "s": "s", "sec": "s", "seconds": "s", "ms": "ms", "min": "min"}


def shown_rate(sequence: ImageSequence) -> float | None:
    """The rate at which the pictures' names count, from a public set's layout or a label file."""
    first = sequence.files[0].absolute()
    folder = first.parent
    top = folder.parent.parent
    name = folder.name
    cholect_labels = (top / "labels" / f"{name}.json", top / "triplet" / f"{name}.txt")
    if re.fullmatch("VID[0-9]+", name) and any(path.is_file() for path in cholect_labels):
        return 1.0
    if _CHOLECSEG8K.fullmatch(f"{name}/{first.stem}"):
        return float(FPS)  # its names count the frames of Cholec80's videos
    with suppress(UserError):  # a command that uses the labels reports their faults
        if (phases := top / "phase_annotations" / f"{name.lower()}-phase.txt").is_file():
            return float(picture_rate(sequence, read_phases(phases, FPS)))
        if (labels := folder.parent / f"{name}.csv").is_file():
            return _rate_in_table(labels)
    return None


def _rate_in_table(path: Path) -> float | None:
    """The frames a second that a table's columns `frame` and `time` agree on."""
    table = read_columns(path, "frame", "time")
    unit = _TIME_UNITS.get(table.units["time"])
    rows = np.stack([table.numbers("frame"), table.seconds("time", unit or "s")], 1)
    frames, times = rows[np.isfinite(rows).all(1)].T
    if not (unit and len(times) and np.ptp(frames) and np.ptp(times)):
        return None
    rate = np.ptp(frames) / np.ptp(times)
    is_steady = np.ptp(frames - rate * times) <= 1 + 0.01 * np.ptp(frames)
    return round(float(rate), 3) if is_steady and rate <= 1000 else None
