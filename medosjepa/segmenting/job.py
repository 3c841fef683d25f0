"""`segment`'s work: the masks of pictures and videos, and what is then made from those."""

import hashlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np

from medosjepa.core.errors import DiskFault, UserError
from medosjepa.core.observer import WarningRecorder
from medosjepa.core.storage.outputs import check_outputs
from medosjepa.core.text import printable
from medosjepa.evaluation.scoring import Scores
from medosjepa.reporting.mask_overlays import MaskPainter
from medosjepa.segmenter.masks import Still, steady_masks
from medosjepa.segmenter.model import Segmenter
from medosjepa.segmenting.annotations import ANNOTATION_FORMATS
from medosjepa.segmenting.inputs import Concealers, Item, Picture, Video
from medosjepa.core.storage.ledger import Kept, Ledger, Origin
from medosjepa.segmenting.mask_store import PART_FRAMES, MaskStore
from medosjepa.segmenting.picking import most_worth_labelling
from medosjepa.video.drawings import DRAWING, is_drawn
from medosjepa.video.frames import Frame, Pixels, resize_pixels
from medosjepa.video.images import ImageSequence, write_image
from medosjepa.video.source_reading import SourceChanged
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
    masks: np.ndarray | None = field(default=None, repr=False)  # of arrays


class SegmentJob:
    """Writes one model's results into the folder `out`, which the caller has locked.

    A fault in one input adds that to `skipped`, and the others go on.
    """

    def __init__(
        self,
        segmenter: Segmenter,
        model_hash: str,
        out: Path,
        masks_folder: str,
        observer: WarningRecorder,
    ) -> None:
        self._segmenter = segmenter
        self._out = out
        self._observer = observer
        self._ledger = Ledger(out)
        self._concealers = Concealers(observer.note)
        self.store = MaskStore(out / masks_folder, self._ledger, segmenter.classes, model_hash)
        self.skipped: dict[str, str] = {}

    def skip(self, name: str, reason: str) -> None:
        self.skipped[name] = reason
        self._observer.warn(printable(f"Skipped {name}: {reason.rstrip('.')}."))

    def check_folder(self, items: Sequence[Item], format: str, batch: str | None) -> None:
        """Refuse a folder that holds people's labels, or frames that they may be labelling.

        Args:
            batch: If frames are to be written for labelling, all that chooses them.
        """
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
        if format in ANNOTATION_FORMATS:
            self._ledger.has(self._out / ANNOTATION_FORMATS[format].file)
        self.store.write_class_names()

    def segment(self, items: Sequence[Item]) -> list[tuple[Item, Segmented]]:
        """Write the masks that are not there yet. Returns the items that have theirs, in order."""
        done = dict(self._segment_pictures([each for each in items if isinstance(each, Picture)]))
        videos = [each for each in items if isinstance(each, Video)]
        for number, video in enumerate(videos, 1):
            with self._skipping(video):
                done[video.name] = self._segment_video(
                    video, f"Segmenting {number} of {len(videos)}"
                )
        if not done:
            raise UserError("Every input was skipped. The warnings give each one's reason.")
        for item in items:
            is_new = item.name in done and not done[item.name].cached
            if is_new and is_drawn(self._overlay_path(item)):  # it shows the earlier masks
                self._overlay_path(item).unlink()
        return [(item, done[item.name]) for item in items if item.name in done]

    def _segment_pictures(self, pictures: Sequence[Picture]) -> Iterator[tuple[Path, Segmented]]:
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
                    yield Still(frame.pixels(self._segmenter.size[::-1]), frame.size)

        def result(picture: Picture, cached: bool) -> tuple[Path, Segmented]:
            return picture.name, Segmented(picture.label, self.store.path_of(picture), 1, cached)

        for mask in steady_masks(self._segmenter, stills()):
            picture, origin = waiting.popleft()
            with self._skipping(picture):
                self.store.write_picture(picture, origin, mask)
                yield result(picture, cached=False)
        yield from (result(picture, cached=True) for picture in cached)

    def _segment_video(self, video: Video, task: str) -> Segmented:
        origin = video.origin()
        had_masks = any(self.store.path_of(video).glob("*.zip"))
        sizes = self.store.finished_parts(video, origin)
        if had_masks and not sizes:
            self._observer.note(f"Replacing the masks of {video.label} from another model or rate.")
        cached = bool(sizes) and sizes[-1] < PART_FRAMES
        frames = itertools.islice(self._shown_progress(video, task), sum(sizes), None)
        while not sizes or sizes[-1] == PART_FRAMES:
            # Each part begins afresh, so that a resumed command writes what an unbroken one would.
            masks = self._masks(itertools.islice(frames, PART_FRAMES))
            sizes.append(
                self.store.write_part(video, origin, len(sizes), _confirmed(masks, video, origin))
            )
        return Segmented(video.label, self.store.path_of(video), sum(sizes), cached)

    def _masks(self, frames: Iterable[Frame]) -> Iterator[tuple[int, float, np.ndarray]]:
        waiting: deque[tuple[int, float]] = deque()  # without the pixels, which may be large

        def stills() -> Iterator[Still]:
            for frame in frames:
                waiting.append((frame.number, frame.time))
                yield Still(frame.pixels(self._segmenter.size[::-1]), frame.size, frame.time)

        return ((*waiting.popleft(), mask) for mask in steady_masks(self._segmenter, stills()))

    def _shown_progress(self, item: Item, task: str) -> Iterator[Frame]:
        total = item.source.expected_frames()
        for frame in item.frames(self._observer.warn):
            if isinstance(item, Video):
                self._observer.progress(task, frame.number, total, f"frame {frame.number}")
            yield frame

    def _masked_frames(self, item: Item, task: str) -> Iterator[tuple[Frame, np.ndarray]]:
        return zip(self._shown_progress(item, task), self.store.read(item), strict=False)

    def draw_overlay(self, item: Item) -> Path | None:
        """Draw an item's masks over it, from their files. None if that fails."""
        painter = MaskPainter(self._segmenter.classes.names)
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

    def write_annotations(self, items: Sequence[Item], format: str) -> Path:
        """Write the tool's file, and in images/ the frames that it names."""

        def annotated() -> Iterator[tuple[Path, np.ndarray]]:
            for item in items:
                with self._skipping(item):
                    for frame, mask in self._masked_frames(item, "Writing frames"):
                        if self._copy_frame(item, frame):
                            yield item.picture_name(frame), mask

        name, write = ANNOTATION_FORMATS[format]
        path = self._out / name
        with self._ledger.writing(path) as partial, partial.open("w", encoding="utf-8") as file:
            write(file, annotated(), self._segmenter.classes)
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

    def pick(self, items: Sequence[Item], count: int) -> list[Item]:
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
                            yield resize_pixels(pixels, self._segmenter.size[::-1])

        chosen = [
            candidates[index] for index in most_worth_labelling(self._segmenter, frames(), count)
        ]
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
        try:
            yield
        except DiskFault:  # every other input would meet it too
            raise
        except UserError as error:
            self.skip(item.label, getattr(error, "reason", str(error)))
            with suppress(OSError):
                self.store.path_of(item).rmdir()  # a video's folder, if it is empty


def _confirmed(
    masks: Iterator[tuple[int, float, np.ndarray]], video: Video, origin: Origin
) -> Iterator[tuple[int, float, np.ndarray]]:
    """The masks, unless the video has changed by the last of them."""
    yield from masks
    if video.origin() != origin:
        raise SourceChanged(video.source)
