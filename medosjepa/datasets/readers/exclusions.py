"""The file that `--exclude` names: rows of video, start and end.

A row that is misread leaves a face in the training data. So a name has to match as it is written,
and what is doubtful is an error.
"""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.storage.files import require_file
from medosjepa.datasets.episode import Warn, place_name, row_error
from medosjepa.datasets.readers.label_files import CONVERSIONS, table_texts
from medosjepa.datasets.tables import headings
from medosjepa.datasets.tables.csv_table import find_header, parse_csv
from medosjepa.datasets.tables.table import Table, is_time
from medosjepa.datasets.tables.time_columns import unit_of
from medosjepa.video.decoding.header import Header, read_header
from medosjepa.video.frames import Source, UnreadableSource
from medosjepa.video.reader import VideoFile

Stretch = tuple[float, float, bool]  # start, end, and whether they are frames and not seconds

_UNITS = ("", "s", "mm:ss", "ms", "min", "h", "h:mm", "frames")
_REMEDY = "Head its columns video, start and end."


class SourceNames:
    """Finds a source by its name or the end of its path, in any letter case. A suffix is optional.

    Args:
        roots: the paths under which the sources were found.
    """

    def __init__(self, sources: Sequence[Source], roots: Sequence[Path]) -> None:
        self._roots = [root.absolute() for root in roots]
        self._by_last_part: dict[str, list[tuple[list[str], Source]]] = defaultdict(list)
        for source in sources:
            path = Path(source.name)
            spellings = {path, path.absolute(), path.resolve()}
            if isinstance(source, VideoFile):
                spellings |= {spelling.with_suffix("") for spelling in spellings}
            for parts in map(_parts, map(str, spellings)):
                if parts:
                    self._by_last_part[parts[-1]].append((parts, source))

    def find(self, text: str) -> list[Source]:
        """The sources that a name may stand for. A path from a root wins over a longer one."""
        parts = _parts(text)
        candidates = self._by_last_part.get(parts[-1], []) if parts else []
        found = {source.name: source for own, source in candidates if own[-len(parts) :] == parts}
        written = Path(text.replace("\\", "/"))
        places = {written.absolute(), *(root / written for root in self._roots)}
        exact = [source for name, source in found.items() if Path(name).absolute() in places]
        return exact or list(found.values())

    def name_of(self, source: Source) -> str:
        """A name that finds this source alone: its path from its root, or else its whole path."""
        path = Path(source.name).absolute()
        root = next((root for root in self._roots if root in path.parents), path.parent)
        relative = path.relative_to(root).as_posix()
        return relative if self.find(relative) == [source] else str(path)


def _parts(text: str) -> list[str]:
    """The parts of a path from any system, in lower case."""
    # A spreadsheet cannot hold the bytes of a name that is not UTF-8, and has question marks.
    text = unicodedata.normalize("NFC", text.encode(errors="replace").decode()).casefold()
    return [part for part in re.split(r"[/\\]", text) if part not in ("", ".")]


def read_exclusions(path: Path, names: SourceNames, warn: Warn) -> dict[str, list[Stretch]]:
    """The stretches to leave out, by source name. A whole video is one from 0 to infinity."""
    stretches: dict[str, list[Stretch]] = defaultdict(list)
    headers: dict[str, Header] = {}
    kinds = set()
    for table in _tables(path, warn):
        videos = table.columns[_video_column(list(table.columns))]
        starts, ends, in_frames = _times(table)
        for row, video, start, end in zip(table.rows, videos, starts, ends, strict=True):
            source = _source_named(video, names, path, row)
            if not 0 <= start <= end:
                raise row_error(path, row, "it ends before it starts, or starts before 0. Mend it.")
            if start and source.name not in headers:
                with suppress(UnreadableSource):  # it is skipped, and reported then
                    headers[source.name] = read_header(source)
            header = headers.get(source.name)
            # A length that may be wrong refuses nothing. The frames' own times are checked later.
            if header and header.is_exact and not in_frames and start > header.seconds:
                problem = (
                    f"it starts at {start:g} s, and {video} lasts {header.seconds:.1f} s. "
                    "Write times as seconds or h:mm:ss; a spreadsheet takes 1:15 for 75 minutes."
                )
                raise row_error(path, row, problem)
            stretches[source.name].append((round(start, 6), round(end, 6), in_frames))
        if any(starts) or min(ends, default=math.inf) < math.inf:
            kinds.add(in_frames)
    if len(kinds) > 1:
        raise UserError(f"{path} has frames in one sheet and times in another. Use one kind.")
    return stretches


