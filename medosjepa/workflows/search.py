"""`search`: the moments of an archive that look most like a picture, or like another moment."""

import os
from functools import partial
from pathlib import Path

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.storage.default_paths import default_folder, folder_name
from medosjepa.core.storage.files import StrPath
from medosjepa.core.storage.outputs import check_outputs
from medosjepa.embeddings.search_index import SearchIndex
from medosjepa.embeddings.search_job import Embed, SearchResult, find_matches, find_query
from medosjepa.embeddings.store import EMBEDDINGS_FILE, open_embeddings
from medosjepa.video.drawings import DRAWING
from medosjepa.video.images import IMAGE_SUFFIXES, image_suffix
from medosjepa.workflows.arguments import seconds_of

_MAX_MATCHES = 10_000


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
        check_outputs([Path(out)], [path], recorder.note, DRAWING)

    with open_embeddings(embeddings) as stored:
        index = SearchIndex(stored)
        open_model = partial(_open_model, index, model, device, recorder)
        wanted = find_query(index, path, seconds, open_model, recorder)
        if not np.isfinite(wanted.embedding).all():
            raise UserError(f"The embedding of {query} is not finite. Its model has diverged.")
        if not out:
            folder = default_folder(
                "search", [path, embeddings], name=folder_name("search", [path])
            )
            out = folder / ("matches.png" if seconds is None else f"matches-{seconds:.10g}s.png")
            check_outputs([out], [path], recorder.note, DRAWING)
        return find_matches(index, wanted, top, gap, other_videos, Path(out), recorder)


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


def _open_model(
    index: SearchIndex, model: StrPath | None, device: str | None, observer: Observer
) -> Embed:
    """The model that made the file. `model` names it if the file does not, or if it has moved."""
    # A query that is a stored row needs no model, and torch takes seconds to import.
    from medosjepa.compute.devices import choose_device
    from medosjepa.embeddings.search_model import PICTURE_FEATURES, query_embedder
    from medosjepa.weights.encoders import open_encoder

    path = index.stored.path
    record = index.stored.record
    if record and record.features not in PICTURE_FEATURES:
        raise UserError(
            f"{path} holds {record.features} features, which one picture does not have. Give "
            "VIDEO@TIME for one of its own rows, or encode with --features cls."
        )
    name = model or (record.model if record else None)
    if name is None:
        raise UserError(f"{path} does not record its model. Give that with --model.")
    try:
        encoder, _ = open_encoder(name, observer)
    except UserError as error:
        if model:
            raise
        raise UserError(f"{error} It made {path}. If it has moved, give --model.") from error
    if record and record.model_hash != encoder.identity():
        cause = f"{name} is another model" if model else "that has changed since"
        raise UserError(
            f"{path} was made by {record.model}, and {cause}. Give the weights that made it "
            "with --model, or encode again."
        )
    encoder.network.to(choose_device(device, observer.warn))
    return query_embedder(index, encoder, name, observer)
