"""The reader for videos with tables or annotation files: our own episodes, and most public sets."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from medosjepa.core.errors import UserError
from medosjepa.core.settings.reading import ReadingConfig
from medosjepa.core.text import first_few
from medosjepa.datasets.episode import EPISODES, Dataset, Episode, Signals, Warn, check_label_file
from medosjepa.datasets.readers.label_files import LABEL_SUFFIXES, WORKBOOKS
from medosjepa.datasets.readers.label_formats import PUBLIC_SETS, PublicSet
from medosjepa.datasets.readers.overlaps import with_multi_label_actions
from medosjepa.datasets.readers.pairing import (
    find_label_files,
    relative_names,
    short_names,
    stem_of,
)
from medosjepa.datasets.readers.parts import GENERAL_SUFFIXES, Part, PartReader
from medosjepa.datasets.readers.patients import join_patients, name_marks
from medosjepa.datasets.readers.signals import check_start
from medosjepa.datasets.sources import find_sources
from medosjepa.datasets.spans import first_time
from medosjepa.datasets.tables.layout import Layout, parse_columns, warn_of_fixed_format
from medosjepa.video.frames import NoVideo, Source
from medosjepa.video.images import ImageSequence

_SAMPLE_RATE = 1  # samples a second
_SAMPLE_RATE_WITH_ROBOT = 3
_NO_VIDEO = (
    "It has no video, nor a folder of numbered frames. To learn from tables alone, name their "
    "inputs with --signals."
)
_HOW_TO_CONVERT = (
    "Save the labels as a CSV with the columns video, start, end and step, or point to them with "
    "--labels. docs/datasets.md lists the formats that are read."
)


def read_episodes(
    root: Path, warn: Warn, reading: ReadingConfig | None = None, known: Dataset | None = None
) -> Dataset:
    """Reads the videos and frame folders under `root`, or that one video, with their labels.

    Args:
        known: If `root` has a layout of its own, the dataset in it. It gives the videos, their
            surgeons and the robot's poses.
    """
    reading = reading or ReadingConfig()
    untimed: list[str] = []
    if known:
        sources = [episode.source for episode in known.episodes]
    else:
        found = find_sources([root], reading.folder_fps)
        sources, untimed = found.footage, [source.name for source in found.untimed]
    all_files = find_label_files(root, reading.labels)
    public, files = _public_set(all_files)
    beside = {} if reading.labels else _csvs_beside(sources, all_files)
    if public and len(beside) == len(sources) and {*beside.values()}.isdisjoint(files):
        public, files = None, all_files  # someone has converted the set, and perhaps corrected it
    if public:  # if it has videos, its folders of pictures are extracted frames or masks
        sources = [each for each in sources if not isinstance(each, ImageSequence)] or sources
        beside = {}
        if public.read:
            warn_of_fixed_format(reading, public.unused_flags, public.name, warn)
            dataset = public.read(sources, files, reading, warn)
            read = {episode.source.name for episode in dataset.episodes}
            _warn_of_left_out({}, [each for each in sources if each.name not in read], warn)
            return replace(dataset, kind=public.name, official_splits=public.splits)
    names = [episode.name for episode in known.episodes] if known else short_names(root, sources)
    reader = PartReader(sources, names, reading, public.layout if public else Layout())
    reader.read_files(beside, files)
    if not reader.parts:
        raise _nothing_found(root, bool(sources or reading.signals), reader.left_out)
    # With --columns patient=, the user says that nothing else shows the patients.
    finds_patients = "patient" not in parse_columns(reading.columns)
    labelling = {part.file for parts in reader.parts.values() for part in parts}
    for path in all_files if finds_patients else []:
        suffix = path.suffix.lower()
        if suffix in WORKBOOKS or (suffix in (".csv", ".tsv") and path not in labelling):
            with suppress(UserError):  # it was not asked for, and may be any kind of table
                reader.read_patient_lists(path)

    videos = sorted(reader.parts)
    parts = [part for video in videos for part in reader.parts[video]]
    unlabelled = [source for video, source in enumerate(sources) if video not in reader.parts]
    if labelling <= {*beside.values()}:  # our own layout
        names = relative_names(root, sources)
        for source in unlabelled:
            check_label_file(Path(f"{stem_of(source)}.csv"))
    if root.is_dir():  # the files beside a single video are mostly those of others
        _warn_of_left_out(reader.left_out, unlabelled, warn)
    reader.pass_on_warnings(warn)
    alone = [names[n] for n in videos if isinstance(sources[n], NoVideo)]
    if 0 < len(alone) < len(videos):
        warn(f"{len(alone)} episode(s) have no video, only signals: {first_few(alone)}.")
    _warn_of_idle_flags(reading, reader.units, parts, sources, warn)
    episodes = [_merged(names[video], reader.parts[video], warn) for video in videos]
    if finds_patients:
        paths = names if known else relative_names(root, sources)
        pattern = public.parts if public else None
        for video in videos:
            reader.marks[video].update(name_marks(names[video], paths[video], pattern))
    join_patients(episodes, [reader.marks[video] for video in videos])
    if public and public.complete:
        public.complete(files[0].parent, episodes)
    if known:
        for episode, video in zip(episodes, videos, strict=True):
            episode.signals.robot = episode.signals.robot or known.episodes[video].signals.robot
            episode.surgeon = episode.surgeon or known.episodes[video].surgeon
    dataset = _dataset(episodes, parts, warn)
    if public:
        dataset = replace(dataset, kind=public.name, official_splits=public.splits)
    dataset.untimed.extend(episode.name for episode in episodes if episode.source.name in untimed)
    sheets = [part.sheet.labels for part in parts]
    is_multi_label = any(each.is_multi_label or each.layout.is_multi_label for each in sheets)
    return with_multi_label_actions(dataset, is_multi_label, warn, splits_lists=True)


def _public_set(files: list[Path]) -> tuple[PublicSet | None, list[Path]]:
    """The public set that these files belong to, and its label files; or None, and all of them."""

    def starts_with(path: Path, content: bytes) -> bool:
        with path.open("rb") as file:
            return bool(re.search(content, file.read(2000).lower(), re.MULTILINE))

    for public in PUBLIC_SETS:
        named = (path for path in files if re.fullmatch(public.files, path.name.lower()))
        own = [path for path in named if starts_with(path, public.content)]
        if own and public.is_genuine(own):
            return public, own
    return None, files


def _csvs_beside(sources: list[Source], files: list[Path]) -> dict[int, Path]:
    """The CSV of each video that has one of its own name beside it, by the video's index."""
    by_name = {str(path).casefold(): path for path in files}
    paths = [Path(f"{stem_of(source)}.csv") for source in sources]
    paths = [by_name.get(str(path).casefold(), path) for path in paths]
    return {video: path for video, path in enumerate(paths) if path.is_file()}