def _source_named(video: str, names: SourceNames, path: Path, row: int | str) -> Source:
    if not video:
        raise row_error(path, row, "it names no video. Write the video's name in every row.")
    found = names.find(video)
    if not found:
        raise row_error(path, row, f"no video is called {video}. Correct or remove the row.")
    if len({Path(source.name).absolute() for source in found}) > 1:
        raise row_error(
            path,
            row,
            f"{video} could be {found[0].name} or {found[1].name}. Write more of its path.",
        )
    return found[0]


def _video_column(names: list[str]) -> str:
    return next((name for name in headings.VIDEO if name in names), "")


def _is_header(names: list[str]) -> bool:
    return bool(_video_column(names))


def _has_times(names: list[str]) -> bool:
    return _is_header(names) and bool(headings.time_headings(names))


def _tables(path: Path, warn: Warn) -> list[Table]:
    """The file's table, or those of a workbook's sheets."""
    require_file(path, "a table of exclusions")
    suffix = path.suffix.lower()
    if suffix in CONVERSIONS:
        raise UserError(f"{path} is not read. {CONVERSIONS[suffix]}.")
    tables = []
    unread = []
    for title, text in table_texts(path).items():
        if header := find_header(text, _has_times) or find_header(text, _is_header):
            table = parse_csv(path, text, *header)
            if title:
                table.rows = [f"sheet {title}, {place_name(row)}" for row in table.rows]
            tables.append(table)
        elif text.strip(",\n"):
            unread.append(title)
    if not tables:
        raise UserError(f"{path} has no header row. {_REMEDY}")
    if unread:
        warn(f"The sheet(s) {', '.join(unread)} of {path} have no video column, and are not read.")
    return tables


def _times(table: Table) -> tuple[list[float], list[float], bool]:
    """Each row's start and end, and whether they are frames. Empty means the video's own."""
    columns: dict[str, list[tuple[str, str]]] = defaultdict(list)  # by bound: name and unit
    for name, heading in headings.time_headings(list(table.columns)).items():
        columns[heading.bound].append((name, unit_of(table, name, heading)))
    starts = columns["start"]
    ends = columns["end"] or columns["duration"]
    if not (starts or ends):
        video = _video_column(list(table.columns))
        others = (cells for name, cells in table.columns.items() if name != video)
        if not any(is_time(cell) for cells in others for cell in cells):
            return [0.0] * len(table.rows), [math.inf] * len(table.rows), False
    if len(starts) != 1 or len(ends) != 1:
        raise UserError(f"{table.path} needs one start and one end. {table.listed()} {_REMEDY}")
    start_name, start_unit = starts[0]
    end_name, end_unit = ends[0]
    # In "Start (min), End", the unit applies to both.
    units = (start_unit or end_unit, end_unit or start_unit)
    if not set(units) <= set(_UNITS) or units.count("frames") == 1:
        raise UserError(
            f"{table.path} has its times in {units[0]} and {units[1]}. Give both in seconds or "
            "h:mm:ss, or both in frames."
        )
    in_frames = "frames" in units
    start, end = (
        table.whole_numbers(name) if in_frames else table.seconds(name, unit)
        for name, unit in zip((start_name, end_name), units, strict=True)
    )
    start = np.nan_to_num(start)
    if not columns["end"]:
        end += start
    return start.tolist(), np.where(np.isnan(end), math.inf, end).tolist(), in_frames
