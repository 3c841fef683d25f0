"""The table of label formats. A new format is one row here, and its reader if it needs one.

`detect.read_dataset` tries FOLDER_LAYOUTS on the folder, then PUBLIC_SETS on its files' names, then
TOOL_FILES and TOOL_TABLES on each file. In each list the first match wins. A file that matches
nothing is read as a plain table, by its headings.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from medosjepa.core.settings.reading import ReadingConfig
from medosjepa.datasets.episode import Dataset, Episode, OfficialSplit, Warn, read_label_text
from medosjepa.datasets.readers import annotation_tools as tools
from medosjepa.datasets.readers import (
    boris,
    cholec80,
    cholect,
    cvat,
    jigsaws,
    public_sets,
    surgvu,
    via,
)
from medosjepa.datasets.tables.layout import Layout
from medosjepa.datasets.tables.table import Table
from medosjepa.datasets.tables.tiers import Annotation, read_json, read_xml
from medosjepa.video.frames import Source


@dataclass(frozen=True)
class FolderLayout:
    """A dataset that is known by its folders. Its reader finds the videos itself.

    Both functions take the dataset's folder, then the labels' folder, which --labels can move.
    """

    name: str
    matches: Callable[[Path, Path], bool]
    read: Callable[[Path, Path, ReadingConfig, Warn], Dataset]
    splits: Sequence[OfficialSplit] = ()  # the first is the default
    unused_flags: Sequence[str] = ("columns", "folder_fps", "label_fps", "time_unit")  # they warn


@dataclass(frozen=True)
class PublicSet:
    """A dataset that is known by its label files' names. If they are tables, it needs no reader."""

    name: str
    files: str  # a regex for those names, in lower case
    layout: Layout = field(default_factory=Layout)  # what their headings do not say
    content: bytes = b""  # a regex for their first 2,000 bytes in lower case, if names are common
    is_genuine: Callable[[list[Path]], bool] = bool  # a last check on all the matching files
    splits: Sequence[OfficialSplit] = ()
    parts: str | None = None  # a regex for videos' names, whose group is their operation
    # Adds to the episodes what other files in the labels' folder say.
    complete: Callable[[Path, list[Episode]], None] | None = None
    # Replaces `layout`, `parts` and `complete`. It takes the videos and the matching files.
    read: Callable[[list[Source], list[Path], ReadingConfig, Warn], Dataset] | None = None
    unused_flags: Sequence[str] = ()


@dataclass(frozen=True)
class FileType:
    suffixes: tuple[str, ...]
    parse: Callable[[Path], Any]
    expected: str = ""  # completes "FILE is not ...", if no tool matches; "" tries a plain table


@dataclass(frozen=True)
class ToolFile:
    """An annotation tool's own file. Both functions take what its type's `parse` returns."""

    name: str
    file_type: FileType
    matches: Callable[[Any], bool]
    read: Callable[[Path, Any, Layout, Warn], Iterable[Annotation]]
    unit: str = "s"  # of the annotations' times: "s", or "frames" from 0 with inclusive ends
    uses_label_fps: bool = False  # whether `read` turns frames into seconds by `Layout.fps`


@dataclass(frozen=True)
class ToolTable:
    """A tool's export that is read as a plain table, with its times in seconds."""

    name: str
    matches: Callable[[Table], bool]
    prepare: Callable[[Table, Layout, Warn], None] | None = None  # rewrites its cells as ours


def _has_files(pattern: str) -> Callable[[Path, Path], bool]:
    """Matches a labels' folder in which this glob finds something."""
    return lambda root, labels: any(labels.glob(pattern))


def _has_keys(*keys: str) -> Callable[[Any], bool]:
    """Matches a JSON object with these keys, or a list that starts with one."""

    def matches(content: Any) -> bool:
        first = content[0] if isinstance(content, list) and content else content
        return isinstance(first, dict) and first.keys() >= set(keys)

    return matches


_CHOLEC80_SPLITS = [
    OfficialSplit("40-8-32", range(1, 41), range(41, 49), range(49, 81)),
    OfficialSplit("40-40", range(1, 41), (), range(41, 81)),
    OfficialSplit("32-8-40", range(1, 33), range(33, 41), range(41, 81)),
]
FOLDER_LAYOUTS = [
    FolderLayout(
        "CholecT50",
        _has_files("labels/VID*.json"),
        cholect.read_cholect50,
        cholect.CHOLECT50_SPLITS,
    ),
    FolderLayout(
        "CholecT45",
        _has_files("triplet/VID*.txt"),
        cholect.read_cholect45,
        cholect.CHOLECT45_SPLITS,
    ),
    FolderLayout(
        "Cholec80",
        _has_files("phase_annotations/"),
        cholec80.read_cholec80,
        splits=_CHOLEC80_SPLITS,
        unused_flags=["columns"],
    ),
    FolderLayout("JIGSAWS", jigsaws.is_jigsaws, jigsaws.read_jigsaws),
]

