"""What a user's files say about the videos that are measured: their phases, and true boxes."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.settings.reading import ReadingConfig
from medosjepa.core.text import first_few
from medosjepa.datasets.episode import Episode, Warn, read_label_cells, row_error
from medosjepa.datasets.readers.detect import read_dataset
from medosjepa.datasets.readers.parts import OTHER_VIDEOS_ROWS
from medosjepa.prediction.cases import PREDICTIONS_FILE
from medosjepa.video.frames import Source

# From frames' numbers and seconds, each (N,), it gives their phases' names, or "".
Phases = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Boxes(NamedTuple):
    """The true boxes of one frame."""

    boxes: np.ndarray  # (n, 4): left, top, width and height in pixels
    identities: np.ndarray | None = None  # (n,)


# From a row of FRAME it gives that frame's boxes, or None if it is not labelled.
Truth = Callable[[np.void], Boxes | None]


def read_phases(
    sources: Mapping[Path, Source], roots: list[Path], reading: ReadingConfig, warn: Warn
) -> dict[Path, Phases]:
    """The phases of the sources that have any, by their names. `reading.labels` says where."""
    assert reading.labels
    folder = Path(reading.labels)
    episodes: dict[Path, Episode] = {}
    for name, source in sources.items():  # in the folder that `predict` wrote
        files = [
            folder / name / PREDICTIONS_FILE,
            *([folder / PREDICTIONS_FILE] * (len(sources) == 1)),
        ]
        if file := next(filter(Path.is_file, files), None):
            own = reading.model_copy(update={"labels": str(file)})
            episodes |= _episodes({name: source}, [Path(source.name)], own, warn)
    episodes = episodes or _episodes(sources, roots, reading, warn)
    phases = {name: _phases(each) for name, each in episodes.items() if each.step}
    _check_coverage("--labels", folder, "phases", sources, phases, warn)
    return phases


def read_truth(
    sources: Mapping[Path, Source],
    roots: list[Path],
    path: Path,
    reading: ReadingConfig,
    warn: Warn,
) -> dict[Path, Truth]:
    """The true boxes of the sources that have any: in MOT's files, or in a labelled dataset."""
    if path.suffix.lower() == ".txt" and len(sources) > 1:
        raise UserError(f"{path} is one video's. Give a folder with NAME.txt for each video.")
    truths = {}
    for name, source in sources.items():
        files = [path / f"{name}.txt", path / name / "gt" / "gt.txt"]
        if file := next(
            filter(Path.is_file, [path] if path.suffix.lower() == ".txt" else files), None
        ):
            truths[name] = _read_mot(file, first_frame(source))
    if not truths:
        episodes = _episodes(sources, roots, reading.model_copy(update={"labels": str(path)}), warn)
        truths = {name: _boxes(each) for name, each in episodes.items() if each.boxes}
    _check_coverage("--truth", path, "boxes", sources, truths, warn)
    return truths


def first_frame(source: Source) -> int:
    """The number of the frame that MOT's files call 1. They keep pictures' numbers from 1 on."""
    return min(getattr(source, "numbers", [0])[0], 1)


def _episodes(
    sources: Mapping[Path, Source], roots: list[Path], reading: ReadingConfig, warn: Warn
) -> dict[Path, Episode]:
    labels = Path(reading.labels or "").resolve()
    # A dataset's own folder is read whole, since its layout may pair the videos and the labels.
    if all(root.resolve().is_relative_to(labels) for root in roots):
        roots = [labels]

    def warn_of_ours(message: str) -> None:
        """Each root is read alone, and a sheet may well label the others' videos too."""
        if not message.startswith(OTHER_VIDEOS_ROWS):
            warn(message)

    episodes = [e for root in roots for e in read_dataset(root, warn_of_ours, reading).episodes]
    by_place = {Path(each.source.name).resolve(): each for each in episodes}
    places = {name: Path(source.name).resolve() for name, source in sources.items()}
    return {name: by_place[place] for name, place in places.items() if place in by_place}


def _check_coverage(
    flag: str, path: Path, kind: str, sources: Mapping[Path, Source], found: Mapping, warn: Warn
) -> None:
    if not found:
        raise UserError(
            f"{flag} {path} has no {kind} for these videos. Check that they belong together."
        )
    if without := [name for name in sources if name not in found]:
        warn(f"{path} has no {kind} for {first_few(without)}.")


def _phases(episode: Episode) -> Phases:
    step = episode.step
    assert step
    return lambda numbers, times: step.at(episode.signals.clock(numbers, times), "")


def _boxes(episode: Episode) -> Truth:
    series = episode.boxes
    assert series

    def boxes_of(frame: np.void) -> Boxes | None:
        number = np.array([frame["number"]])
        times = np.nan_to_num(frame["time"], nan=number[0] / episode.source.frame_rate())
        boxes = series.at(episode.signals.clock(number, np.array([times])), math.nan)[0]
        # An instrument has its box once for each of its actions.
        boxes = np.unique(boxes[(boxes[:, 2:] > 0).all(1)], axis=0)
        return Boxes(boxes * np.tile(frame["size"], 2)) if len(boxes) else None

    return boxes_of


def _read_mot(path: Path, first: int) -> Truth:
    """MOTChallenge's ground truth, in which a frame without a line has no instrument."""
    by_frame: dict[int, dict[float, list[float]]] = {}
    for row, cells in read_label_cells(path, skip_comments=True):
        try:
            frame, identity, left, top, width, height, *rest = map(float, cells[:7])
            if frame < 1 or frame % 1 or not math.isfinite(identity + left + top + width + height):
                raise ValueError
        except ValueError:
            problem = "it is not MOT's frame, id, left, top, width, height, with frames from 1."
            raise row_error(path, row, problem) from None
        own = by_frame.setdefault(int(frame) - 1 + first, {})
        if identity in own:
            raise row_error(path, row, f"frame {frame:g} has the id {identity:g} twice. Keep one.")
        if rest != [0]:  # that marks a box to ignore
            own[identity] = [left - 1, top - 1, width, height]
    if not any(by_frame.values()):
        raise UserError(
            f"{path} has no box. Give MOT's lines of frame, id, left, top, width, height."
        )

    def boxes_of(frame: np.void) -> Boxes:
        own = by_frame.get(int(frame["number"]), {})
        return Boxes(np.reshape(list(own.values()), (-1, 4)), np.array(list(own)))

    return boxes_of
