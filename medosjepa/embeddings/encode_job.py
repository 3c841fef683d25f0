"""`encode`'s work: each part is reused, or else read, embedded and saved. Then all are joined."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from medosjepa.core.observer import Observer, WarningRecorder
from medosjepa.core.storage.disk import check_free_space
from medosjepa.embeddings.embedding_rows import NamedSamples
from medosjepa.embeddings.encode_earlier import in_earlier_order, parts_out_of_reach
from medosjepa.embeddings.encode_inputs import Inputs, PlannedPart, plan_parts
from medosjepa.embeddings.finished_parts import FinishedParts, finished_parts, saved_bytes
from medosjepa.embeddings.store import Part, Record, Rows, mapped_rows
from medosjepa.features.extraction import expected_samples
from medosjepa.video.frames import Frame, UnreadableSource
from medosjepa.video.source_reading import SourceChanged, read_samples

_LARGE_BYTES = 500_000_000  # a larger file of dense features is announced before it is written
_ROWS_VERSION = 1  # it is in every part's key. Raise it when the same input would give other rows


@dataclass(frozen=True)
class EncodeResult:
    out: Path
    features: str  # cls, patch-mean, patches, salience or fused
    rows: int
    width: int  # the embedding's dimension; 1 for salience
    grid: list[int] | None  # for patches and salience, the rows and columns of patches: [h, w]
    skipped: dict[str, str]  # the reason, by source name
    warnings: list[str]
    embedding: np.ndarray = field(repr=False)  # (rows, width), (rows, h, w, width) or (rows, h, w)
    source: np.ndarray = field(repr=False)  # (rows,), the name of each row's source
    frame: np.ndarray = field(repr=False)  # (rows,), frame numbers
    time: np.ndarray = field(repr=False)  # (rows,), seconds
    duplicates: dict[str, str]  # for each video that is left out, the one that it repeats
    encoded: int  # the sources that this call encoded
    reused: int  # those whose rows an earlier call had made


@dataclass
class EncodeJob:
    """No batch crosses from one part to the next, so a resumed run equals an unbroken one."""

    to_rows: Callable[[NamedSamples], Iterator[Rows]]
    size: int  # the side of the square to which frames are resized, in pixels
    fps: float | None  # samples a second; None takes every frame
    out: Path
    observer: WarningRecorder
    in_rgb: bool = False  # whether frames are resized after their conversion to RGB
    tells_stills_apart: bool = True  # not if the model sees appearance relative to the video so far

    def __post_init__(self) -> None:
        self._encoded: set[str] = set()  # the keys of the parts that this job has made
        self._skipped: dict[str, str] = {}  # the reason, by source name
        self._is_plan_outdated = False  # whether a source has changed since it was planned
        self._pending = 0  # the sources that are to be read
        self._begun = 0
        self._frames = 0

    def run(
        self, record: Record, paths: list[Path], found: Inputs, find: Callable[[], Inputs]
    ) -> EncodeResult:
        """Write the file.

        Args:
            record: How the rows are made. Its parts and settings are filled in here.
            paths: The inputs as the user named them.
            found: The sources under `paths`.
            find: Finds them again, if one changes while it is read.
        """
        observer = self.observer
        features = record.features
        rate = self.fps and float(self.fps)  # 1 and 1.0 must give one key
        settings = f"{_ROWS_VERSION} {record.model_hash} {features} {rate}"
        plan = plan_parts(found, settings, observer)
        if features in ("patches", "salience"):
            self._check_size(plan)
        with finished_parts(self.out, observer.note) as finished:
            parts = self._all_parts(plan, finished, paths, settings)
            if self._is_plan_outdated:  # only once: a video that is being recorded keeps changing
                found = find()
                plan = plan_parts(found, settings, observer)
                parts = self._all_parts(plan, finished, paths, settings)
            skipped = found.skipped | self._skipped
            if not parts:
                name, reason = next(iter(skipped.items()))
                raise UnreadableSource(
                    name, reason, "Give a video or picture that opens elsewhere."
                )
            finished.join(replace(record, parts=parts, settings=settings))
        arrays = mapped_rows(self.out)
        stills = sum(part.counts.count(1) for part in parts)
        if stills and not self.tells_stills_apart:
            observer.warn(
                f"{stills} input(s) are a single picture, and all such get the same fused "
                "features: this model sees appearance relative to the video so far. Use cls, or "
                "fine-tune again into a new folder."
            )
        for name, reason in skipped.items():
            observer.warn(f"Skipped {name}: {reason}.")
        rows, *grid, width = arrays.embedding.shape + ((1,) if features == "salience" else ())
        return EncodeResult(
            self.out,
            features,
            rows,
            width,
            grid or None,
            skipped,
            observer.warnings,
            *arrays,
            duplicates=found.duplicates,
            encoded=_count_sources(part for part in parts if part.key in self._encoded),
            reused=_count_sources(part for part in parts if part.key not in self._encoded),
        )

    def _check_size(self, plan: list[PlannedPart]) -> None:
        """State the size of a large file, and refuse one that the disk cannot hold."""
        rows = 0
        for source in (source for planned in plan for source in planned.sources):
            with suppress(UnreadableSource):  # it is reported when its turn comes
                rows += expected_samples(source, self.fps)
        blank = np.zeros((self.size, self.size, 3), np.uint8)
        row = next(self.to_rows(iter([("", (0, 0.0, blank))]))).embedding[0]
        total = rows * row.nbytes
        what = f"About {rows:,} frames of {' x '.join(map(str, row.shape))} values"
        needed = 2 * total - saved_bytes(self.out)  # the parts are saved, and then joined
        remedy = "Lower --fps, or choose another disk with --out."
        check_free_space(self.out.absolute().parent, needed, f"{what}, written twice,", remedy)
        if total > _LARGE_BYTES:
            self.observer.note(
                f"{what} will take {total / 1e9:,.1f} GB, and twice that while they are written. "
                "--fps takes fewer."
            )

    def _all_parts(
        self, plan: list[PlannedPart], finished: FinishedParts, paths: list[Path], settings: str
    ) -> list[Part]:
        """Encode what is not finished. Returns the parts that have rows, in the file's order."""
        kept = parts_out_of_reach(finished, plan, paths, settings, self.observer)
        kept_names = {part.sources[0] for part in kept}  # some of a kept folder's frames may remain
        plan = [each for each in plan if each.sources[0].name not in kept_names]
        self._skipped = {}
        self._is_plan_outdated = False
        found = {each.key: finished.find(each.key) for each in plan}
        self._begun = 0
        self._pending = sum(len(each.sources) for each in plan if not found[each.key])
        total = sum(len(each.sources) for each in plan)
        if done := total - self._pending:
            self.observer.note(f"{done} of {total} input(s) are encoded already.")
        parts = []
        for planned in plan:
            if earlier := found[planned.key]:
                parts.append(self._reuse(earlier, planned))
            elif part := self._encode(planned, finished):
                parts.append(part)
        self.observer.progress("Encoding", 1, 1, f"{self._frames} frames")
        return in_earlier_order(parts, kept, finished.earlier_sources)

    def _reuse(self, part: Part, planned: PlannedPart) -> Part:
        """A finished part under its sources' present names, with its warnings given again."""
        names = [source.name for source in planned.sources]
        warnings = [text.replace(part.sources[0], names[0]) for text in part.warnings]
        for warning in warnings:
            self.observer.warn(warning)
        return replace(part, sources=names, warnings=warnings, fingerprints=planned.fingerprints)

    def _encode(self, planned: PlannedPart, finished: FinishedParts) -> Part | None:
        """A new part, or None if none of its sources can be read to its end."""
        recorder = WarningRecorder(self.observer)
        counts = [0] * len(planned.sources)
        samples = self._samples(planned, counts, recorder)
        row_shape = finished.save_rows(planned.key, self.to_rows(samples))
        if not any(counts):
            return None
        self._encoded.add(planned.key)
        names = [source.name for source in planned.sources]
        part = Part(planned.key, names, counts, row_shape, recorder.warnings, planned.fingerprints)
        if all(counts):
            finished.keep(part)
        return part

    def _samples(self, planned: PlannedPart, counts: list[int], observer: Observer) -> NamedSamples:
        """Frames squeezed to the model's size. `counts` gets each source's, or 0 if it fails."""
        resize = partial(Frame.model_input, side=self.size, in_rgb=self.in_rgb)
        for index, source in enumerate(planned.sources):
            try:
                expected = source.expected_frames() or math.inf
                fingerprint = planned.fingerprints[index]
                for sample in read_samples(source, fingerprint, self.fps, resize, observer.warn):
                    yield source.name, sample
                    counts[index] += 1
                    self._frames += 1
                    done = self._begun + min(sample[0] / expected, 0.99)
                    observer.progress("Encoding", done, self._pending, f"{self._frames} frames")
            except UnreadableSource as error:
                self._skipped[source.name] = error.reason
                self._is_plan_outdated |= isinstance(error, SourceChanged)
                counts[index] = 0
            self._begun += 1


def _count_sources(parts: Iterable[Part]) -> int:
    return sum(len(part.counts) - part.counts.count(0) for part in parts)
