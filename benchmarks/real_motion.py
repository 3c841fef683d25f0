"""Points and Jumps: flow between real frames a second apart, against marks that people made.

Points computes flow at 360 px high, and reads it at each point that both frames mark. It rests on
few marks: one clip has only ten pairs of them. Jumps takes the 134 cases in CholecT50 in which an
instrument's box has its centre outside its next box. A jump is followed if the median flow of the
first box's middle half carries that centre into the second.

All of these clips and videos helped to choose the budgets of inference.
"""

import csv
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from measuring import data_folder
from torch import Tensor

import medosjepa
from medosjepa.evaluation.label_metrics import inside_a_box
from medosjepa.tracking.scores import SIDE, THRESHOLDS
from medosjepa.video.frames import Pixels, resize_pixels
from medosjepa.video.images import read_image
from medosjepa.video.tensors import to_array

Method = Callable[[Pixels, Pixels], Tensor]  # gives (1, 2, H, W)
REAL_HEIGHT = 360


def marked_points(path: Path) -> dict[int, dict[str, np.ndarray]]:
    """For each marked frame, the (x, y) in pixels of each point that it shows."""
    frames: dict[int, dict[str, np.ndarray]] = {}
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            position = np.array([float(row["x"]), float(row["y"])])
            frames.setdefault(int(row["frame"]), {})[row["point"]] = position
    return frames


def point_errors(method: Method, path: Path) -> list[float]:
    """The tracking error of each point between frames a second apart, in TAP-Vid's pixels."""
    marks = marked_points(path)
    numbers = sorted(marks)
    if path.name.startswith("endovis15"):  # these are marked five times a second
        numbers = numbers[1::5]
    errors = []
    with medosjepa.open_video(path.with_suffix(".mp4")) as video:
        height, width = video[0].shape[:2]
        size = round(width * REAL_HEIGHT / height), REAL_HEIGHT
        shrink = np.divide(size, (width, height))
        for before, after in itertools.pairwise(numbers):
            pair = [resize_pixels(video[number], size) for number in (before, after)]
            flow = to_array(method(*pair))[0]
            for name in marks[before].keys() & marks[after].keys():
                start = marks[before][name] * shrink
                end = marks[after][name] * shrink
                x, y = start.round().clip(0, np.subtract(size, 1)).astype(int)
                offset = (start + flow[y, x] - end) * SIDE / size
                errors.append(float(np.linalg.norm(offset)))
    return errors


def point_scores(method: Method) -> dict[str, float]:
    """TAP-Vid's position accuracy (Doersch et al., 2022), in percent, averaged over clips."""
    clips = {
        path.stem: 100 * np.less.outer(point_errors(method, path), THRESHOLDS).mean()
        for path in sorted(data_folder().glob("tracks/*.csv"))
    }
    return {"points": round(float(np.mean(list(clips.values()))), 1)}


def single_boxes(labels: list[list[float]]) -> dict[float, np.ndarray]:
    """The (left, top, width, height) of each instrument with one box in a CholecT50 frame."""
    boxes: dict[float, list[list[float]]] = {}
    for label in labels:
        instrument = label[1]
        box = label[3:7]
        if min(box[2:]) > 0:
            boxes.setdefault(instrument, []).append(box)
    return {instrument: np.array(own[0]) for instrument, own in boxes.items() if len(own) == 1}


def centre(box: np.ndarray) -> np.ndarray:
    return box[:2] + box[2:] / 2


def jumps() -> Iterator[tuple[list[Path], list[tuple[np.ndarray, np.ndarray]]]]:
    """Consecutive frames, and the two boxes of each instrument whose centre left its next box."""
    root = data_folder() / "cholect50"
    for path in sorted(root.glob("labels/*.json")):
        annotations = json.loads(path.read_bytes())["annotations"]
        boxes = {int(number): single_boxes(labels) for number, labels in annotations.items()}
        files = {int(file.stem): file for file in (root / "videos" / path.stem).iterdir()}
        for number, before in boxes.items():
            after = boxes.get(number + 1, {})
            matched = [(before[each], after[each]) for each in before.keys() & after.keys()]
            jumped = [
                (old, new) for old, new in matched if not inside_a_box(centre(old), new[None])
            ]
            if jumped:
                yield [files[number], files[number + 1]], jumped


def jump_scores(method: Method) -> dict[str, float]:
    """The percent of jumps in which the flow carries the first box's centre into the second."""
    followed = []
    for files, jumped in jumps():
        flow = to_array(method(*map(read_image, files)))[0]
        size = np.array([flow.shape[1], flow.shape[0]])
        for old, new in jumped:
            left, top = ((centre(old) - old[2:] / 4) * size).astype(int)
            right, bottom = ((centre(old) + old[2:] / 4) * size).astype(int)
            movement = np.median(flow[top : bottom + 1, left : right + 1], (0, 1)) / size
            is_followed = inside_a_box(centre(old) + movement, new[None])
            followed.append(100 * is_followed)
    return {"jumps": round(float(np.mean(followed)), 1)}
