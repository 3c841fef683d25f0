"""`segment`'s work: the masks of pictures and videos, and what is then made from those."""

import hashlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import cv2
import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.model_card import MaskClasses
from medosjepa.core.observer import WarningRecorder
from medosjepa.core.skipping import Skipped
from medosjepa.core.storage.csv_files import csv_bytes
from medosjepa.core.storage.ledger import Kept, Ledger, Origin
from medosjepa.core.storage.outputs import check_outputs
from medosjepa.evaluation.scoring import Scores
from medosjepa.reporting.mask_overlays import MaskPainter
from medosjepa.segmenter.masks import Still, steady_masks
from medosjepa.segmenter.model import Segmenter
from medosjepa.segmenting.annotations import ANNOTATION_FORMATS
from medosjepa.segmenting.both_ways import Lost
from medosjepa.segmenting.inputs import Concealers, Item, Picture, Video
from medosjepa.segmenting.mask_store import PART_FRAMES, Masked, MaskStore
from medosjepa.segmenting.picking import most_worth_labelling
from medosjepa.video.drawings import DRAWING, is_drawn
from medosjepa.video.frames import Frame, Pixels, resize_pixels
from medosjepa.video.images import ImageSequence, expected_end, write_image
from medosjepa.video.source_reading import confirmed
from medosjepa.video.writer import write_drawn_video

_CANDIDATES_A_PICK = 40  # frames that `--pick` looks at, for each that it chooses
_MIN_CANDIDATES = 1000
_BATCH_FILE = ".medosjepa-batch"


@dataclass(frozen=True)
class Segmented:
    """One picture's or video's files."""

    source: str
    masks: Path  # a picture's PNG, or the folder of a video's zip files
    frames: int
    cached: bool  # whether an earlier command had done it
    overlay: Path | None = None


@dataclass(frozen=True)
class SegmentResult:
    out: Path | None  # None for arrays
    classes: dict[str, int]  # each one's value in a mask
    frames: int
    inputs: list[Segmented] = field(default_factory=list)
    annotations: Path | None = None  # COCO's or CVAT's file
    metrics: Scores = field(default_factory=dict)  # against `--truth`
    baselines: dict[str, Scores] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by source name
    warnings: list[str] = field(default_factory=list)
    lost: list[Lost] = field(default_factory=list)  # where `--from` did not find what was drawn
    masks: np.ndarray | None = field(default=None, repr=False)  # of arrays


def array_result(
    masks: Iterable[np.ndarray], frames: np.ndarray, classes: MaskClasses
) -> SegmentResult:
    """The result for frames in memory, (H, W, 3) or (N, H, W, 3), from their class indices."""
    values = np.array(classes.values, np.uint8)
    stacked = np.stack([values[mask] for mask in masks])
    return SegmentResult(
        None, _by_name(classes), len(stacked), masks=stacked.reshape(frames.shape[:-1])
    )


def _by_name(classes: MaskClasses) -> dict[str, int]:
    return dict(zip(classes.names, classes.values, strict=True))


