"""The reader for Cholec80 (Twinanda et al., IEEE TMI 2017).

It has phases at 25 fps and instrument presence at 1 fps, for videos or for extracted frames.
"""

import re
from dataclasses import replace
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
    per_frame,
    read_label_cells,
    read_label_text,
    row_error,
)
from medosjepa.datasets.spans import Span, check_spans
from medosjepa.datasets.tables.table import CLOCK
from medosjepa.video.discovery import discover
from medosjepa.video.frames import Source
from medosjepa.video.images import ImageSequence

FPS = 25  # the rate at which the label files count frames
PHASES = [
    "Preparation",
    "CalotTriangleDissection",
    "ClippingCutting",
    "GallbladderDissection",
    "GallbladderPackaging",
    "CleaningCoagulation",
    "GallbladderRetraction",
]
TOOLS = ["Grasper", "Bipolar", "Hook", "Scissors", "Clipper", "Irrigator", "SpecimenBag"]
_CELL = r'[^\s,;"]+'  # quotes are dropped too

_Rows = dict[int, tuple[int, list[str]]]  # by row number: its frame, and its label cells


def read_cholec80(root: Path, top: Path, reading: ReadingConfig, warn: Warn) -> Dataset:
    """Reads the videos in `root`, and the labels in `top`, which is mostly the same folder.

    Instruments are read if it has tool_annotations/.
    """
    sources: dict[str, Source] = {}
    # Extracted frames come last and replace their video, because they are quicker to read.
    folders = [folder for folder in (root / "videos", root / "frames") if folder.is_dir()]
    for source in discover(folders or [root]).footage:
        sources[Path(source.name).stem.lower()] = source
    if root.is_dir():
        for path in sorted((top / "phase_annotations").glob("video*-phase.txt")):
            if path.name.removesuffix("-phase.txt") not in sources:
                raise UserError(
                    f"{path} has no video in {root / 'videos'} or {root / 'frames'}. "
                    "Restore the video, or remove its labels."
                )
    has_tools = (top / "tool_annotations").is_dir()
    episodes = []
    for name, source in sorted(sources.items()):
        phases = top / "phase_annotations" / f"{name}-phase.txt"
        tools = top / "tool_annotations" / f"{name}-tool.txt" if has_tools else None
        episodes.append(_episode(name, source, phases, tools, reading, warn))
    return _dataset(episodes)


def has_cholec80s_phases(files: list[Path]) -> bool:
    """Whether files that are named as Cholec80's have its phases too, and not a lab's own."""
    for path in files:
        if not path.stem.lower().endswith("-tool"):
            words = re.findall(r"(?m)^\W*[0-9][0-9:.]*\W+(\w.*?)\W*$", read_label_text(path))
            return bool(words) and set(map(str.lower, words)) <= set(map(str.lower, PHASES))
    return False


def read_loose_cholec80(
    sources: list[Source], files: list[Path], reading: ReadingConfig, warn: Warn
) -> Dataset:
    """Reads label files that lie outside the shipped folders, such as all in one with the videos.

    A videoNN-timestamp.txt repeats videoNN-phase.txt, so it is read only where that is missing.
    """
    labels: dict[str, dict[str, Path]] = {}
    for path in files:
        name, _, kind = path.stem.lower().partition("-")
        if (first := labels.setdefault(name, {}).setdefault(kind, path)) != path:
            raise UserError(f"{first} and {path} label one video. Choose with --labels.")
    episodes = []
    for source in sources:
        name = Path(source.name).stem.lower()
        if own := labels.get(name):
            phases = own.get("phase") or own.get("timestamp")
            episodes.append(_episode(name, source, phases, own.get("tool"), reading, warn))
    lost = sorted(labels.keys() - {episode.name for episode in episodes})
    if lost and len(sources) > 1:  # the files beside a single video are mostly those of others
        warn(f"Left out the labels of {', '.join(lost[:10])}: no such video is here.")
    return _dataset(episodes)


def _episode(
    name: str,
    source: Source,
    phases: Path | None,
    tools: Path | None,
    reading: ReadingConfig,
    warn: Warn,
) -> Episode:
    fps = reading.label_fps or FPS
    steps = read_phases(phases, fps) if phases else None
    if isinstance(source, ImageSequence):
        source = replace(source, fps=reading.folder_fps or picture_rate(source, steps))
    if steps:
        check_spans([_span(source, steps, fps)], reading, warn)
    # At another rate than the video's own, the labels are matched to it by time.
    signals = Signals(None if reading.label_fps else FPS)
    action = _tools(tools, fps) if tools else None
    return Episode(name, _at_video_rate(source), signals, step=steps, action=action)


