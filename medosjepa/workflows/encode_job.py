"""`encode`'s pass over its parts: each is found finished, or else read, embedded and saved."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from medosjepa.archive.glance import warn_unless_plain
from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.inference.embedding_rows import NamedSamples
from medosjepa.inference.embeddings import Part, Rows
from medosjepa.inference.finished_parts import FinishedParts
from medosjepa.video.frames import Source, UnreadableSource


@dataclass
class EncodeJob:
    """No batch crosses from one part to the next, so a resumed run equals an unbroken one."""

    finished: FinishedParts
    to_rows: Callable[[NamedSamples], Iterator[Rows]]
    fps: float | None  # samples a second; None takes every frame
    size: int  # the side of the square to which frames are squeezed, in pixels
    skipped: dict[str, str]  # unreadable sources are added, with the reason
    observer: Observer

    def __post_init__(self) -> None:
        self.encoded = 0  # sources
        self.reused = 0
        self._pending = 0  # the sources that are to be read
        self._begun = 0
        self._frames = 0

    def run(self, plan: list[tuple[str, list[Source]]]) -> list[Part]:
        """The parts that have rows, in the order of `plan`. Having none is an error."""
        found = {key: self.finished.find(key) for key, _ in plan}
        self._pending = sum(len(sources) for key, sources in plan if not found[key])
        self._announce(plan)
        parts = []
        for key, sources in plan:
            if earlier := found[key]:
                parts.append(self._reuse(earlier, sources))
            elif part := self._encode(key, sources):
                parts.append(part)
        if not parts:
            name, reason = next(iter(self.skipped.items()))
            raise UnreadableSource(name, reason, "Give a video or picture that opens elsewhere.")
        self.observer.progress("Encoding", 1, 1, f"{self._frames} frames")
        return parts

    def _announce(self, plan: list[tuple[str, list[Source]]]) -> None:
        """Say what is kept, and what the earlier file will lose, while there is time to stop."""
        names = [source.name for _, sources in plan for source in sources]
        if done := len(names) - self._pending:
            self.observer.note(f"{done} of {len(names)} input(s) are encoded already.")
        present = {*names, *(key for key, _ in plan)}
        changed = [part for part in self.finished.earlier_parts if part.key not in present]
        if lost := [name for part in changed for name in part.sources if name not in present]:
            self.observer.note(
                f"The rows of {len(lost)} earlier input(s), such as {lost[0]}, are dropped, since "
                "they are not among this command's."
            )

    def _reuse(self, part: Part, sources: list[Source]) -> Part:
        """A finished part under its sources' present names, with its warnings given again."""
        names = [source.name for source in sources]
        warnings = [text.replace(part.sources[0], names[0]) for text in part.warnings]
        for warning in warnings:
            self.observer.warn(warning)
        self.reused += len(sources)
        return replace(part, sources=names, warnings=warnings)

    def _encode(self, key: str, sources: list[Source]) -> Part | None:
        """A new part, or None if none of its sources can be read to its end."""
        recorder = WarningRecorder(self.observer)
        counts = [0] * len(sources)
        row_shape = self.finished.save_rows(
            key, self.to_rows(self._samples(sources, counts, recorder))
        )
        if not any(counts):
            return None
        self.encoded += sum(map(bool, counts))
        names = [source.name for source in sources]
        part = Part(key, names, counts, row_shape, recorder.warnings)
        if all(counts):
            self.finished.keep(part)
        return part

    def _samples(
        self, sources: list[Source], counts: list[int], observer: Observer
    ) -> NamedSamples:
        """Frames squeezed to the model's size. `counts` gets each source's, or 0 if it fails."""
        for index, source in enumerate(sources):
            warn_unless_plain(source, observer.warn)
            try:
                expected = source.expected_frames() or math.inf
                for frame in source.sampled(self.fps, observer.warn):
                    yield source.name, (frame.number, frame.time, frame.pixels((self.size,) * 2))
                    counts[index] += 1
                    self._frames += 1
                    done = self._begun + min(frame.number / expected, 0.99)
                    observer.progress("Encoding", done, self._pending, f"{self._frames} frames")
            except UnreadableSource as error:
                self.skipped[source.name] = error.reason
                counts[index] = 0
            self._begun += 1
