"""`search`: the moments of an archive that look most like a picture, or like another moment."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medosjepa.archive.concealing import concealer
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.storage.default_paths import default_folder, folder_name
from medosjepa.core.storage.files import StrPath, check_outputs
from medosjepa.core.text import printable
from medosjepa.embeddings.contact_sheet import Tile, contact_sheet, thumbnail
from medosjepa.embeddings.search_index import SearchIndex, SourceReplaced
from medosjepa.embeddings.similarity import best_moments
from medosjepa.embeddings.store import EMBEDDINGS_FILE, open_embeddings
from medosjepa.prediction.segments import clock_text
from medosjepa.video.decoding.seeking import frame_at
from medosjepa.video.drawings import is_drawn
from medosjepa.video.frames import Pixels
from medosjepa.video.images import IMAGE_SUFFIXES, image_suffix, write_image
from medosjepa.workflows.arguments import seconds_of

_MAX_MATCHES = 10_000
_MAX_SHOWN = 99  # matches on the contact sheet, each of which takes a seek in its video
_SAME_MOMENT = 0.5  # seconds within which a stored row stands for the query's own frame


@dataclass(frozen=True)
class Match:
    source: str  # as `encode` named it
    frame: int
    time: float  # seconds
    similarity: float  # from -1 to 1; unrelated frames are near 0


@dataclass(frozen=True)
class SearchResult:
    matches: list[Match]  # best first
    out: Path  # the contact sheet
    rows: int  # how many were compared
    query_time: float | None  # of the frame that stood for VIDEO@TIME, in seconds
    warnings: list[str]


@dataclass(frozen=True)
class _Query:
    embedding: np.ndarray  # (width,)
    time: float | None  # seconds; a picture has none
    pixels: Pixels | None  # None if its video cannot be read here


def search(
    query: StrPath,
    embeddings: StrPath,
    *,
    model: StrPath | None = None,
    top: int = 11,
    gap: float = 10.0,
    other_videos: bool = False,
    out: StrPath | None = None,
    device: str | None = None,
    observer: Observer | None = None,
) -> SearchResult:
    """Find the `top` moments in a file of `encode` that are most like a picture, or VIDEO@12:30.

    Frames of one video that are up to `gap` seconds apart count as one moment.
    """
    recorder = WarningRecorder(observer)
    if not 1 <= top <= _MAX_MATCHES:
        raise UserError(f"--top is {top}. Give a number from 1 to {_MAX_MATCHES:,}.")
    if not gap >= 0:
        raise UserError(f"--gap is {gap}. Give 0 seconds or more.")
    path, seconds = _parse(os.fspath(query))
    embeddings = Path(embeddings)
    if (embeddings / EMBEDDINGS_FILE).is_file():
        embeddings /= EMBEDDINGS_FILE
    if out:
        image_suffix(Path(out))
        check_outputs([Path(out)], [path], recorder.note, _refuse_to_replace_picture)

    with open_embeddings(embeddings) as stored:
        index = SearchIndex(stored)
        own_source = index.source_called(path)
        wanted = _stored_moment(index, own_source, seconds, recorder)
        if wanted is None:
            place = path if own_source is None else index.path_of(index.names[own_source])
            wanted = _embedded(index, place, seconds, model, device, recorder)
        if not np.isfinite(wanted.embedding).all():
            raise UserError(f"The embedding of {query} is not finite. Its model has diverged.")
        out = Path(out or _default_sheet(path, seconds, embeddings, recorder))
        similarities = index.similarity.to_all(wanted.embedding)
        if broken := np.isnan(similarities).sum():
            recorder.warn(f"Left out {broken:,} row(s) of {embeddings} that are not finite.")
        if seconds is None and own_source is None:  # the picture may be one of a folder's frames
            own_source = index.source_called(path.parent)
        elif other_videos and own_source is None:  # it may have been encoded under another name
            own_source = index.copy_of(path)
        if other_videos and own_source is not None:
            similarities[index.sources == own_source] = np.nan
        elif other_videos:
            recorder.warn(f"--other-videos leaves nothing out: {embeddings} has no rows of {path}.")
        rows = best_moments(similarities, index.sources, index.times, gap, top)
        matches = [
            Match(
                index.names[index.sources[row]],
                index.frame_number(row),
                float(index.times[row]),
                round(float(similarities[row]), 4),
            )
            for row in rows
        ]
        caption = "Query" if wanted.time is None else f"Query, at {clock_text(wanted.time)}"
        first = Tile(
            None if wanted.pixels is None else thumbnail(wanted.pixels), caption, str(path)
        )
        tiles = _tiles(index, rows[:_MAX_SHOWN], matches, recorder)
    write_image(out, contact_sheet([first, *tiles]), drawn=True)
    compared = int(np.isfinite(similarities).sum())
    return SearchResult(matches, out, compared, wanted.time, recorder.warnings)


def _parse(query: str) -> tuple[Path, float | None]:
    """A query's path, and the seconds after its @. A picture has none."""
    name, at, time = query.rpartition("@")
    if Path(query).suffix.lower() in IMAGE_SUFFIXES:
        return Path(query), None
    if not (at and name.strip()) or os.path.exists(query):  # noqa: PTH110
        raise UserError(
            f"{query} is not the name of a picture. For a video, say when, as in '{query}@12:30'."
        )
    path = Path(name if os.path.exists(name) else name.strip())  # noqa: PTH110
    if path.suffix.lower() in IMAGE_SUFFIXES:
        raise UserError(f"{path} is one picture. Leave @{time} out.")
    return path, seconds_of(time, query)


