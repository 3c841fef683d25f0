"""Several copies of one source, made with other edits. An older one may show what is now hidden."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from medosjepa.archive.edits import redaction_of, whole_name
from medosjepa.archive.store import (
    DELETED_PREFIX,
    PreparedCopy,
    copy_names,
    delete_copy,
    open_prepared_folder,
    source_key,
)
from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer
from medosjepa.core.storage.files import PARTIAL_PREFIX
from medosjepa.core.text import first_few
from medosjepa.preparing.plan import Plan


def _wanted_names(plan: Plan) -> dict[str, str]:
    """By source key, the name of the whole copy with the present edits."""
    return {job.key: whole_name(job.name) for job in (*plan.jobs, *plan.excluded)}


def _is_other(name: str, wanted: dict[str, str]) -> bool:
    return wanted.get(source_key(name), whole_name(name)) != whole_name(name)


def _others_in(folder: Path, wanted: dict[str, str]) -> list[Path]:
    return [folder / name for name in copy_names(folder) if _is_other(name, wanted)]


def bytes_of_other_versions(plan: Plan) -> int:
    """The space that deleting them from the plan's folder would free."""
    total = 0
    for folder in _others_in(plan.root, _wanted_names(plan)):
        with suppress(FileNotFoundError):  # another command is deleting it
            total += sum(file.stat().st_size for file in folder.iterdir())
    return total


def settle_other_versions(plan: Plan, delete: bool, observer: Observer) -> None:
    """Delete the other versions of a plan's sources from its folder, or else warn of them."""
    wanted = _wanted_names(plan)
    own = _others_in(plan.root, wanted)
    left = [path for folder in plan.lenders for path in _others_in(folder, wanted)]
    if delete:
        # A killed command may have left half of a copy, or half of a deleted one.
        partials = plan.root.glob(f"{PARTIAL_PREFIX}*/")
        halves = [p for p in partials if _is_other(p.name.removeprefix(PARTIAL_PREFIX), wanted)]
        for path in (*plan.root.glob(f"{DELETED_PREFIX}*"), *halves, *own):
            delete_copy(path)
        if own:
            observer.note(f"Deleted {len(own)} copies that were made with other flags.")
    else:
        left += own
    if revealing := [path for path in left if redaction_of(wanted[source_key(path.name)])]:
        observer.warn(
            f"{len(revealing)} earlier copies may show what is now masked or excluded: "
            f"{first_few(revealing)}. They are not used again: delete them."
        )


def warn_of_stray_copies(plan: Plan, observer: Observer) -> None:
    """Warn of copies whose source is not among the inputs.

    The source may have been replaced or removed to take a patient's name out of it.
    """
    current = {job.key for job in plan.jobs}
    if others := [name for name in copy_names(plan.root) if source_key(name) not in current]:
        observer.warn(
            f"{plan.root} also holds copies of {len(others)} video(s) that were not given, or have "
            f"changed since: {first_few(others)}. Training on {plan.root} uses them too. Delete "
            "the folders of those that are not wanted."
        )


def usable_copies(folder: Path) -> list[PreparedCopy]:
    """One copy of each source in a prepared folder: the whole one, or else its largest excerpt."""
    by_source: dict[str, list[PreparedCopy]] = defaultdict(list)
    for copy in open_prepared_folder(folder):
        by_source[source_key(copy.folder.name)].append(copy)
    for copies in by_source.values():
        if len({whole_name(copy.folder.name) for copy in copies}) > 1:
            raise UserError(
                f"{folder} holds copies of one video that were made with other --exclude, --mask, "
                f"--layout or --tone: {first_few([copy.folder.name for copy in copies])}. Give the "
                "videos themselves, or delete the copies that are not wanted."
            )
    return [max(copies, key=lambda copy: copy.summary.frames) for copies in by_source.values()]