def _nothing_found(root: Path, has_inputs: bool, left_out: dict[Path, str]) -> UserError:
    if not left_out:
        return UserError(
            f"No labels were found in {root}. Give the top folder of a public dataset, or of "
            "videos with label files. labels, probe and finetune also take masks. "
            f"{_HOW_TO_CONVERT}"
        )
    # Tables come first, as they are likelier to be the labels than a README is.
    paths = sorted(
        left_out, key=lambda path: ("readme" in path.name.lower(), path.suffix != ".csv")
    )
    more = f" and {len(paths) - 5} more" if len(paths) > 5 else ""
    cause = left_out[paths[0]] if has_inputs else _NO_VIDEO
    seen = ", ".join(path.name for path in paths[:5]) + more
    return UserError(f"No labels were found in {root}, among {seen}. {cause} {_HOW_TO_CONVERT}")


def _warn_of_left_out(files: dict[Path, str], videos: list[Source], warn: Warn) -> None:
    # Most datasets have a README and lists of their own, which matter only if labels are missing.
    likely = {*LABEL_SUFFIXES} - {*GENERAL_SUFFIXES}
    paths = [path for path in files if videos or path.suffix.lower() in likely]
    if paths:
        warn(f"Left out {len(paths)} file(s). {' '.join(files[path] for path in paths[:3])}")
    if videos:
        names = ", ".join(source.name for source in videos[:3])
        warn(f"Left out {len(videos)} video(s) without labels, such as {names}.")


def _warn_of_idle_flags(
    reading: ReadingConfig, units: set[str], parts: list[Part], sources: list[Source], warn: Warn
) -> None:
    """Warns of each flag that changed nothing. `units` are those in which times were read."""
    if reading.time_unit and reading.time_unit not in units:
        warn(
            f"--time-unit {reading.time_unit} is not used: the labels' headings, cells or format "
            "give their unit. If a heading's is wrong, remove it there."
        )
    counts_frames = "frames" in units or any(part.sheet.uses_label_fps for part in parts)
    if reading.label_fps and not counts_frames:
        warn(
            "--label-fps is not used: no labels are read as frames. If they count frames, give "
            "--time-unit frames too."
        )
    if reading.folder_fps and not any(isinstance(each, ImageSequence) for each in sources):
        warn("--folder-fps is not used: no video is a folder of pictures.")
    for role, heading in parse_columns(reading.columns).items():
        if heading and all(part.sheet.labels.layout.columns.get(role) != heading for part in parts):
            warn(f"--columns {role}={heading} is not used: the labels' format fixes that role.")


