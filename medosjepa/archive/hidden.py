"""What a user has hidden of each video, and the files that remember it. They hold no file name."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from medosjepa.archive.edits import Box, Edits, Exclusion, redaction_of
from medosjepa.core.errors import UserError
from medosjepa.core.storage.files import (
    check_format_version,
    file_lock,
    make_folder,
    write_atomically,
)
from medosjepa.video.frames import Source

FORMAT_VERSION = 1
STATE_VARIABLE = "MEDOSJEPA_STATE"


@dataclass(frozen=True)
class Hidden:
    """One video's masks and exclusions."""

    exclusions: tuple[Exclusion, ...] = ()
    masks: tuple[Box, ...] = ()
    folder_fps: float | None = None  # of a frame folder: the rate at which its seconds were meant

    def __bool__(self) -> bool:
        return bool(self.exclusions or self.masks)

    @property
    def is_whole(self) -> bool:
        return any(each.is_whole for each in self.exclusions)

    @property
    def redaction(self) -> str:
        """The hash in the name of a copy that hides this, or "" if nothing is hidden."""
        return redaction_of(Edits(self.exclusions, self.masks).suffix())

    def at_rate(self, folder_fps: float | None) -> Self:
        """The same frames of a frame folder that is taken to have another rate."""
        if not (self.folder_fps and folder_fps) or self.folder_fps == folder_fps:
            return replace(self, folder_fps=self.folder_fps or folder_fps)
        scale = self.folder_fps / folder_fps
        exclusions = tuple(
            each if each.in_frames else Exclusion(each.start * scale, each.end * scale)
            for each in self.exclusions
        )
        return replace(self, exclusions=exclusions, folder_fps=folder_fps)

    def without(self, other: "Hidden") -> Self:
        """Those of its masks and exclusions that lie within none of the other's."""
        theirs = other.at_rate(self.folder_fps).exclusions
        return replace(
            self,
            exclusions=tuple(x for x in self.exclusions if not any(y.covers(x) for y in theirs)),
            masks=tuple(x for x in self.masks if not any(y.covers(x) for y in other.masks)),
        )

    def plus(self, other: "Hidden") -> Self:
        """All that either hides. If the other adds nothing, the copy's name stays."""
        own = self.at_rate(other.folder_fps)
        if not (new := other.without(own)):
            return self
        return replace(own, exclusions=own.exclusions + new.exclusions, masks=own.masks + new.masks)


@dataclass(frozen=True)
class Record:
    """What is remembered of one video. A copy's hash is its `Hidden.redaction`."""

    hidden: Hidden = Hidden()
    settled: tuple[str, ...] = ()  # hashes of copies whose masks are in `hidden`, or were lifted
    unknown: tuple[str, ...] = ()  # hashes of copies that were found, and do not say what they hide
    places: tuple[str, ...] = ()  # hashes of its paths, to notice a changed video


class RecordFile:
    """A JSON file of records by key, which several commands may change at once."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> dict[str, Record]:
        try:
            content = json.loads(self.path.read_bytes())
            check_format_version(self.path, content["format_version"], FORMAT_VERSION)
            return {key: _record(**fields) for key, fields in content["videos"].items()}
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(
                f"{self.path} lists what you have masked or excluded, and cannot be read "
                f"({error}). Restore it, or delete it and give those flags to prepare again."
            ) from error

    def change(
        self, changed: Callable[[dict[str, Record]], dict[str, Record]]
    ) -> dict[str, Record]:
        """Replace the records by what `changed` makes of them. If they stay, nothing is written."""
        if changed(records := self.read()) == records:
            return records
        make_folder(self.path.parent)
        with file_lock(self.path.with_suffix(".lock")):
            records = changed(self.read())
            videos = {key: asdict(record) for key, record in records.items()}
            content = {"format_version": FORMAT_VERSION, "videos": videos}
            write_atomically(self.path, json.dumps(content).encode())
        return records


def _record(hidden: dict, settled: list[str], unknown: list[str], places: list[str]) -> Record:
    exclusions = tuple(Exclusion(*each) for each in hidden["exclusions"])
    masks = tuple(Box(*each) for each in hidden["masks"])
    return Record(
        Hidden(exclusions, masks, hidden["folder_fps"]),
        tuple(settled),
        tuple(unknown),
        tuple(places),
    )


def place_of(source: Source) -> str:
    """A hash of where a video or a frame folder lies."""
    return hashlib.sha256(os.fsencode(os.path.realpath(source.name))).hexdigest()[:16]


def users_records() -> RecordFile:
    """The user's own records, by fingerprint. Every command finds them, wherever it is run."""
    base = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    folder = os.environ.get(STATE_VARIABLE) or f"{base}/medosjepa"
    # Unlike Path's, this raises no error for a user without a home, who may have hidden nothing.
    return RecordFile(Path(os.path.expanduser(folder), "hidden.json"))  # noqa: PTH111


def folders_records(prepared_folder: Path) -> RecordFile:
    """What a prepared folder's copies hide, by their whole names, for other users and machines."""
    return RecordFile(prepared_folder / ".hidden.json")
