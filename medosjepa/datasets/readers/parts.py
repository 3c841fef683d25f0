"""Sorting the rows of label files by the video that they belong to."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from medosjepa.core.errors import UserError
from medosjepa.core.settings.reading import ReadingConfig
from medosjepa.core.storage.default_paths import safe_name
from medosjepa.datasets.episode import Episode, NotLabels, Unparsable, Warn, row_error
from medosjepa.datasets.readers import patients
from medosjepa.datasets.readers.episode_csv import episode_of
from medosjepa.datasets.readers.label_files import Sheet, open_label_file, table_texts
from medosjepa.datasets.readers.pairing import VideoIndex, episode_key, names_no_video
from medosjepa.datasets.spans import check_spans
from medosjepa.datasets.tables.columns import LabelTable
from medosjepa.datasets.tables.csv_table import find_header, parse_csv
from medosjepa.datasets.tables.headings import VIDEO, is_label_heading
from medosjepa.datasets.tables.layout import Layout
from medosjepa.video.frames import NoVideo, Source

# A README or a recorder's own file has one of these. If it cannot be read, that is no fault.
GENERAL_SUFFIXES = (".txt", ".xml", ".json")
OTHER_VIDEOS_ROWS = "Left out the rows of"  # how that warning begins


@dataclass(frozen=True)
class Part:
    """What one table says of one video."""

    episode: Episode
    sheet: Sheet
    is_named: bool  # whether the file is named after the video

    @property
    def file(self) -> Path:
        return self.sheet.labels.table.path


class PartReader:
    """Reads label files, and keeps what each says of each video.

    With --signals, a table that names no video is an episode too, and joins `sources` and `names`.

    Attributes:
        parts: What has been read, by the video's index in `sources`.
        marks: What the tables say of each video's patient, by the same index.
        left_out: The files that gave nothing, each with a sentence that says why.
        units: The units of time that were applied to any labels.
    """

    def __init__(
        self, sources: list[Source], names: list[str], reading: ReadingConfig, layout: Layout
    ) -> None:
        self._sources = sources
        self._names = names
        self._video_count = len(sources)
        self._without_video: dict[tuple, int] = {}  # by `episode_key`
        self._index = VideoIndex(sources, names)
        self._reading = reading
        self._layout = replace(layout, is_video=self._index.has)
        self._warnings: dict[str, list[str]] = defaultdict(list)  # by their text without the file
        self.parts: dict[int, list[Part]] = defaultdict(list)
        self.marks: dict[int, set[patients.Mark]] = defaultdict(set)
        self.left_out: dict[Path, str] = {}
        self.units: set[str] = set()

    def read_files(self, beside: dict[int, Path], files: list[Path]) -> None:
        """Reads the videos' own CSVs and, unless those label every video, the other files too."""
        for video, path in beside.items():
            self._read(path, video)
        labelled = {
            video
            for video, parts in self.parts.items()
            if any(part.episode.label_series() for part in parts)
        }
        own = set(beside.values())
        for path in (path for path in files if path not in own):
            if beside and not self._reading.signals and len(labelled) == len(self._sources):
                self.left_out[path] = f"{path} is not read, since each video has a CSV of its name."
            else:
                self._read(path)

    def _read(self, path: Path, beside: int | None = None) -> None:
        """Reads one file. `beside` is the video whose own CSV it is, if any."""
        is_asked = beside is not None or self._reading.labels == str(path)
        warnings: list[str] = []
        try:
            sheets = open_label_file(path, warnings.append, self._reading, self._layout)
        except UserError as error:
            is_other = isinstance(error, NotLabels) or (
                isinstance(error, Unparsable)
                and path.suffix.lower() in GENERAL_SUFFIXES
                and not self._index.may_name(path)
            )
            if is_asked or not is_other:
                raise
            self.left_out[path] = str(error)
            return
        named = self._named_video(path, sheets) if beside is None else beside
        self.left_out[path] = f"No video is named like {path}, or like a cell of its video column."
        for sheet in sheets:
            spans = []
            for video, labels in self._split(sheet, named, is_asked, warnings.append):
                name = self._names[video]
                episode, span = episode_of(name, self._sources[video], labels, warnings.append)
                self.marks[video] |= patients.column_marks(labels.table, labels.patient_columns)
                if span or video == named or episode.risk or episode.signals.columns:
                    self.parts[video].append(Part(episode, sheet, video == named))
                    self.left_out.pop(path, None)
                elif path in self.left_out:
                    self.left_out[path] = " ".join([f"No row of {path} has a label.", *warnings])
                spans += [span] if span else []
            self.units.update(*(span.units for span in spans))
            check_spans(spans, self._reading, warnings.append)
        if path not in self.left_out:
            for message in dict.fromkeys(warnings):
                self._warnings[message.replace(str(path), "")].append(message)

    def read_patient_lists(self, path: Path) -> None:
        """Reads the file's tables that give no labels, but a patient for each video."""

        def video_column(names: list[str]) -> str | None:
            """The column that names the videos, if another names their patients."""
            column = min({*VIDEO} & {*names}, key=rank, default=None)
            others = (name for name in names if name != column)
            return column if any(map(patients.heading_kind, others)) else None

        def rank(name: str) -> tuple[bool, int]:
            return bool(patients.heading_kind(name)), VIDEO.index(name)

        for text in table_texts(path).values():
            header = find_header(text, lambda names: bool(video_column(names)))
            table = header and parse_csv(path, text, *header)
            if not table or any(map(is_label_heading, table.columns)):
                continue
            kinds = patients.patient_columns(table)
            for name in kinds:
                patients.fill_down(table, name)
            for index, cell in enumerate(table.columns[str(video_column(list(table.columns)))]):
                if (video := self._index.find(cell, path)) is not None:
                    self.marks[video] |= patients.column_marks(table.select([index]), kinds)
                    self.left_out.pop(path, None)

    def _named_video(self, path: Path, sheets: list[Sheet]) -> int | None:
        """The video in a file's name. If that fits several, the file's cells may decide."""
        try:
            return self._index.find(str(path.absolute()), path, by_number=False)
        except UserError:
            if all(any(self._video_column(sheet.labels)[1]) for sheet in sheets):
                return None
            raise

    def pass_on_warnings(self, warn: Warn) -> None:
        """Gives each warning once, however many files it holds for."""
        for first, *more in self._warnings.values():
            warn(f"{first} The same holds for {len(more)} more file(s)." if more else first)

    def _split(
        self, sheet: Sheet, named: int | None, is_asked: bool, warn: Warn
    ) -> Iterator[tuple[int, LabelTable]]:
        """Each video that a table labels, with its rows.

        Args:
            named: The video in the file's name. A file is often copied or renamed with its video,
                so that wins over the one name that the file may hold.
            is_asked: Whether the user named this file itself.
        """
        labels = sheet.labels
        path = labels.table.path
        if named is not None:  # the number of this video's patient names no other video
            columns = [
                name
                for name in labels.video_columns
                if name not in labels.patient_columns or len(labels.table.values(name)) > 1
            ]
            labels = replace(labels, video_columns=columns)
        cells, videos = self._video_column(labels)
        has_own = any(name.startswith("signal_") for name in labels.table.columns)
        needs_no_video = self._reading.signals or (has_own and not self._video_count)
        if needs_no_video and named is None and len(videos) > 1:
            videos = {c: self._table_only(path, c) if v is None else v for c, v in videos.items()}
        matched = set(videos.values()) - {None}
        if matched and (named is None or len(videos) > 1):
            yield from _by_video(labels, cells, videos, warn)
            return
        video = named
        if video is None and len(videos) < 2:
            video = self._index.find(sheet.title, path)
        if video is None and not videos:
            video = self._index.find(str(path.absolute()), path)
        is_only_pair = self._video_count == 1 and len(videos) < 2
        if video is None and is_only_pair and (is_asked or (names_no_video(path) and not videos)):
            video = 0
        if video is None and needs_no_video:
            is_sheet = sheet.title and not re.fullmatch("(?i)sheet ?1", sheet.title)
            yield (
                self._table_only(path, next(iter(videos), sheet.title if is_sheet else "")),
                labels,
            )
            return
        if video is None:
            warn(f"Left out the sheet {sheet.title} of {path}: it names no video that is here.")
            return
        if matched - {video} or (videos and named is None):
            warn(f"{path} is read for {self._names[video]}, though it names {next(iter(videos))}.")
        yield video, labels

    def _table_only(self, path: Path, part: str) -> int:
        """The index of the episode that `part` of this file names, or else the file itself."""
        folder = path.parent.absolute()
        is_general = not part and names_no_video(path)  # as in case01/labels.csv
        name = part or (folder.name if is_general else path.stem)
        key = (*episode_key(name), *([] if part else [folder.parent if is_general else folder]))
        if key not in self._without_video:
            self._without_video[key] = len(self._sources)
            shown = path.with_name(f"{safe_name(name)}{path.suffix}") if part else path
            self._sources.append(NoVideo(str(shown), [path], part))
            name = re.sub(r"[/\\]", "_", name).lstrip(".")  # it will name a file
            self._names.append(f"{folder.name}/{name}" if name in self._names else name)
        return self._without_video[key]

    def _video_column(self, labels: LabelTable) -> tuple[list[str], dict[str, int | None]]:
        """The cells of the column that names videos, and the video of each; or nothing."""
        table = labels.table
        columns = []
        for name in labels.video_columns:
            cells = table.columns[name]
            names = filter(None, dict.fromkeys(cells))
            videos = {each: self._index.find(each, table.path) for each in names}
            # A column that names no video, as a patient's number may, gives way to the next.
            if set(videos.values()) - {None}:
                return cells, videos
            columns += [(cells, videos)] if videos else []
        return next(iter(columns), ([], {}))


def _by_video(
    labels: LabelTable, cells: list[str], videos: dict[str, int | None], warn: Warn
) -> Iterator[tuple[int, LabelTable]]:
    """The rows of each video, given the video column's `cells` and the video that each names."""
    table = labels.table
    if lost := [cell for cell, video in videos.items() if video is None]:
        warn(f"{OTHER_VIDEOS_ROWS} {table.path} for {', '.join(lost[:10])}: no such video is here.")
    rows: dict[int | None, list[int]] = defaultdict(list)
    name = ""
    for index, cell in enumerate(cells):
        name = cell or name  # people name a video only in its first row, or merge the cells
        if not name:
            raise row_error(table.path, table.rows[index], "it names no video. Fill that in.")
        rows[videos[name]].append(index)
    for video, indices in rows.items():
        if video is not None:
            yield video, labels.select(indices)
