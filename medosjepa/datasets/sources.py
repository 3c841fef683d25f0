"""The sources that a command is given, with the frame rate of each folder of frames."""

from collections.abc import Sequence
from pathlib import Path

from medosjepa.core.errors import UserError
from medosjepa.core.text import first_few
from medosjepa.datasets.readers.folder_rates import shown_rate
from medosjepa.video.discovery import DiscoveredSources, discover
from medosjepa.video.frames import Source
from medosjepa.video.images import ImageSequence
from medosjepa.video.viewing import AUTOMATIC, Viewing


def find_sources(
    paths: Sequence[Path], folder_fps: float | None, viewing: Viewing = AUTOMATIC
) -> DiscoveredSources:
    """As `discover`. Without `folder_fps`, a folder has the rate that it shows, or is `untimed`."""
    found = discover(paths, 1.0 if folder_fps is None else folder_fps)
    found.footage = [source.viewed(viewing) for source in found.footage]
    found.stills = [source.viewed(viewing) for source in found.stills]
    for source in found.footage:
        if folder_fps is None and isinstance(source, ImageSequence):
            if rate := shown_rate(source):
                source.fps = rate
            else:
                found.untimed.append(source)
    return found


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
