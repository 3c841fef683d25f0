"""Which inputs each default folder belongs to, so that inputs of one name get a folder each.

The list is a hidden file beside the folders, not in them, since some must reveal no file name.
"""

import itertools
import json
import os
import platform
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter

from medosjepa.core.constants import RUN_MARKER
from medosjepa.core.storage.files import (
    cannot_write,
    is_occupied,
    is_running,
    make_folder,
    write_atomically,
)

_CLAIMS_FILE = ".medosjepa-inputs.json"


@dataclass(frozen=True)
class _Claim:
    wanted: str  # the folder's name before any number was added
    inputs: list[str]
    host: str  # this and `pid` are the process that made the claim
    pid: int

    @property
    def is_input_gone(self) -> bool:
        return not os.path.exists(self.inputs[0])  # noqa: PTH110

    @property
    def may_be_starting(self) -> bool:
        """Whether its command may be about to make the folder."""
        is_alive = self.host != platform.node() or self.pid == os.getpid() or is_running(self.pid)
        return is_alive and not self.is_input_gone


def claim_folder(
    wanted: Path, inputs: Sequence[Path], is_own: Callable[[Path], bool], is_run: bool
) -> Path:
    """The folder of these inputs: `wanted`, or `wanted-2` and so on if that has other results.

    Args:
        is_own: Whether a folder's results are these inputs'. It is asked where the list cannot
            tell: of a folder that is not listed, or whose input has moved.
        is_run: Whether it is for training, which goes on in any such folder that holds a run.
    """
    claim = _Claim(
        wanted.name, [_lasting_name(path) for path in inputs], platform.node(), os.getpid()
    )
    path = wanted.with_name(_CLAIMS_FILE)
    make_folder(wanted.parent)
    try:
        with FileLock(path.with_suffix(".lock"), mode=0o666):  # several users may share the folder
            claims = _read_claims(path)
            for name, each in claims.items():
                if (each.wanted, each.inputs) == (claim.wanted, claim.inputs):
                    return wanted.with_name(name)
            numbered = (Path(f"{wanted}-{number}") for number in itertools.count(2))
            for folder in itertools.chain([wanted], numbered):
                other = claims.get(folder.name)
                if other is None and not is_occupied(folder):
                    break
                if other is None or other.is_input_gone:
                    if is_run and (folder / RUN_MARKER).is_file():
                        return folder  # a run knows its inputs by content, and refuses others
                    if is_own(folder):
                        break
            stored = {name: asdict(each) for name, each in (claims | {folder.name: claim}).items()}
            write_atomically(path, json.dumps(stored, indent=1).encode())
    except OSError as error:
        raise cannot_write(wanted, error) from error
    return folder


def _lasting_name(path: Path) -> str:
    """One name for every spelling of a path. It stays when the working folder is moved whole."""
    real = Path(os.path.realpath(path))
    return str(real.relative_to(Path.cwd()) if real.is_relative_to(Path.cwd()) else real)


def _read_claims(path: Path) -> dict[str, _Claim]:
    """The claims by folder name, but for those whose folder was deleted or never made."""
    claims = {}
    with suppress(FileNotFoundError, ValueError):  # an unlisted folder's results are safe too
        claims = TypeAdapter(dict[str, _Claim]).validate_python(json.loads(path.read_bytes()))
    return {
        name: claim
        for name, claim in claims.items()
        if any(path.with_name(name).glob("*")) or claim.may_be_starting
    }
