"""Reading the sources of a long job, whose files may change or vanish while it runs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from medosjepa.video.fingerprint import file_state, fingerprint
from medosjepa.video.frames import Source, UnreadableSource


class SourceChanged(UnreadableSource):
    """A name has come to stand for another recording, so what was read may be of either."""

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
