"""The rows that an earlier `encode` stored: their sources, and which of them must be kept."""

import glob
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer
from medosjepa.core.text import first_few
from medosjepa.embeddings.encode_inputs import PlannedPart
from medosjepa.embeddings.finished_parts import FinishedParts
from medosjepa.embeddings.store import EMBEDDINGS_FILE, Part, Record, open_embeddings
from medosjepa.video.frames import Source
from medosjepa.video.images import IMAGE_SUFFIXES
from medosjepa.video.segmentation_masks import numbers_in
from medosjepa.video.source_reading import fingerprints


def holds_rows_of(paths: list[Path], sources: list[Source], folder: Path) -> bool:
    """Whether all embeddings in a folder are of these inputs, where they are now or were before."""
    with suppress(UserError), open_embeddings(folder / EMBEDDINGS_FILE) as stored:
        if all(_name_among(paths, name, stored.record) for name in stored.sources()[0]):
            return True
        parts = stored.record.parts if stored.record else []
        known = {each for part in parts for each in part.fingerprints}
        return bool(known) and known <= fingerprints(sources)
    return False


def parts_out_of_reach(
    finished: FinishedParts,
    plan: list[PlannedPart],
    paths: list[Path],
    settings: str,
    observer: Observer,
) -> list[Part]:
    """The earlier rows of those inputs that cannot be read now, as on an unplugged disk.

    It also notes which earlier rows will be dropped, while the user can still stop the command.
    """
    if not (finished.earlier and (record := finished.earlier.record)):
        return []
    keys = {each.key for each in plan}
    names = {source.name for each in plan for source in each.sources}
    reused = [part for part in record.parts if part.key in keys]
    reused_names = {name for part in reused for name in part.sources}
    kept = []
    dropped = []
    for part in finished.earlier_sources:
        if part.sources[0] in reused_names:
            continue
        is_planned = part.sources[0] in names
        name = _name_among(paths, part.sources[0], record)
        if name and (
            (not is_planned and _is_out_of_reach(Path(name)))
            or _has_frames_out_of_reach(Path(name), finished.read(part, "frame"))
        ):
            kept.append(replace(part, sources=[name]))
        elif not is_planned:
            dropped.append(part.sources[0])
    if kept:
        absent = f"{len(kept)} input(s) that are out of reach: "
        absent += first_few([part.sources[0] for part in kept])
        remedy = "Connect their disk, or delete the broken link or empty folder to drop them"
        if not reused and record.settings != settings:
            raise UserError(
                f"{finished.earlier.path} was made with other settings, and has rows of {absent}. "
                f"{remedy}, or choose another --out."
            )
        observer.warn(f"Kept the rows of {absent}. {remedy}.")
    if dropped:
        observer.note(
            f"The rows of {len(dropped)} earlier input(s), such as {dropped[0]}, are dropped, "
            "since they are not among this command's."
        )
    return kept


def in_earlier_order(parts: list[Part], kept: list[Part], earlier: Sequence[Part]) -> list[Part]:
    """`parts`, with each of `kept` after the source that it followed in the `earlier` parts."""
    position = {name: index for index, part in enumerate(parts) for name in part.sources}
    kept_by_key = {part.key: part for part in kept}
    placed = list(enumerate(parts))
    last = -1
    for part in earlier:
        last = position.get(part.sources[0], last)
        if part.key in kept_by_key:
            placed.append((last, kept_by_key[part.key]))
    return [part for _, part in sorted(placed, key=lambda pair: pair[0])]


def _name_among(paths: list[Path], name: str, record: Record | None) -> str | None:
    """What a stored source is called from here, or None unless it lies under one of `paths`."""
    roots = [spell(path) for path in paths for spell in (os.path.abspath, os.path.realpath)]
    for path in (Path(name), Path(record.working_folder if record else "", name)):
        if any(map(Path(os.path.abspath(path)).is_relative_to, roots)):  # noqa: PTH100
            return str(path)
    return None


def _has_frames_out_of_reach(source: Path, stored_numbers: Iterable[np.ndarray]) -> bool:
    """Whether a frame folder, or a series like `left_*`, lacks a stored frame for now."""
    if source.is_dir():
        folder, pattern = source, "*"
    elif "*" in source.name:
        folder, pattern = source.parent, "*".join(map(glob.escape, source.name.split("*")))
    else:
        return False
    stored = {(number,) for block in stored_numbers for number in block.tolist()}
    return any(
        numbers_in(path)[-1:] in stored and _is_out_of_reach(path)
        for path in folder.glob("*")
        if path.suffix.lower() in IMAGE_SUFFIXES and fnmatchcase(path.stem, pattern)
    )


def _is_out_of_reach(path: Path) -> bool:
    """Whether a source may still exist, though it cannot be read. A deleted one does not."""
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    try:
        if nearest.is_dir():  # without its disk, a mount point is empty and links lead nowhere
            return not any(child.exists() for child in nearest.iterdir())
        if nearest.is_file():
            with nearest.open("rb") as file:
                file.read(1)
        return not nearest.exists()
    except OSError:
        return True