def _merged(name: str, parts: list[Part], warn: Warn) -> Episode:
    """One episode from all tables of a video. A file named after it wins over a shared table."""
    parts = sorted(parts, key=lambda part: not part.is_named)
    episode = Episode(name, parts[0].episode.source, Signals())
    origins: dict[str, Part] = {}  # the table that gave each field
    for part in parts:
        signals = part.episode.signals
        given: dict[str, object] = {**part.episode.label_series()}
        if signals.vitals or signals.context or signals.robot:
            given["signals"] = signals
        given |= {f"signal {name}": series for name, series in signals.columns.items()}
        for field, value in given.items():
            first = origins.setdefault(field, part)
            if first is part:
                if not field.startswith("signal "):
                    setattr(episode, field, value)
                continue
            places = [" ".join(filter(None, [str(p.file), p.sheet.title])) for p in (first, part)]
            problem = f"{places[0]} and {places[1]} both give the {field} of {name}."
            if first.is_named == part.is_named:
                raise UserError(
                    f"{problem} Remove one, or choose with --labels, as in 'DIR/**/*.eaf'."
                )
            warn(f"{problem} The first is read.")
        episode.surgeon = episode.surgeon or part.episode.surgeon
    # Frame numbers are the clock only if every table counts them.
    rates = {field: part.episode.signals.frame_rate for field, part in origins.items()}
    distinct = set(rates.values())
    episode.signals.frame_rate = distinct.pop() if len(distinct) == 1 else None
    for field, series in episode.label_series().items():
        if rates[field] and not episode.signals.frame_rate:
            setattr(episode, field, series.later(first_time(episode.source)))
    for field, part in origins.items():
        if (name := field.removeprefix("signal ")) != field:
            delay = (
                first_time(episode.source) if rates[field] and not episode.signals.frame_rate else 0
            )
            episode.signals.columns[name] = part.episode.signals.columns[name].later(delay)
    check_start(episode.source, episode.signals)
    return episode


def _dataset(episodes: list[Episode], parts: list[Part], warn: Warn) -> Dataset:
    _check_units_agree(parts)
    _warn_of_mixed_context(episodes, warn)
    columns: dict[str, dict[str, None]] = defaultdict(dict)
    for part in parts:
        for role, headings in part.sheet.labels.origins.items():
            columns[role] |= dict.fromkeys(headings)
    kinds = {part.sheet.kind for part in parts}
    has_robot = any(episode.signals.robot for episode in episodes)
    return Dataset(
        episodes,
        _SAMPLE_RATE_WITH_ROBOT if has_robot else _SAMPLE_RATE,
        kind=kinds.pop() if len(kinds) == 1 else EPISODES,
        columns={role: list(headings) for role, headings in columns.items()},
    )


def _check_units_agree(parts: list[Part]) -> None:
    """Refuses a column that two files give in different units, spaces and degree signs aside."""
    first_units: dict[str, tuple[Path, str]] = {}
    for part in parts:
        path = part.file
        for column, unit in part.episode.signals.units.items():
            first_path, first_unit = first_units.setdefault(column, (path, unit))
            if re.sub("[ °]", "", unit) != re.sub("[ °]", "", first_unit):
                raise UserError(
                    f"{path} gives {column} in {unit}, and {first_path} in {first_unit}. "
                    "Use one unit, spelled one way."
                )


def _warn_of_mixed_context(episodes: list[Episode], warn: Warn) -> None:
    """Warns once of each context column that is numeric in some episodes and text in others.

    One age written as ">89" is enough to turn every age into a category.
    """
    columns = [item for episode in episodes for item in episode.signals.context.items()]
    numeric = {name for name, series in columns if series.values.dtype != object}
    for name, series in columns:
        if name in numeric and series.values.dtype == object:
            numeric.remove(name)
            warn(
                f"context_{name} has text in {series.file} and numbers elsewhere, so each value is "
                "read as a category. If it is a quantity, write only numbers."
            )
