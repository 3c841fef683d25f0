"""The sources that a command is given, with the frame rate of each folder of frames."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.text import first_few
from medosjepa.datasets.readers.cholec80 import FPS, picture_rate, read_phases
from medosjepa.datasets.tables.csv_table import read_columns
from medosjepa.video.discovery import DiscoveredSources, discover
from medosjepa.video.frames import NoVideo, Source
from medosjepa.video.images import ImageSequence
from medosjepa.video.reader import VideoFile
from medosjepa.video.viewing import AUTOMATIC, Viewing

_CHOLECSEG8K = re.compile(r"video[0-9]+_[0-9]+/frame_[0-9]+_endo")
_TIME_UNITS = {"": "s", "s": "s", "sec": "s", "seconds": "s", "ms": "ms", "min": "min"}


def find_sources(
    paths: Sequence[Path], folder_fps: float | None, viewing: Viewing = AUTOMATIC
) -> DiscoveredSources:
    """As `discover`. Without `folder_fps`, a folder has the rate that it shows, or is `untimed`."""
    found = discover(paths, 1.0 if folder_fps is None else folder_fps)
    found.footage = [source.viewed(viewing) for source in found.footage]
    found.stills = [source.viewed(viewing) for source in found.stills]
    for source in found.footage:
        if folder_fps is None and isinstance(source, ImageSequence):
            if rate := _shown_rate(source):
                source.fps = rate
            else:
                found.untimed.append(source)
    return found


@dataclass
class NamedSources:
    """A command's inputs. Videos go by their results' names: their paths below the inputs."""

    videos: dict[Path, Source] = field(default_factory=dict)  # and frame folders
    stills: list[Source] = field(default_factory=list)
    untimed: list[Source] = field(default_factory=list)  # frame folders whose rate nothing shows
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by source name


def named_sources(
    paths: Sequence[Path], out: Path, folder_fps: float | None, viewing: Viewing
) -> NamedSources:
    """What lies under `paths` and outside `out`. There is at least one video or picture."""
    named = NamedSources()
    taken: set[str] = set()
    places: set[Path] = set()
    for root in paths:
        found = find_sources([root], folder_fps, viewing)
        if found.prepared:
            raise UserError(f"{root} holds cropped training copies. Give the source videos.")
        named.skipped |= found.skipped
        for source in videos_outside(out, root, [*found.footage, *found.stills]):
            if (place := Path(source.name).resolve()) in places:
                continue
            places.add(place)
            if source in found.footage:
                named.videos[unique_name(relative_name(source, root), taken)] = source
            else:
                named.stills.append(source)
        named.untimed += [each for each in found.untimed if each in named.videos.values()]
    if not named.videos and not named.stills:
        reasons = "".join(f" Skipped {name}: {why}." for name, why in named.skipped.items())
        raise UserError(
            f"No picture or video was found in {paths[0]}.{reasons[:500] or ' Check the path.'}"
        )
    return named


def one_source(video: Path, folder_fps: float | None, viewing: Viewing = AUTOMATIC) -> Source:
    """The one video or folder of frames that a path names. Its rate must be known."""
    found = find_sources([video], folder_fps, viewing)
    if len(found.footage) != 1:
        reasons = "".join(f" Skipped {name}: {why}." for name, why in found.skipped.items())
        raise UserError(
            f"{video} holds {len(found.footage)} videos. Give one video, or one folder of "
            f"frames.{reasons[:500]}"
        )
    require_rates(found.untimed)
    return found.footage[0]


def require_rates(untimed: Sequence[Source]) -> None:
    """Ask for --folder-fps if there is any such folder, since its times would be a guess."""
    if untimed:
        raise UserError(
            f"Nothing shows the frame rate of {first_few([each.name for each in untimed])}. Give "
            "--folder-fps: the video's rate, such as 25, if the numbers in the names count its "
            "frames, or 1 if they count seconds or the pictures are unrelated."
        )


def assumed_rate(untimed: Sequence[Source]) -> str:
    """What to tell the user when a command goes on without the rate of these folders."""
    return (
        f"{len(untimed)} folder(s) of frames are taken to be at 1 fps: "
        f"{first_few([each.name for each in untimed])}. --folder-fps gives another rate."
    )


def videos_outside(out: Path, root: Path, footage: list[Source]) -> list[Source]:
    """The sources under `root`, but for the results in `out`."""
    if root.is_dir() and root.resolve().is_relative_to(out.resolve()):
        raise UserError(f"{out} holds the inputs. Give the results a folder of their own.")
    return [
        source
        for source in footage
        if not (root.is_dir() and source.files[0].resolve().is_relative_to(out.resolve()))
    ]


def relative_name(source: Source, root: Path) -> Path:
    """A video's path below `root`, without its suffix. `root` itself goes by its own name."""
    path = Path(source.name).relative_to(root)
    if not path.name:
        path = Path(root.resolve().name if root.is_dir() else root.name)
    # One of several series of frames in a folder is named by a pattern, such as `left_*`.
    return path.with_name(
        path.stem if isinstance(source, VideoFile | NoVideo) else path.name.replace("*", "N")
    )


def unique_name(name: Path, taken: set[str]) -> Path:
    """`name`, lengthened until it is not `taken`, to which it is then added."""
    while str(name).casefold() in taken:  # many disks do not tell A from a
        name = Path(f"{name}_")
    taken.add(str(name).casefold())
    return name


def _shown_rate(sequence: ImageSequence) -> float | None:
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
