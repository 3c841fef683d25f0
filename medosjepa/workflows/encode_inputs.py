"""`encode`'s inputs: finding them, leaving out duplicates, and dividing them into parts."""

import hashlib
import itertools
from dataclasses import dataclass, field
from pathlib import Path

from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer
from medosjepa.video.discovery import DRAWN, discover, natural_order
from medosjepa.video.drawings import is_drawn
from medosjepa.video.fingerprint import fingerprint
from medosjepa.video.frames import Source, UnreadableSource
from medosjepa.video.images import ImageSequence

_STILLS_IN_A_PART = 256


@dataclass
class Inputs:
    sources: list[Source] = field(default_factory=list)  # videos, frame folders and still images
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by source name
    duplicates: dict[str, str] = field(default_factory=dict)  # the source that each one repeats


def find_inputs(paths: list[Path], folder_fps: float) -> Inputs:
    """The sources, in the order of `paths`."""
    inputs = Inputs()
    for path in paths:
        if len(paths) > 1 and is_drawn(path):
            inputs.skipped[str(path)] = DRAWN
            continue
        contents = discover([path], folder_fps)
        if contents.prepared:
            raise UserError(f"{path} holds cropped training copies. Encode the source videos.")
        if not (contents.footage or contents.stills or contents.skipped):
            raise UserError(f"No video or picture was found in {path}. Check the path.")
        sources = contents.footage + contents.stills
        inputs.sources += sorted(sources, key=lambda source: natural_order(source.name))
        inputs.skipped |= contents.skipped
    return inputs


def plan_parts(inputs: Inputs, settings: str, observer: Observer) -> list[tuple[str, list[Source]]]:
    """Each part's key and sources, in order. It fills `inputs.duplicates`, and adds to `skipped`.

    Args:
        settings: All that a row depends on, but for its source.
    """
    hashed = []
    for number, source in enumerate(inputs.sources):
        observer.progress("Looking", number, len(inputs.sources), f"{number} files")
        try:
            rate = source.fps if isinstance(source, ImageSequence) else None
            hashed.append((source, f"{fingerprint(source)} {rate}"))
        except UnreadableSource as error:
            inputs.skipped[source.name] = error.reason
    groups: list[list[tuple[Source, str]]] = []
    for are_stills, run in itertools.groupby(_unique(hashed, inputs), lambda x: _is_still(x[0])):
        while group := list(itertools.islice(run, _STILLS_IN_A_PART if are_stills else 1)):
            groups.append(group)
    parts = []
    for group in groups:
        sources, hashes = zip(*group, strict=True)
        key = hashlib.sha256(f"{settings} {hashes}".encode()).hexdigest()[:24]
        parts.append((key, list(sources)))
    return parts


def _is_still(source: Source) -> bool:
    return isinstance(source, ImageSequence) and len(source.files) == 1


def _unique(hashed: list[tuple[Source, str]], inputs: Inputs) -> list[tuple[Source, str]]:
    """The sources without repeated videos. Every still keeps its row, as programs count on that."""
    originals: dict[str, Source] = {}
    # A file comes before a link to it.
    for source, content in sorted(hashed, key=lambda pair: Path(pair[0].name).is_symlink()):
        originals.setdefault(content, source)
    unique = []
    for source, content in hashed:
        if _is_still(source) or originals[content] is source:
            unique.append((source, content))
        elif originals[content].name != source.name:
            inputs.duplicates[source.name] = originals[content].name
    return unique
