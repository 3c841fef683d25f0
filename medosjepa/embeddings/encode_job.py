"""`encode`'s pass over its parts: each is found finished, or else read, embedded and saved."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.embeddings.embedding_rows import NamedSamples
from medosjepa.embeddings.encode_inputs import PlannedPart
from medosjepa.embeddings.finished_parts import FinishedParts
from medosjepa.embeddings.store import Part, Rows
from medosjepa.video.frames import Frame, Pixels, UnreadableSource
from medosjepa.video.source_reading import SourceChanged, read_samples


@dataclass
class EncodeJob:
    """No batch crosses from one part to the next, so a resumed run equals an unbroken one."""

    finished: FinishedParts
    to_rows: Callable[[NamedSamples], Iterator[Rows]]
    fps: float | None  # samples a second; None takes every frame
    to_pixels: Callable[[Frame], Pixels]  # squeezes a frame to the model's square
    observer: Observer

    def __post_init__(self) -> None:
        self.encoded: set[str] = set()  # the keys of the parts that this job has made
        self.skipped: dict[str, str] = {}  # the reason, by source name
        self.is_plan_outdated = False  # whether a source has changed since it was planned
        self._pending = 0  # the sources that are to be read
        self._begun = 0
        self._frames = 0

    def run(self, plan: list[PlannedPart]) -> list[Part]:
        """The parts that have rows, in the order of `plan`."""
        self.skipped = {}
        self.is_plan_outdated = False
        found = {each.key: self.finished.find(each.key) for each in plan}
        self._begun = 0
        self._pending = sum(len(each.sources) for each in plan if not found[each.key])
        total = sum(len(each.sources) for each in plan)
        if done := total - self._pending:
            self.observer.note(f"{done} of {total} input(s) are encoded already.")
        parts = []
        for planned in plan:
            if earlier := found[planned.key]:
                parts.append(self._reuse(earlier, planned))
            elif part := self._encode(planned):
                parts.append(part)
        self.observer.progress("Encoding", 1, 1, f"{self._frames} frames")
        return parts

    def _reuse(self, part: Part, planned: PlannedPart) -> Part:
        """A finished part under its sources' present names, with its warnings given again."""
        names = [source.name for source in planned.sources]
        warnings = [text.replace(part.sources[0], names[0]) for text in part.warnings]
        for warning in warnings:
            self.observer.warn(warning)
        return replace(part, sources=names, warnings=warnings, fingerprints=planned.fingerprints)

    def _encode(self, planned: PlannedPart) -> Part | None:
        """A new part, or None if none of its sources can be read to its end."""
        recorder = WarningRecorder(self.observer)
        counts = [0] * len(planned.sources)
        samples = self._samples(planned, counts, recorder)
        row_shape = self.finished.save_rows(planned.key, self.to_rows(samples))
        if not any(counts):
            return None
        self.encoded.add(planned.key)
        names = [source.name for source in planned.sources]
        part = Part(planned.key, names, counts, row_shape, recorder.warnings, planned.fingerprints)
        if all(counts):
            self.finished.keep(part)
        return part

    def _samples(self, planned: PlannedPart, counts: list[int], observer: Observer) -> NamedSamples:
        """Frames squeezed to the model's size. `counts` gets each source's, or 0 if it fails."""
        for index, source in enumerate(planned.sources):
            try:
                expected = source.expected_frames() or math.inf
                fingerprint = planned.fingerprints[index]
                for sample in read_samples(
                    source, fingerprint, self.fps, self.to_pixels, observer.warn
                ):
                    yield source.name, sample
                    counts[index] += 1
                    self._frames += 1
                    done = self._begun + min(sample[0] / expected, 0.99)
                    observer.progress("Encoding", done, self._pending, f"{self._frames} frames")
            except UnreadableSource as error:
                self.skipped[source.name] = error.reason
                self.is_plan_outdated |= isinstance(error, SourceChanged)
                counts[index] = 0
            self._begun += 1
