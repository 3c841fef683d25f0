"""`encode`'s inputs: finding them, leaving out duplicates, and dividing them into parts."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path

from medosjepa.core.errors import UserError
from medosjepa.core.observer import Observer
from medosjepa.datasets.sources import assumed_rate, find_sources, require_rates
from medosjepa.embeddings.store import part_key
from medosjepa.video.discovery import DRAWN, natural_order
from medosjepa.video.drawings import is_drawn
from medosjepa.video.fingerprint import fingerprint
from medosjepa.video.frames import Source, UnreadableSource
from medosjepa.video.images import ImageSequence
from medosjepa.video.viewing import Viewing

_STILLS_IN_A_PART = 256


@dataclass
class Inputs:
    sources: list[Source] = field(default_factory=list)  # videos, frame folders and still images
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by source name
    duplicates: dict[str, str] = field(default_factory=dict)  # the source that each one repeats


@dataclass(frozen=True)
class PlannedPart:
    key: str
    sources: list[Source]  # one video, or a run of still images
    fingerprints: list[str]  # of each, when the plan was made


def find_inputs(
    paths: list[Path],
    folder_fps: float | None,
    viewing: Viewing,
    needs_rates: bool,
    observer: Observer,
) -> Inputs:
    """The sources, in the order of `paths`.

    Args:
        needs_rates: Whether the frame rate decides which rows there are, or what they hold.
    """
    inputs = Inputs()
    for path in paths:
        if len(paths) > 1 and is_drawn(path):
            inputs.skipped[str(path)] = DRAWN
            continue
        contents = find_sources([path], folder_fps, viewing)
        if contents.prepared:
            raise UserError(f"{path} holds cropped training copies. Encode the source videos.")
        if not (contents.footage or contents.stills or contents.skipped):
            raise UserError(f"No video or picture was found in {path}. Check the path.")
        # Pictures that have masks are a segmentation set, whose times mean nothing.
        require_rates(
            [
                each
                for each in contents.untimed
                if needs_rates or each.name not in contents.segmented
            ]
        )
        if contents.untimed:
            observer.warn(assumed_rate(contents.untimed))
        sources = contents.footage + contents.stills
        inputs.sources += sorted(sources, key=lambda source: natural_order(source.name))
        inputs.skipped |= contents.skipped
    return inputs


def plan_parts(inputs: Inputs, settings: str, observer: Observer) -> list[PlannedPart]:
    """The parts, in order. It fills `inputs.duplicates`, and adds to `inputs.skipped`.

    Args:
        settings: All that a row depends on, but for its source.
    """
    hashed = []
    fingerprints = {}
    for number, source in enumerate(inputs.sources):
        observer.progress("Looking", number, len(inputs.sources), f"{number} files")
        try:
            rate = source.fps if isinstance(source, ImageSequence) else None
            fingerprints[source.name] = fingerprint(source)
            hashed.append((source, f"{fingerprints[source.name]} {rate}{source.picture.key}"))
        except UnreadableSource as error:
            inputs.skipped[source.name] = error.reason
    parts = []
    for are_stills, run in itertools.groupby(_unique(hashed, inputs), lambda x: _is_still(x[0])):
        while group := list(itertools.islice(run, _STILLS_IN_A_PART if are_stills else 1)):
            sources, contents = zip(*group, strict=True)
            expected = [fingerprints[source.name] for source in sources]
            parts.append(PlannedPart(part_key(settings, contents), list(sources), expected))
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
