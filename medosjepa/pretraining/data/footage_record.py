"""A pretraining run's record of its footage, with which it resumes on the same."""

from collections.abc import Callable, Mapping
from pathlib import Path

from pydantic import BaseModel

from medosjepa.archive.edits import whole_name
from medosjepa.archive.store import source_key
from medosjepa.core.errors import UserError
from medosjepa.core.storage.files import write_atomically
from medosjepa.core.text import first_few
from medosjepa.preparing.cases import Cases
from medosjepa.preparing.thinning import Selection
from medosjepa.training.run_folder import RunFolder
from medosjepa.training.run_record import MODEL_INPUT, TEACHER_INPUT

FOOTAGE_FILE = "footage.json"


class FootageRecord(BaseModel):
    """The content of `FOOTAGE_FILE`. A run from an earlier release has the defaults."""

    no_pictures: bool = False  # the run folder holds no frame and no file name
    # Every video that was given, used or not, by its whole copy's name. Each has its file's name,
    # or "" with `no_pictures`.
    videos: dict[str, str] = {}
    excerpts: Selection | None = None  # None if all the footage is used
    clips: float = 0  # that the run was expected to read, when the excerpts were chosen
    cases: Cases = {}  # as the videos' names gave them then, so that renaming changes no run

    def save(self, folder: Path) -> None:
        write_atomically(folder / FOOTAGE_FILE, self.model_dump_json().encode())


def stored_footage(run: RunFolder) -> FootageRecord | None:
    """The record of a run that has begun, or else None."""
    if run.record is None or run.record.standing is None:
        return None
    path = run.path / FOOTAGE_FILE
    try:
        return FootageRecord.model_validate_json(path.read_bytes() if path.exists() else "{}")
    except ValueError as error:
        raise UserError(f"{path} is damaged. Choose another folder with --out.") from error


def refuse_other_videos(
    run: RunFolder,
    known: Mapping[str, str],
    given: Mapping[str, str],
    is_usable: Callable[[str], bool],
) -> None:
    """Refuse to resume a run on other videos, and name those that differ.

    Args:
        known: the videos that the run was given at its start, as in `FootageRecord.videos`.
        given: the same for this command.
        is_usable: whether a copy of this name would hold anything. A broken file changes no run.
    """
    assert run.record is not None
    inputs = run.record.inputs
    used = {
        whole_name(name) for name in inputs if not name.startswith((MODEL_INPUT, TEACHER_INPUT))
    }
    lost = {source_key(name): name for name in sorted(used - given.keys())}
    added = [name for name in given if name not in used and name not in known]
    edited = [given[name] for name in added if source_key(name) in lost]
    # A frame folder at a second rate has the same fingerprint, and is dropped as a duplicate.
    kept = {source_key(name).partition("-")[0] for name in used & given.keys()}
    added = [name for name in added if source_key(name).partition("-")[0] not in kept]
    new = [given[name] for name in added if source_key(name) not in lost and is_usable(name)]
    given_keys = set(map(source_key, given))
    gone = [
        known.get(name) or f"copy {name}" for key, name in lost.items() if key not in given_keys
    ]
    kinds = {
        "are new or changed": new,
        "are gone": gone,
        "have other --exclude, --mask, --layout or --tone": edited,
    }
    if any(kinds.values()):
        listed = (
            f"{len(names)} {kind} ({first_few(names)})" for kind, names in kinds.items() if names
        )
        raise UserError(
            f"{run.path} holds a run on other inputs: {'; '.join(listed)}. Give the same videos "
            "and flags to go on, or choose another folder with --out. What was masked or "
            "excluded since stays hidden until prepare --unhide."
        )
