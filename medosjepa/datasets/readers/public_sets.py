"""Public datasets whose labels are plain tables, each described by its files and their layout."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from medosjepa.core.settings.reading import ReadingConfig
from medosjepa.datasets.episode import Dataset, Episode, Warn, class_key, read_label_text
from medosjepa.datasets.readers.cholec80 import has_cholec80s_phases, read_loose_cholec80
from medosjepa.datasets.readers.pitvis import prepare_pitvis
from medosjepa.datasets.readers.surgvu import read_surgvu
from medosjepa.datasets.tables.csv_table import lookup
from medosjepa.datasets.tables.layout import Layout
from medosjepa.video.frames import Source


@dataclass(frozen=True)
class PublicSet:
    kind: str
    files: str  # a pattern for the names of its label files, in lower case
    layout: Layout = field(default_factory=Layout)
    content: bytes = b""  # a pattern for their first lines, where the names are common ones
    # It adds what the files in the labels' folder say of an episode.
    complete: Callable[[Path, list[Episode]], None] | None = None
    parts: str | None = None  # a pattern for videos' names, whose group is their operation
    # A set that no layout can describe has a reader, which is given the videos and its files.
    read: Callable[[list[Source], list[Path], ReadingConfig, Warn], Dataset] | None = None
    is_genuine: Callable[[list[Path]], bool] = bool  # whether those files are really this set's

    def has(self, path: Path) -> bool:
        """Whether this is one of the dataset's label files."""
        if not re.fullmatch(self.files, path.name.lower()):
            return False
        with path.open("rb") as file:
            return bool(re.search(self.content, file.read(2000).lower(), re.MULTILINE))


def _name_steps(episodes: list[Episode], names: dict[str, str]) -> None:
    """Replaces the steps' numbers by their names."""
    names = {class_key(number): name for number, name in names.items() if name}
    for episode in episodes:
        if episode.step:
            named = [names.get(class_key(number), number) for number in episode.step.values]
            episode.step = replace(episode.step, values=np.array(named, object))


def _complete_autolaparo(folder: Path, episodes: list[Episode]) -> None:
    """The README lists the phases, each as its number and its name on a line."""
    for path in filter(Path.is_file, [folder.parent / "README.txt", folder / "README.txt"]):
        names = dict(re.findall(r"(?m)^([1-7])[ \t]+(\w[\w ]*\w)[ \t]*$", read_label_text(path)))
        if len(names) == 7:
            _name_steps(episodes, names)


def _complete_cataract101(folder: Path, episodes: list[Episode]) -> None:
    """phases.csv names the phases, and videos.csv gives each video's surgeon."""
    _name_steps(episodes, lookup(folder / "phases.csv", "phase", "meaning"))
    surgeons = lookup(folder / "videos.csv", "videoid", "surgeon")
    for episode in episodes:
        episode.surgeon = surgeons.get(episode.name.rpartition("_")[2]) or None


_BY_FRAME = ("frame", "step")
_RARP_PARTS = r"(.*video_[0-9]+)_[0-9]+"
# The first set that has any of a folder's files is the folder's.
PUBLIC_SETS = [
    PublicSet(
        "AutoLaparo",
        r"label_[0-9]+\.txt",
        Layout(headings=_BY_FRAME, fps=1, first_frame=1),
        content=rb"^\W*[0-9]+\W+[1-7]\W*$|[\r\n]\W*2\b[^\r\n]*[\r\n]+\W*3\b",
        complete=_complete_autolaparo,
    ),
    PublicSet("M2CAI16", r"(test_)?workflow_video_[0-9]+\.txt", Layout(headings=_BY_FRAME)),
    PublicSet("HeiChole", r"hei-chole[0-9]+_annotation_phase\.csv", Layout(headings=_BY_FRAME)),
    PublicSet(
        "CATARACTS",
        r"(train|dev|test)[0-9]+\.csv",
        Layout(first_frame=1),
        rb"frame\W+steps|steps\W+frame",
    ),
    PublicSet(
        "Cataract-101",
        r"annotations\.csv",
        Layout(lists_changes=True),
        content=rb"frame.?no",
        complete=_complete_cataract101,
    ),
    PublicSet("Cataract-1K", r"case_[0-9]+_annotations_phases\.csv", Layout({"step": "comment"})),
    PublicSet(
        "SAR-RARP50",
        r"action_continuous\.txt",
        Layout(headings=("start", "end", "step"), unit="frames", inclusive=True),
        parts=_RARP_PARTS,
    ),
    PublicSet("SAR-RARP50", r"action_discrete\.txt", Layout(headings=_BY_FRAME), parts=_RARP_PARTS),
    PublicSet(
        "PitVis",
        r"annotations_[0-9]+\.csv",
        Layout(
            {"time": "int_time", "step": "int_step", "action": "int_instrument1"},
            unit="s",
            is_multi_label=True,
            prepare=prepare_pitvis,
        ),
        content=rb"int.instrument1",
    ),
    PublicSet(
        "SurgVU",
        r"(tasks|tools)\.csv",
        content=rb"(start|install.case).part|\A\Z",  # an empty one must be reported
        read=read_surgvu,
        is_genuine=lambda files: any(path.stat().st_size for path in files),
    ),
    PublicSet(
        "Cholec80",
        r"video[0-9]+-(phase|tool|timestamp)\.txt",
        read=read_loose_cholec80,
        is_genuine=has_cholec80s_phases,
    ),
]


def recognise(files: list[Path]) -> tuple[PublicSet | None, list[Path]]:
    """The public set that these files belong to, and its label files; or None, and all of them."""
    for public in PUBLIC_SETS:
        own = list(filter(public.has, files))
        if own and public.is_genuine(own):
            return public, own
    return None, files
