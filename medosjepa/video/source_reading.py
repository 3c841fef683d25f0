"""Reading the sources of a long job, whose files may change or vanish while it runs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from medosjepa.video.fingerprint import file_state, fingerprint
from medosjepa.video.frames import Frame, Pixels, Source, UnreadableSource

Item = TypeVar("Item")


class SourceChanged(UnreadableSource):
    """The file changed while it was read, so what was read may be from either version."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.name, "it changed while the command ran", "Run it again.")


def fingerprints(sources: Iterable[Source]) -> set[str]:
    """The fingerprints of those sources that can be read."""
    found = set()
    for source in sources:
        with suppress(UnreadableSource):
            found.add(fingerprint(source))
    return found


@contextmanager
def unchanged(source: Source, expected: str) -> Iterator[None]:
    """Raise `SourceChanged` unless the source has the `expected` fingerprint throughout."""
    # A second fingerprint would miss two files that swap names, and then swap back.
    state = file_state(source)
    if fingerprint(source) != expected:
        raise SourceChanged(source)
    yield
    if file_state(source) != state:
        raise SourceChanged(source)


def confirmed(items: Iterator[Item], source: Source, expected: str) -> Iterator[Item]:
    """The `items` that are being read from a source, which must be `unchanged`.

    The last item is held back until that is confirmed, so a changed still yields nothing.
    """
    held: list[Item] = []
    with unchanged(source, expected):
        for item in items:
            yield from held
            held = [item]
    yield from held


def read_samples(
    source: Source,
    expected: str,
    fps: float | None,
    to_pixels: Callable[[Frame], Pixels],
    warn: Callable[[str], None],
) -> Iterator[tuple[int, float, Pixels]]:
    """The number, the seconds and the pixels of each sample, `confirmed`."""
    samples = ((frame.number, frame.time, to_pixels(frame)) for frame in source.sampled(fps, warn))
    return confirmed(samples, source, expected)