def _dataset(episodes: list[Episode]) -> Dataset:
    return Dataset(
        episodes,
        sample_rate=1,
        step_classes=PHASES,
        action_classes=TOOLS,
        action_groups={"ap_i": list(range(len(TOOLS)))},
    )


def picture_rate(source: ImageSequence, steps: TimeSeries | None) -> float:
    """The rate at which the pictures' names count: 1 for seconds, as shipped, or 25 for frames."""
    if not (np.diff(source.numbers) % FPS).any():
        return FPS
    # Only the labels tell a picture for each frame from a picture for each second.
    last = source.numbers[-1]
    return FPS if steps and last > FPS and abs(steps.end[-1] * FPS / last - 1) < 0.1 else 1


def _at_video_rate(source: Source) -> Source:
    """Renumbers extracted frames as the labels count them: from 0, at 25 fps."""
    if not isinstance(source, ImageSequence):
        return source
    numbers = np.array(source.numbers)
    if source.fps == FPS and not (np.diff(numbers) % FPS).any():
        numbers -= numbers[0] % FPS
    else:  # the names count from 1, as shipped, or from 0
        numbers = np.rint((numbers - min(numbers[0], 1)) * FPS / source.fps).astype(int)
    return replace(source, numbers=numbers.tolist(), fps=FPS)


def _span(source: Source, steps: TimeSeries, fps: float) -> Span:
    first, last = steps.start[[0, -1]]
    span = Span(steps.file, steps.rows[-1], source, first, last, last, "frames", fps, "log")
    if isinstance(source, ImageSequence):  # it is the pictures' rate that is in doubt
        return replace(span, written="exact", fps=None, shape="intervals")
    return span


def _table(path: Path, columns: list[str]) -> _Rows:
    """The rows, with their cells in these columns, which the header locates."""
    lines = read_label_cells(path, _CELL)
    wanted = ["frame", *map(str.lower, columns)]
    for _, cells in lines:
        header = [cell.lower() for cell in cells]
        if set(wanted) <= set(header):
            break
    else:
        raise UserError(
            f"{path} has no header with the columns Frame, {', '.join(columns)}. Restore it."
        )
    frame_index, *label_indices = [header.index(name) for name in wanted]
    rows = {}
    for row, cells in lines:  # the iterator goes on below the header
        if len(cells) != len(header) or not is_count(cells[frame_index]):
            raise row_error(
                path, row, f"expected a frame number and {len(header) - 1} more cell(s)."
            )
        rows[row] = int(cells[frame_index]), [cells[index] for index in label_indices]
    return rows


def _timestamps(path: Path, fps: float) -> _Rows:
    """As `_table`, for rows of hh:mm:ss.ff and a phase, under a header in any words."""
    rows = {}
    for row, cells in read_label_cells(path, _CELL):
        if len(cells) == 2 and (clock := CLOCK.fullmatch(cells[0])):
            hours, minutes, seconds = map(float, clock.groups(default="0"))
            rows[row] = round((3600 * hours + 60 * minutes + seconds) * fps), cells[1:]
        elif rows:
            raise row_error(path, row, "expected a time as hh:mm:ss.ff, and a phase.")
    return rows


def read_phases(path: Path, fps: float) -> TimeSeries | None:
    is_timed = path.stem.lower().endswith("-timestamp")
    rows = _timestamps(path, fps) if is_timed else _table(path, ["Phase"])
    known = {name.lower(): name for name in PHASES}
    for row, (_, (name,)) in rows.items():
        if name.lower() not in known:
            raise row_error(path, row, f"unknown phase '{name}'. Use one of {', '.join(PHASES)}.")
    names = np.array([known[name.lower()] for _, (name,) in rows.values()], object)
    return per_frame(path, list(rows), [frame for frame, _ in rows.values()], fps, names)


def _tools(path: Path, fps: float) -> TimeSeries | None:
    rows = _table(path, TOOLS)
    for row, (_, cells) in rows.items():
        if not set(cells) <= {"0", "1"}:
            raise row_error(path, row, "an instrument's label must be 0 or 1.")
    present = np.array([cells for _, cells in rows.values()], np.float32)
    return per_frame(path, list(rows), [frame for frame, _ in rows.values()], fps, present)