def _default_sheet(
    query: Path, seconds: float | None, embeddings: Path, observer: Observer
) -> Path:
    folder = default_folder("search", [query, embeddings], name=folder_name("search", [query]))
    out = folder / ("matches.png" if seconds is None else f"matches-{seconds:.10g}s.png")
    check_outputs([out], [query], observer.note, _refuse_to_replace_picture)
    return out


def _refuse_to_replace_picture(path: Path) -> None:
    if path.is_file() and path.stat().st_size and not is_drawn(path):
        raise UserError(f"{path} exists, and medosjepa did not draw it. Choose another name.")


def _stored_moment(
    index: SearchIndex, source: int | None, seconds: float | None, observer: Observer
) -> _Query | None:
    """The query as a row of the file, if one is near enough. That needs no model, and no video."""
    if source is None or seconds is None:
        return None
    rows = np.flatnonzero(index.sources == source)
    row = int(rows[np.abs(index.times[rows] - seconds).argmin()])
    if abs(index.times[row] - seconds) > _SAME_MOMENT:
        return None
    pixels = None
    try:
        pixels = _shown(index, row, observer)
    except SourceReplaced:  # the row is not of the video that the query names
        return None
    except (UserError, OSError):
        pass
    return _Query(index.similarity.row(row), float(index.times[row]), pixels)


def _embedded(
    index: SearchIndex,
    path: Path,
    seconds: float | None,
    model: StrPath | None,
    device: str | None,
    observer: Observer,
) -> _Query:
    """The query as the file's model sees it."""
    from medosjepa.embeddings.search_model import QueryModel  # torch takes seconds to import

    source = index.open_source(path, needs_rate=True)
    network = QueryModel(index, model, device, observer)
    frame = frame_at(source, seconds or 0)
    time = None if seconds is None else frame.time
    if seconds is not None and frame.time > seconds + 1:
        observer.warn(f"{path} has no frame at {seconds:g} s. The next, at {time:g} s, is used.")
    shown = concealer(source, observer.note)(frame.pixels(None), frame.time, None)
    return _Query(network.embed(frame.pixels(network.size)), time, shown)


def _shown(index: SearchIndex, row: int, observer: Observer) -> Pixels:
    """A row's frame for the sheet, (H, W, 3), without what the user has hidden of it."""
    frame = index.frame(row)
    conceal = concealer(index.source_of(row), observer.note)
    return conceal(frame.pixels(None), frame.time, index.frame_number(row))


def _tiles(
    index: SearchIndex, rows: list[int], matches: list[Match], observer: Observer
) -> list[Tile]:
    tiles = []
    failures = []
    for rank, (row, match) in enumerate(zip(rows, matches, strict=False), 1):
        observer.progress("Drawing", rank - 1, len(rows), f"match {rank}")
        image = None
        try:
            image = thumbnail(_shown(index, row, observer))
        except (UserError, OSError) as error:
            failures.append(error)
        caption = f"{rank}.  at {clock_text(match.time)},  similarity {match.similarity:.2f}"
        tiles.append(Tile(image, caption, match.source))
    if failures:
        reasons = " ".join(list(dict.fromkeys(map(str, failures)))[:5])
        observer.warn(printable(f"The contact sheet lacks {len(failures)} frame(s). {reasons}"))
    return tiles
