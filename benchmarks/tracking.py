"""`track` beside chained DIS-fine and OpenCV's trackers, from each point's first mark.

The peers go from frame to frame at 360 px high, and call every point visible. The box trackers
follow a square of 48 px around each point, and CSRT and KCF need opencv-contrib. The tracker's
settings were chosen on endovis15_1, surgpt_1 and the generated clips of seeds 0 to 3.

`lost_but_visible` is the percent called visible, of the estimates over 16 px off at 256 x 256.

Of the estimates that are over 16 px off, `standard` calls 4.8% and 0% visible on the other two
clips, and 20% and 10% on the generated ones.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from flow import dis
from generated_tracks import FPS, generated_clip
from measuring import Silent, data_folder, report
from real_motion import REAL_HEIGHT

import medosjepa
from medosjepa.compute.ops import sample_at
from medosjepa.tracking.marks import read_marks
from medosjepa.tracking.scores import SIDE, THRESHOLDS, TrackScores
from medosjepa.video.reader import VideoFile

BOX = 48


class Clip(NamedTuple):
    frames: np.ndarray  # (T, H, W, 3)
    fps: float
    truth: dict[int, np.ndarray]  # (N, 2) in each marked frame; NaN is hidden

    def starts(self) -> np.ndarray:
        """Each point's first frame, x and y."""
        numbers, places = np.array(list(self.truth)), np.stack(list(self.truth.values()))
        first = np.isfinite(places[..., 0]).argmax(0)
        return np.column_stack([numbers[first], places[first, range(len(first))]])


Tracks = tuple[np.ndarray, np.ndarray]  # places (T, N, 2), and whether they are called visible


def real_clip(video: Path) -> Clip:
    source = VideoFile(video)
    size = next(source.frames(print)).size
    small = round(size[0] * REAL_HEIGHT / size[1]), REAL_HEIGHT
    marks = read_marks(video.with_suffix(".csv"), size, 0)
    truth = {n: (marks.in_frame(n) + 0.5) * small / size - 0.5 for n in marks.marked_frames}
    frames = np.stack([frame.pixels(small) for frame in source.frames(print)])
    return Clip(frames, source.frame_rate(), truth)


def clips(seeds: list[int]) -> Iterator[tuple[str, Clip]]:
    for video in sorted(data_folder().glob("tracks/*.mp4")):
        yield video.stem, real_clip(video)
    for seed in seeds:
        frames, places, _ = map(np.stack, zip(*generated_clip(seed, data_folder()), strict=True))
        places = places[:, np.isfinite(places[..., 0]).any(0)]
        yield f"generated_{seed}", Clip(frames, FPS, dict(enumerate(places)))


def dis_step(first: np.ndarray, second: np.ndarray, places: np.ndarray) -> np.ndarray:
    positions = torch.from_numpy(places.T).float()[None, :, None]
    return places + sample_at(dis(0)(first, second), positions)[0, :, 0].T.numpy()


def lucas_kanade_step(first: np.ndarray, second: np.ndarray, places: np.ndarray) -> np.ndarray:
    grey = [cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) for pixels in (first, second)]
    return cv2.calcOpticalFlowPyrLK(*grey, places.astype(np.float32), None)[0]


def chained(step: Callable[..., np.ndarray], clip: Clip) -> Tracks:
    starts = clip.starts()
    places = np.repeat(starts[None, :, 1:], len(clip.frames), 0)
    for number in range(1, len(places)):
        if (started := starts[:, 0] < number).any():
            pair = clip.frames[number - 1 : number + 1]
            places[number, started] = step(*pair, places[number - 1, started])
    return places, np.ones(places.shape[:2], bool)


def boxed(kind: str, clip: Clip) -> Tracks:
    starts = clip.starts()
    places = np.repeat(starts[None, :, 1:], len(clip.frames), 0)
    for point, (first, *place) in enumerate(starts):
        corner = (np.array(place) - BOX / 2).clip(0, np.array(clip.frames.shape[2:0:-1]) - BOX - 1)
        offset = (place - corner.astype(int)) / BOX
        tracker = getattr(cv2, f"Tracker{kind}_create")()
        tracker.init(clip.frames[int(first)], (*map(int, corner), BOX, BOX))
        for number in range(int(first) + 1, len(places)):
            is_found, box = tracker.update(clip.frames[number])
            place = box[:2] + offset * box[2:] if is_found else place
            places[number, point] = place
    return places, np.ones(places.shape[:2], bool)


def scores(clip: Clip, places: np.ndarray, visible: np.ndarray) -> dict[str, float]:
    size = clip.frames.shape[2:0:-1]
    counts = TrackScores(size)
    lost = []
    for number, truth in clip.truth.items():
        own = clip.starts()[:, 0] < number
        counts.add(truth[own], places[number, own], visible[number, own])
        errors = np.linalg.norm((places[number] - truth) * SIDE / size, axis=1)
        lost += visible[number, own & (errors > THRESHOLDS[-1])].tolist()
    return counts.percents() | {"lost": len(lost), "lost_but_visible": 100 * np.mean(lost or 0)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="starter")
    parser.add_argument("--only", nargs="+", default=["standard", "DIS-fine", "Lucas-Kanade"])
    parser.add_argument("--seeds", nargs="*", type=int, default=[4, 5], help="of generated clips")
    options = parser.parse_args()

    def ours(quality: str, clip: Clip) -> Tracks:
        how = {"model": options.model, "quality": quality, "observer": Silent()}
        result = medosjepa.track(clip.frames, points=clip.starts(), fps=clip.fps, **how)
        return result.places, result.confidences >= 0.5

    methods = {
        **{quality: partial(ours, quality) for quality in ("fast", "standard", "best")},
        **{kind: partial(boxed, kind) for kind in ("CSRT", "KCF", "MIL")},
        "DIS-fine": partial(chained, dis_step),
        "Lucas-Kanade": partial(chained, lucas_kanade_step),
    }
    for name, clip in clips(options.seeds):
        for method in options.only:
            started = time.perf_counter()
            tracks = methods[method](clip)
            speed = {"frames_a_second": len(clip.frames) / (time.perf_counter() - started)}
            figures = scores(clip, *tracks) | speed
            report(f"{name} {method}", {key: round(float(v), 1) for key, v in figures.items()})


if __name__ == "__main__":
    main()
