"""`flow` along a video: a drawing, a table of its motion and, on request, every pair's flow."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.indices import evenly_spaced
from medosjepa.core.observer import Observer
from medosjepa.core.settings.config import Quality
from medosjepa.core.storage.csv_files import csv_file
from medosjepa.core.storage.disk import check_free_space
from medosjepa.core.storage.outputs import csv_guard
from medosjepa.mcjepa.flow.own_motion import motion_summary
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.motion.colour_wheel import colour_scale, flow_colours
from medosjepa.motion.files import write_flow
from medosjepa.motion.video_flow import Conceal, FlowFrame
from medosjepa.video.decoding.random_access import Video
from medosjepa.video.frames import (
    Pixels,
    Source,
    UnreadableSource,
    resize_pixels,
    warn_of_other_size,
)
from medosjepa.video.images import ImageSequence
from medosjepa.video.reader import VideoFile
from medosjepa.video.tensors import to_array
from medosjepa.video.writer import write_drawn_video

MOTION_CSV = csv_guard("frame,time,seconds,camera_dx,.*", "motion")
_SCALE_SAMPLES = 8  # frame pairs from which a video's colour scale is chosen
_BYTES_PER_PIXEL = 8  # of a saved flow; KITTI's PNG takes less
_LARGE_BYTES = 10**9  # from which the size of the saved flows is announced


@dataclass
class VideoFlow:
    """One pass over a video or a frame folder, from each sampled frame to the next."""

    source: Source
    fps: float | None  # samples a second; None takes every frame
    model: MCJEPA
    quality: Quality
    observer: Observer

    def __post_init__(self) -> None:
        warn = self.observer.warn
        frames = warn_of_other_size(self.source.sampled(self.fps, warn), warn)
        head = list(itertools.islice(frames, 2))
        if len(head) < 2:
            sampling = f" at --fps {self.fps:g}" if self.fps else ""
            raise UserError(f"{self.source.name} has one frame{sampling}. Flow needs two.")
        self._frames = itertools.chain(head, frames)
        self.size = head[0].size
        rate = self.source.frame_rate()
        if self.fps and self.fps > 1.01 * rate:
            problem = f"{self.source.name} has only {rate:g} frame(s) a second, and all are used."
            is_folder = isinstance(self.source, ImageSequence)
            warn(f"{problem} Check --folder-fps." if is_folder else problem)
        self._stride = max(rate / (self.fps or rate), 1)  # frames from one sample to the next
        expected = self.source.expected_frames()
        self._expected_pairs = max(int((expected - 1) / self._stride), 1) if expected else None
        self.pairs = 0
        self.colour_scale = 1.0  # pixels

    def write(
        self, drawing: Path, table: Path, flows: Path | None, save_as: str, conceal: Conceal
    ) -> None:
        """Write the drawing, its table of motion and, into the folder `flows`, each flow."""
        if flows:
            self._check_space(flows)
        self.colour_scale = self._common_colour_scale()
        frames = self._side_by_side(table, flows, save_as, conceal)
        write_drawn_video(drawing, frames, self.source.frame_rate() / self._stride)

    def _side_by_side(
        self, table: Path, folder: Path | None, save_as: str, conceal: Conceal
    ) -> Iterator[tuple[float, Pixels]]:
        """Each frame beside its flow, with its time. The numbers are written on the way."""

        def loaded() -> Iterator[tuple[int, float, Pixels, FlowFrame]]:
            for frame in self._frames:
                pixels = frame.pixels(self.size)
                yield frame.number, frame.time, pixels, FlowFrame.of(self.model, pixels)

        with csv_file(table, "ascii") as add_rows:  # it holds only numbers
            for before, (next_number, next_time, _, second) in itertools.pairwise(loaded()):
                number, time, pixels, first = before
                flow = first.flow_to(second, self.quality)
                seconds = next_time - time
                clock: dict[str, Iterable] = {
                    "frame": [number],
                    "time": [round(time, 3)],
                    "seconds": [round(seconds, 4)],
                }
                summary = motion_summary(first.image, flow, seconds)
                add_rows(clock | {name: each.cpu().numpy() for name, each in summary.items()})
                field = to_array(flow)[0]
                if folder:
                    write_flow(folder / f"{number:06d}.{save_as}", field)
                colours = conceal(flow_colours(field, self.colour_scale), time, number)
                colours = conceal(colours, next_time, next_number)  # flow shows both frames' shapes
                yield time, np.hstack([conceal(pixels, time, number), colours])
                self.pairs += 1
                total = self._expected_pairs and max(self._expected_pairs, self.pairs)
                self.observer.progress("Flow", self.pairs, total, f"{self.pairs} pairs")

    def _check_space(self, folder: Path) -> None:
        needed = (self._expected_pairs or 0) * self.size[0] * self.size[1] * _BYTES_PER_PIXEL
        check_free_space(folder, needed, "The flows", "Give a lower --fps.")
        if needed > _LARGE_BYTES:
            self.observer.note(f"The flows take up to {needed / 1e9:.1f} GB. Give --fps for fewer.")

    def _common_colour_scale(self) -> float:
        """One colour scale for the whole video, in pixels. One for each frame would flicker."""
        source = self.source
        with ExitStack() as stack:
            video = stack.enter_context(Video(source)) if isinstance(source, VideoFile) else None
            count = len(source.files if video is None else video)
            gap = min(round(self._stride), count - 1)

            def frame_at(index: int) -> FlowFrame:
                if video is not None:
                    return FlowFrame.of(self.model, resize_pixels(video[index], self.size))
                assert isinstance(source, ImageSequence)
                return FlowFrame.of(self.model, source.frame(index).pixels(self.size))

            scales = []
            for index in evenly_spaced(count - gap, _SCALE_SAMPLES):
                with suppress(UnreadableSource):  # a pair with a damaged frame is skipped
                    flow = frame_at(index).flow_to(frame_at(index + gap), "fast")
                    scales.append(colour_scale(to_array(flow)[0]))
        return float(np.percentile(scales or [1], 80))
