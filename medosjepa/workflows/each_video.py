"""Running a command of one video on a folder of them, each into a folder of its own."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from medosjepa.archive.concealing import redaction_of
from medosjepa.core.errors import UserError
from medosjepa.core.json_values import json_value
from medosjepa.core.observer import Observer
from medosjepa.core.skipping import Skipped
from medosjepa.core.storage.files import file_hash, sole_writer
from medosjepa.core.storage.ledger import Ledger, Origin
from medosjepa.datasets.sources import find_sources, named_sources, require_rates, videos_outside
from medosjepa.video.fingerprint import fingerprint
from medosjepa.video.frames import Source
from medosjepa.video.viewing import Viewing


class Work(NamedTuple):
    """What is to be done for one video."""

    run: Callable[[], object]  # it gives the result
    inputs: Sequence[Path]  # the files that it reads, besides the video
    outputs: Sequence[Path]


def is_folder_of_videos(path: Path, out: Path | None, folder_fps: float | None) -> bool:
    """A folder that holds one video counts as that video, unless `out` is a folder too."""
    if not path.is_dir():
        return False
    sources = find_sources([path], folder_fps).footage
    if out and not out.suffix and [each.name for each in sources] != [str(path)]:
        return True
    return len(sources if not out or out.suffix else videos_outside(out, path, sources)) > 1


def require_bare_names(flags: Mapping[str, Path | None]) -> None:
    for flag, path in flags.items():
        if path and (path != Path(path.name) or path.name == ".."):
            raise UserError(
                f"For a folder of videos, {flag} must be a bare name, which goes into each one's "
                "folder."
            )


def each_video(
    root: Path,
    out: Path,
    folder_fps: float | None,
    viewing: Viewing,
    settings: object,
    work_of: Callable[[Path, Source], Work],
    observer: Observer,
) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
    """Do each video's work, unless its outputs are there and nothing that they depend on is new.

    Args:
        settings: The flags, and a hash of the model.
        work_of: It takes a video's name below `root`, and the video.

    Returns:
        Each result's JSON by that name, and the reason for each video that was skipped.
    """
    if out.suffix.lower() in (".csv", ".mp4") or out.is_file():
        raise UserError(f"{root} holds several videos, so --out must be a folder, not {out}.")
    found = named_sources([root], out, folder_fps, viewing)
    require_rates(found.untimed)
    skipped = Skipped(observer.warn, found.skipped)
    results = {}
    with sole_writer(out / "videos"):
        ledger = Ledger(out)
        for number, (name, source) in enumerate(found.videos.items(), 1):
            with skipped.if_it_fails(source.name):
                work = work_of(name, source)
                made_from = [settings, folder_fps, source.picture.key, redaction_of(source)]
                made_from += [*map(file_hash, work.inputs), *(path.name for path in work.outputs)]
                origin = Origin(os.path.realpath(source.name), fingerprint(source), str(made_from))
                record = out / name / ".medosjepa-result"
                is_done = ledger.has(record, origin) and all(map(Path.exists, work.outputs))
                news = "was done before" if is_done else "begins"
                observer.note(f"Video {number} of {len(found.videos)} {news}: {name}")
                if not is_done:
                    record.unlink(missing_ok=True)
                    ledger.write(record, json.dumps(json_value(work.run())).encode(), origin)
                results[name.as_posix()] = json.loads(record.read_bytes())
    if not results:
        raise UserError(f"No video in {root} could be used. The warnings give the reasons.")
    return results, skipped.reasons
