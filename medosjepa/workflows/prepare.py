"""`prepare`: transcode recordings into training copies, and summarise them."""

import os
from collections.abc import Sequence
from dataclasses import replace

from medosjepa.archive.edits import MaskArgument, parse_edits
from medosjepa.core.cpus import core_count
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer, Silent, WarningRecorder
from medosjepa.core.storage.files import StrPath
from medosjepa.core.storage.shared_cache import cache_root
from medosjepa.preparing.cases import store_cases
from medosjepa.preparing.footage import (
    PrepareResult,
    copy_footage,
    find_footage,
    planning,
)
from medosjepa.preparing.review import review_folder, write_review
from medosjepa.preparing.versions import warn_of_stray_copies
from medosjepa.workflows.arguments import Paths, as_paths


def prepare(
    videos: Paths,
    *,
    out: StrPath | None = None,
    exclude: StrPath | None = None,
    mask: MaskArgument | Sequence[MaskArgument] = (),
    unhide: bool = False,
    layout: str | None = "auto",
    tone: str | None = "auto",
    no_pictures: bool = False,
    folder_fps: float | None = None,
    workers: int | None = None,
    observer: Observer | None = None,
) -> PrepareResult:
    """Make a small, fast copy of each video and frame folder, and a page to review them.

    Copies that exist are kept. Several processes that make the same call share the work. Masks and
    exclusions are remembered for each video and add to its earlier ones, unless `unhide` is given.
    """
    paths = as_paths(videos)
    # Under torchrun, only rank 0 reports. A Slurm array's tasks each have their own log.
    is_main = _count("WORLD_SIZE") == 1 or os.environ.get("RANK", "0") == "0"
    recorder = WarningRecorder(observer if is_main else Silent())
    footage = find_footage(paths, folder_fps, parse_edits(mask, layout, tone), exclude, recorder)
    if footage.discovered.prepared and out:
        raise UserError(
            f"{footage.discovered.prepared[0]} is prepared already. Copy or move it as it is."
        )
    if footage.discovered.prepared and unhide:
        raise UserError(
            "A copy cannot give back what it hides. Give --unhide the videos themselves."
        )
    cores = workers or max(core_count() // _count("LOCAL_WORLD_SIZE"), 1)
    processes = _count("WORLD_SIZE") * _count("SLURM_ARRAY_TASK_COUNT")
    with planning(footage, out, cores, recorder, unhide) as plan:
        # In a shared cache, a copy with other edits may be someone else's.
        is_shared = not out and cache_root() is not None
        result = copy_footage(footage, plan, recorder, not is_shared, processes)
        store_cases(plan.root, plan.sources())
    if out:
        warn_of_stray_copies(plan, recorder)
    if not (is_main and footage.discovered.footage):
        return result
    folder = review_folder(paths, out, plan.root, no_pictures)
    try:
        return replace(
            result, review=write_review(folder, footage, plan, result, no_pictures, recorder)
        )
    except UserError as error:
        recorder.warn(f"The copies are ready, but there is no review page. {error}")
        return result


def _count(variable: str) -> int:
    """A number of processes that torchrun or Slurm states, or 1."""
    value = os.environ.get(variable, "")
    return max(int(value), 1) if value.isdecimal() else 1