class SegmentJob:
    """Writes one model's results into the folder `out`, which the caller has locked.

    A fault in one input adds that to `skipped`, and the others go on.
    """

    def __init__(
        self,
        classes: MaskClasses,
        model_hash: str,
        out: Path,
        format: str,
        picks: int | None,
        observer: WarningRecorder,
    ) -> None:
        self._classes = classes
        self._out = out
        self._format = format
        self._observer = observer
        self._ledger = Ledger(out)
        self._concealers = Concealers(observer.note)
        # Beside a tool's file, which people correct, a folder masks/ would pass for the labels.
        masks_folder = ".masks" if format != "png" else "masks" if picks else ""
        self._batch: list[object] = [model_hash, format, picks] if masks_folder else []
        self.store = MaskStore(out / masks_folder, self._ledger, classes, model_hash)
        self.skipped = Skipped(observer.warn)

    def check_folder(self, items: Sequence[Item], fps: float | None) -> None:
        """Refuse a folder that holds people's labels, or frames that they may be labelling."""
        # If frames are to be written for labelling, this is all that chooses them.
        batch = self._batch and [*self._batch, fps, [each.name.as_posix() for each in items]]
        if self._ledger.is_new:
            for picture in (each for each in items if isinstance(each, Picture)):
                self._ledger.has(self.store.path_of(picture))
        marker = self._out / _BATCH_FILE
        if batch or marker.exists():
            try:
                content = hashlib.sha256(ascii(batch).encode()).hexdigest().encode()
                self._ledger.write_once(marker, content, "")
            except Kept:
                raise UserError(
                    f"{self._out} holds frames to label, from other inputs, flags or another "
                    "model. Give each batch an --out of its own."
                ) from None
        if self._format in ANNOTATION_FORMATS:
            self._ledger.has(self._out / ANNOTATION_FORMATS[self._format].file)
        self.store.write_class_names()

    def segment(self, segmenter: Segmenter, items: Sequence[Item]) -> list[tuple[Item, Segmented]]:
        """Write the masks that are not there yet. Returns the items that have theirs, in order."""
        pictures = [each for each in items if isinstance(each, Picture)]
        done = dict(self._segment_pictures(segmenter, pictures))
        videos = [each for each in items if isinstance(each, Video)]
        for number, video in enumerate(videos, 1):
            with self._skipping(video):
                done[video.name] = self._segment_video(
                    segmenter, video, f"Segmenting {number} of {len(videos)}"
                )
        if not done:
            raise UserError("Every input was skipped. The warnings give each one's reason.")
        return [(item, done[item.name]) for item in items if item.name in done]

    def carry(self, video: Video, masks: Iterator[Masked]) -> Segmented:
        """Write all of a video's masks anew."""
        origin = video.origin()
        self._ledger.has(self._lost_path(video), origin)
        self.store.finished_parts(video, origin)
        sizes: list[int] = []
        while not sizes or sizes[-1] == PART_FRAMES:
            part = confirmed(itertools.islice(masks, PART_FRAMES), video.source, origin.content)
            sizes.append(self.store.write_part(video, origin, len(sizes), part))
        return Segmented(video.label, self.store.path_of(video), sum(sizes), cached=False)

    def write_lost(self, video: Video, lost: Sequence[Lost]) -> None:
        columns: dict[str, list] = {
            "class": [each.name for each in lost],
            "first_frame": [each.first_frame for each in lost],
            "last_frame": [each.last_frame for each in lost],
            "start": [round(each.start, 3) for each in lost],
            "end": [round(each.end, 3) for each in lost],
        }
        self._ledger.write(self._lost_path(video), csv_bytes(columns), video.origin())

    def _lost_path(self, video: Video) -> Path:
        return self.store.path_of(video) / "lost.csv"

    def finish(self, done: Sequence[tuple[Item, Segmented]], overlay: bool) -> SegmentResult:
        """Write what is made from the masks."""
        results = []
        for item, each in done:
            if not each.cached and is_drawn(self._overlay_path(item)):  # it shows earlier masks
                self._overlay_path(item).unlink()
        for item, each in done:
            results.append(replace(each, overlay=self._draw_overlay(item)) if overlay else each)
        items = [item for item, _ in done]
        return SegmentResult(
            self._out,
            _by_name(self._classes),
            sum(each.frames for each in results),
            results,
            self._write_annotations(items) if self._format != "png" else None,
            skipped=self.skipped.reasons,
            warnings=self._observer.warnings,
        )

    def _segment_pictures(
        self, segmenter: Segmenter, pictures: Sequence[Picture]
    ) -> Iterator[tuple[Path, Segmented]]:
        waiting: deque[tuple[Picture, Origin]] = deque()
        cached = []

        def stills() -> Iterator[Still]:
            for number, picture in enumerate(pictures):
                self._observer.progress("Segmenting", number, len(pictures), f"{number} pictures")
                with self._skipping(picture):
                    origin = picture.origin()
                    if self.store.has_picture(picture, origin):
                        cached.append(picture)
                        continue
                    (frame,) = picture.frames(self._observer.warn)
                    waiting.append((picture, origin))
                    yield Still(frame.pixels(segmenter.size[::-1]), frame.size)

        def result(picture: Picture, cached: bool) -> tuple[Path, Segmented]:
            return picture.name, Segmented(picture.label, self.store.path_of(picture), 1, cached)

        for mask in steady_masks(segmenter, stills()):
            picture, origin = waiting.popleft()
            with self._skipping(picture):
                self.store.write_picture(picture, origin, mask)
                yield result(picture, cached=False)
        yield from (result(picture, cached=True) for picture in cached)

    def _segment_video(self, segmenter: Segmenter, video: Video, task: str) -> Segmented:
        origin = video.origin()
        had_masks = any(self.store.path_of(video).glob("*.zip"))
        sizes = self.store.finished_parts(video, origin)
        if had_masks and not sizes:
            self._observer.note(f"Replacing the masks of {video.label} from another model or rate.")
        cached = bool(sizes) and sizes[-1] < PART_FRAMES
        frames = itertools.islice(self._shown_progress(video, task), sum(sizes), None)
        while not sizes or sizes[-1] == PART_FRAMES:
            # Each part begins afresh, so that a resumed command writes what an unbroken one would.
            masks = masks_of_frames(segmenter, itertools.islice(frames, PART_FRAMES))
            masks = confirmed(masks, video.source, origin.content)
            sizes.append(self.store.write_part(video, origin, len(sizes), masks))
        return Segmented(video.label, self.store.path_of(video), sum(sizes), cached)

    def _shown_progress(self, item: Item, task: str) -> Iterator[Frame]:
        total = expected_end(item.source)
        for frame in item.frames(self._observer.warn):
            if isinstance(item, Video):
                self._observer.progress(task, frame.number, total, f"frame {frame.number}")
            yield frame

    def _masked_frames(self, item: Item, task: str) -> Iterator[tuple[Frame, np.ndarray]]:
        return zip(self._shown_progress(item, task), self.store.read(item), strict=False)

    def _draw_overlay(self, item: Item) -> Path | None:
        """Draw an item's masks over it, from their files. None if that fails."""
        painter = MaskPainter(self._classes.names)
        path = self._overlay_path(item)

        def drawn() -> Iterator[tuple[float, Pixels]]:
            conceal = self._concealers.of(item)
            size = None
            for frame, mask in self._masked_frames(item, "Drawing"):
                size = size or frame.size
                overlay = painter.overlay(frame.pixels(size), mask)
                yield frame.time, conceal(overlay, frame.time, frame.number)

        with self._skipping(item):
            check_outputs([path], [], lambda _: None, DRAWING)
            if isinstance(item, Video):
                rate = item.source.frame_rate()
                write_drawn_video(path, drawn(), min(item.fps or rate, rate))
            else:
                write_image(path, next(drawn())[1], drawn=True)
            return path
        return None

    def _overlay_path(self, item: Item) -> Path:
        return self._out / "overlays" / f"{item.name}.{'mp4' if isinstance(item, Video) else 'jpg'}"

    def _write_annotations(self, items: Sequence[Item]) -> Path:
        """Write the tool's file, and in images/ the frames that it names."""

        def annotated() -> Iterator[tuple[Path, np.ndarray]]:
            for item in items:
                with self._skipping(item):
                    for frame, mask in self._masked_frames(item, "Writing frames"):
                        if self._copy_frame(item, frame):
                            yield item.picture_name(frame), mask

        name, write = ANNOTATION_FORMATS[self._format]
        path = self._out / name
        with self._ledger.writing(path) as partial, partial.open("w", encoding="utf-8") as file:
            write(file, annotated(), self._classes)
        return path

    def _copy_frame(self, item: Item, frame: Frame) -> Path | None:
        """Write a frame into images/, upright and without what is hidden. None if all of it is."""
        path = self._out / "images" / item.picture_name(frame)
        if isinstance(item, Picture) and item.file == path:  # `pick` has put it there
            return path
        pixels = self._concealers.of(item)(frame.pixels(None), frame.time, frame.number)
        if not pixels.any():
            return None
        encoded = cv2.imencode(path.suffix.lower(), cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1]
        self._ledger.write_once(path, encoded.tobytes(), "shows another frame")
        return path

    def pick(self, segmenter: Segmenter, items: Sequence[Item], count: int) -> list[Item]:
        """Copy the frames that are most worth labelling into images/, and return those copies."""
        candidates: list[tuple[Item, int]] = []
        # The inputs share the candidates alike, since another patient adds more than another frame.
        quota = max(_MIN_CANDIDATES, _CANDIDATES_A_PICK * count) / len(items)
        items = [each for n, each in enumerate(items) if int((n + 1) * quota) > int(n * quota)]

        def frames() -> Iterator[Pixels]:
            for number, item in enumerate(items):
                self._observer.progress("Looking", number, len(items), f"{len(candidates)} frames")
                with self._skipping(item):
                    item = item.sparser(max(quota, 1)) if isinstance(item, Video) else item
                    for frame in item.frames(self._observer.warn):
                        pixels = self._concealers.of(item)(
                            frame.pixels(None), frame.time, frame.number
                        )
                        if pixels.any():
                            candidates.append((item, frame.number))
                            yield resize_pixels(pixels, segmenter.size[::-1])

        chosen = [candidates[index] for index in most_worth_labelling(segmenter, frames(), count)]
        if len(chosen) < count:
            self._observer.warn(f"The input has only {len(chosen)} different frame(s) to pick.")
        copies: list[Item] = []
        for item, own in itertools.groupby(chosen, lambda pair: pair[0]):
            numbers = [number for _, number in own]
            wanted = (each for each in item.frames(self._observer.warn) if each.number in numbers)
            for frame in itertools.islice(wanted, len(numbers)):
                if path := self._copy_frame(item, frame):
                    source = ImageSequence(str(path), [path], [0], 1.0)
                    copies.append(Picture(item.picture_name(frame).with_suffix(""), source, 0))
        return copies

    @contextmanager
    def _skipping(self, item: Item) -> Iterator[None]:
        with self.skipped.if_it_fails(item.label):
            yield
        if item.label in self.skipped.reasons:
            with suppress(OSError):
                self.store.path_of(item).rmdir()  # a video's folder, if it is empty


def masks_of_frames(segmenter: Segmenter, frames: Iterable[Frame]) -> Iterator[Masked]:
    waiting: deque[tuple[int, float]] = deque()  # without the pixels, which may be large

    def stills() -> Iterator[Still]:
        for frame in frames:
            waiting.append((frame.number, frame.time))
            yield Still(frame.pixels(segmenter.size[::-1]), frame.size, frame.time)

    return ((*waiting.popleft(), mask) for mask in steady_masks(segmenter, stills()))
