"""`search`'s work: embedding the query, ranking the stored rows, and drawing the matches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from medosjepa.archive.concealing import concealer
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.text import clock_text, printable
from medosjepa.embeddings.contact_sheet import Tile, contact_sheet, thumbnail
from medosjepa.embeddings.search_index import SearchIndex, SourceReplaced
from medosjepa.embeddings.similarity import best_moments
from medosjepa.video.decoding.seeking import TimedFrame, frame_at
from medosjepa.video.frames import Pixels
from medosjepa.video.images import write_image

Embed = Callable[[TimedFrame], np.ndarray]  # gives a frame's (width,) embedding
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
class Query:
    path: Path
    embedding: np.ndarray  # (width,)
    time: float | None  # seconds; a picture has none
    pixels: Pixels | None  # None if its video cannot be read here


def find_query(
    index: SearchIndex,
    path: Path,
    seconds: float | None,
    open_model: Callable[[], Embed],
    observer: Observer,
) -> Query:
    """A picture, or a video's frame at `seconds`. If it is a stored row, no model is opened."""
    own_source = index.source_called(path)
    if own_source is not None and seconds is not None:
        rows = np.flatnonzero(index.sources == own_source)
        row = int(rows[np.abs(index.times[rows] - seconds).argmin()])
        if abs(index.times[row] - seconds) <= _SAME_MOMENT:
            stored = Query(path, index.embeddings.row(row), float(index.times[row]), None)
            try:
                return replace(stored, pixels=_shown(index, row, observer.note))
            except SourceReplaced:  # the row is not of the video that now has this name
                pass
            except (UserError, OSError):
                return stored
    place = path if own_source is None else index.path_of(index.names[own_source])
    source = index.open_source(place, needs_rate=True)
    embed = open_model()
    frame = frame_at(source, seconds or 0)
    time = None if seconds is None else frame.time
    if seconds is not None and frame.time > seconds + 1:
        observer.warn(f"{place} has no frame at {seconds:g} s. The next, at {time:g} s, is used.")
    shown = concealer(source, observer.note)(frame.pixels(None), frame.time, None)
    return Query(path, embed(frame), time, shown)


def find_matches(
    index: SearchIndex,
    query: Query,
    top: int,
    gap: float,
    other_videos: bool,
    out: Path,
    recorder: WarningRecorder,
) -> SearchResult:
    """The `top` moments, over `gap` seconds apart. Their contact sheet is written to `out`."""
    file = index.stored.path
    similarities = index.similarity.to_all(query.embedding)
    if broken := np.isnan(similarities).sum():
        recorder.warn(f"Left out {broken:,} row(s) of {file} that are not finite.")
    if other_videos:
        own_source = index.source_called(query.path)
        if own_source is None and query.time is None:  # a picture may be one of a folder's frames
            own_source = index.source_called(query.path.parent)
        elif own_source is None:  # a video may have been encoded under another name
            own_source = index.copy_of(query.path)
        if own_source is None:
            recorder.warn(f"--other-videos leaves nothing out: {file} has no rows of {query.path}.")
        else:
            similarities[index.sources == own_source] = np.nan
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
    caption = "Query" if query.time is None else f"Query, at {clock_text(query.time)}"
    image = None if query.pixels is None else thumbnail(query.pixels)
    tiles = _tiles(index, rows[:_MAX_SHOWN], matches, recorder)
    write_image(out, contact_sheet([Tile(image, caption, str(query.path)), *tiles]), drawn=True)
    compared = int(np.isfinite(similarities).sum())
    return SearchResult(matches, out, compared, query.time, recorder.warnings)


def _shown(index: SearchIndex, row: int, note: Callable[[str], None]) -> Pixels:
    """A row's frame for the sheet, (H, W, 3), without what the user has hidden of it."""
    frame = index.frame(row)
    conceal = concealer(index.source_of(row), note)
    return conceal(frame.pixels(None), frame.time, index.frame_number(row))


def _tiles(
    index: SearchIndex, rows: list[int], matches: list[Match], observer: Observer
) -> list[Tile]:
    tiles = []
    failures = []
    note_once = cache(observer.note)  # several tiles may show one masked video
    for rank, (row, match) in enumerate(zip(rows, matches, strict=False), 1):
        observer.progress("Drawing", rank - 1, len(rows), f"match {rank}")
        image = None
        try:
            image = thumbnail(_shown(index, row, note_once))
        except (UserError, OSError) as error:
            failures.append(error)
        caption = f"{rank}.  at {clock_text(match.time)},  similarity {match.similarity:.2f}"
        tiles.append(Tile(image, caption, match.source))
    if failures:
        reasons = " ".join(list(dict.fromkeys(map(str, failures)))[:5])
        observer.warn(printable(f"The contact sheet lacks {len(failures)} frame(s). {reasons}"))
    return tiles