_BY_FRAME = Layout(headings=("frame", "step"))
_RARP_PARTS = r"(.*video_[0-9]+)_[0-9]+"
PUBLIC_SETS = [
    PublicSet(
        "AutoLaparo",
        r"label_[0-9]+\.txt",
        Layout(headings=("frame", "step"), fps=1, first_frame=1),
        content=rb"^\W*[0-9]+\W+[1-7]\W*$|[\r\n]\W*2\b[^\r\n]*[\r\n]+\W*3\b",
        splits=[
            OfficialSplit(
                "10-4-7", range(1, 11), range(11, 15), range(15, 22), default_only_if_whole=True
            )
        ],
        complete=public_sets.complete_autolaparo,
    ),
    PublicSet(
        "M2CAI16",
        r"(test_)?workflow_video_[0-9]+\.txt",
        _BY_FRAME,
        splits=[
            OfficialSplit("official", "workflow_video_[0-9]+", (), "test_workflow_video_[0-9]+")
        ],
    ),
    PublicSet("HeiChole", r"hei-chole[0-9]+_annotation_phase\.csv", _BY_FRAME),
    PublicSet(
        "CATARACTS",
        r"(train|dev|test)[0-9]+\.csv",
        Layout(first_frame=1),
        content=rb"frame\W+steps|steps\W+frame",
        splits=[OfficialSplit("official", "train[0-9]+", "dev[0-9]+", "test[0-9]+")],
    ),
    PublicSet(
        "Cataract-101",
        r"annotations\.csv",
        Layout(lists_changes=True),
        content=rb"frame.?no",
        complete=public_sets.complete_cataract101,
    ),
    PublicSet("Cataract-1K", r"case_[0-9]+_annotations_phases\.csv", Layout({"step": "comment"})),
    PublicSet(
        "SAR-RARP50",
        r"action_continuous\.txt",
        Layout(headings=("start", "end", "step"), unit="frames", inclusive=True),
        parts=_RARP_PARTS,
    ),
    PublicSet("SAR-RARP50", r"action_discrete\.txt", _BY_FRAME, parts=_RARP_PARTS),
    PublicSet(
        "PitVis",
        r"annotations_[0-9]+\.csv",
        Layout(
            {"time": "int_time", "step": "int_step", "action": "int_instrument1"},
            unit="s",
            is_multi_label=True,
            prepare=public_sets.prepare_pitvis,
        ),
        content=rb"int.instrument1",
    ),
    PublicSet(
        "SurgVU",
        r"(tasks|tools)\.csv",
        content=rb"(start|install.case).part|\A\Z",  # an empty one must be reported
        is_genuine=lambda files: any(path.stat().st_size for path in files),
        read=surgvu.read_surgvu,
        unused_flags=["columns", "label_fps", "time_unit"],
    ),
    PublicSet(
        "Cholec80",
        r"video[0-9]+-(phase|tool|timestamp)\.txt",
        is_genuine=cholec80.has_cholec80s_phases,
        splits=_CHOLEC80_SPLITS,
        read=cholec80.read_loose_cholec80,
        unused_flags=["columns"],
    ),
]

TEXT = FileType((".csv", ".tsv", ".txt"), read_label_text)
XML = FileType((".eaf", ".anvil", ".xml"), read_xml, "the XML of ELAN, Anvil or CVAT")
JSON = FileType(
    (".json",), read_json, "Label Studio's full JSON, a project of VIA 3, or MultiBypass140's JSON"
)
TOOL_FILES = [
    ToolFile("ELAN", XML, lambda root: root.tag == "ANNOTATION_DOCUMENT", tools.elan),
    ToolFile("Anvil", XML, lambda root: root.tag == "annotation", tools.anvil),
    ToolFile("CVAT", XML, lambda root: root.tag == "annotations", cvat.cvat, unit="frames"),
    ToolFile(
        "Label Studio",
        JSON,
        _has_keys("data", "annotations"),
        tools.label_studio,
        uses_label_fps=True,
    ),
    ToolFile("MultiBypass140", JSON, _has_keys("phases", "steps"), tools.multibypass),
    ToolFile("VIA", JSON, _has_keys("attribute", "file", "metadata", "view"), via.project_segments),
    ToolFile("VIA", TEXT, via.is_csv_export, via.exported_segments),
]
TOOL_TABLES = [
    ToolTable("BORIS", boris.is_boris, boris.prepare_boris),
    ToolTable("ELAN", tools.is_elan_table),
]
