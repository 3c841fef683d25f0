"""The reader for JIGSAWS (Gao et al., MICCAI M2CAI workshop 2014).

It has bench-top trials with gestures and the robot's kinematics, both at 30 Hz.

We take the left camera, and the waypoints of the right patient-side tool.
"""

import re
from pathlib import Path

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.settings.reading import ReadingConfig
from medosjepa.datasets.episode import (
    Dataset,
    Episode,
    Signals,
    TimeSeries,
    Warn,
    is_count,
    read_label_cells,
    row_error,
)
from medosjepa.datasets.kinematics import Kinematics
from medosjepa.video.reader import VIDEO_SUFFIXES, VideoFile

_FPS = 30  # of the gestures' frame numbers and of the kinematics' rows
_COLUMNS = 76  # in a row of kinematics
_TOOL_COLUMNS = 19  # position in metres (3), rotation matrix (9), velocities (6) and gripper (1)
_PATIENT_SIDE_TOOLS = (57, 38)  # the first column of the right tool, then of the left
GESTURES = [f"G{number}" for number in range(1, 16)]


def is_jigsaws(root: Path, top: Path) -> bool:
    """Whether `root` holds JIGSAWS tasks. Their labels cannot be moved away from the videos."""
    return top == root and bool(_task_folders(root))


def _task_folders(root: Path) -> list[Path]:
    """The folders of JIGSAWS tasks, such as Suturing, which hold transcriptions/ and video/.

    `root` may be one task, or hold several, each perhaps unpacked into a folder of its name.
    """
    patterns = ("transcriptions/", "*/transcriptions/", "*/*/transcriptions/")
    tasks = (path.parent for pattern in patterns for path in root.glob(pattern))
    return sorted(task for task in tasks if (task / "video").is_dir())


def read_jigsaws(root: Path, top: Path, reading: ReadingConfig, warn: Warn) -> Dataset:
    """Reads the trials of every task in `root`. One without a transcription is warned of."""
    episodes = []
    for task in _task_folders(root):
        videos = _videos_by_trial(task)
        for path in sorted((task / "transcriptions").glob("[!.]*.txt")):
            if path.stem not in videos:
                raise UserError(
                    f"{path} has no video in {task / 'video'}. Restore it, or remove the labels."
                )
        for name, video in videos.items():
            gestures = task / "transcriptions" / f"{name}.txt"
            if not gestures.exists():  # the dataset ships some trials without one
                warn(f"Left out {video}: its label file {gestures} is missing.")
                continue
            robot = _kinematics(task / "kinematics/AllGestures" / f"{name}.txt", task)
            surgeon = name.rpartition("_")[2][:1]  # "H" in Knot_Tying_H003
            signals = Signals(frame_rate=_FPS, robot=robot)
            episodes.append(Episode(name, VideoFile(video), signals, surgeon, _gestures(gestures)))
    return Dataset(episodes, sample_rate=3, step_classes=GESTURES)


def _videos_by_trial(task: Path) -> dict[str, Path]:
    """One video for each trial. capture1, the left camera, sorts first and so is preferred."""
    videos: dict[str, Path] = {}
    for path in sorted((task / "video").glob("[!.]*")):
        if path.suffix.lower() in VIDEO_SUFFIXES:
            videos.setdefault(re.sub(r"_capture[12]$", "", path.stem), path)
    return videos


def _gestures(path: Path) -> TimeSeries | None:
    """Reads a transcription, whose rows each give a first frame, a last frame and a gesture."""
    spans = []
    for row, cells in read_label_cells(path):
        if len(cells) != 3 or not all(map(is_count, cells[:2])) or int(cells[0]) > int(cells[1]):
            raise row_error(
                path, row, "expected a first frame, a last frame and a gesture: 80 219 G1."
            )
        first, last, gesture = cells
        if gesture.upper() not in GESTURES:
            raise row_error(path, row, f"unknown gesture '{gesture}'. Use G1 to G15.")
        # The file counts frames from 1, and both ends belong to the gesture.
        spans.append(((int(first) - 1) / _FPS, int(last) / _FPS, gesture.upper(), row))
    if not spans:
        return None
    start, end, names, rows = zip(*sorted(spans), strict=True)
    return TimeSeries(path, rows, np.array(start), np.array(end), np.array(names, object))


def _kinematics(path: Path, task: Path) -> Kinematics | None:
    """The poses of the two patient-side tools, or None if the task has no kinematics/."""
    if not (task / "kinematics").is_dir():
        return None
    rows = []
    for row, cells in read_label_cells(path, r"\S+"):
        try:
            values = np.array(cells, float)
        except ValueError as error:
            raise row_error(path, row, f"{error}. Restore the file.") from error
        if len(values) != _COLUMNS or not np.isfinite(values).all():
            raise row_error(path, row, f"expected {_COLUMNS} numbers. Restore the file.")
        rows.append(values)
    if not rows:
        raise UserError(f"{path} is empty. Restore it.")
    table = np.array(rows)
    tools = np.stack([table[:, first : first + _TOOL_COLUMNS] for first in _PATIENT_SIDE_TOOLS], 1)
    return Kinematics(
        time=np.arange(len(rows)) / _FPS,
        position=1000 * tools[..., :3],
        rotation=tools[..., 3:12].reshape(len(rows), -1, 3, 3),
        gripper=tools[..., 18],
    )
