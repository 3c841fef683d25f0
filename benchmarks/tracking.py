"""`track` beside chained DIS-fine and OpenCV's Lucas-Kanade, from each clip's first marks.

The peers go from frame to frame at 360 px high, and call every point visible. Scores are means over
the four clips, and over the two on which none of the tracker's settings was chosen.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch
from flow import dis
from measuring import Silent, data_folder, report
from real_motion import REAL_HEIGHT, means

import medosjepa
from medosjepa.compute.ops import sample_at
from medosjepa.tracking.marks import read_marks
from medosjepa.tracking.scores import TruthScorer
from medosjepa.tracking.tracker import Positions
from medosjepa.video.frames import Pixels
from medosjepa.video.reader import VideoFile

Step = Callable[[Pixels, Pixels, np.ndarray], np.ndarray]  # moves (N, 2) points between two frames


def dis_step(first: Pixels, second: Pixels, places: np.ndarray) -> np.ndarray:
    positions = torch.from_numpy(places.T)[None, :, None]
    return places + sample_at(dis(0)(first, second), positions)[0, :, 0].T.numpy()


def lucas_kanade_step(first: Pixels, second: Pixels, places: np.ndarray) -> np.ndarray:
    grey = [cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) for pixels in (first, second)]
    return cv2.calcOpticalFlowPyrLK(*grey, places.astype(np.float32), None)[0]


def chained(step: Step, video: Path) -> dict[str, float]:
    """The scores of following each point from frame to frame, and calling it always visible."""
    source = VideoFile(video)
    size = next(source.frames(print)).size
    small = round(size[0] * REAL_HEIGHT / size[1]), REAL_HEIGHT
    scale = np.divide(small, size)
    truth = read_marks(video.with_suffix(".csv"), size, 0)
    starts = truth.first()
    scorer = TruthScorer(starts, truth, size, print)
    places = np.full((len(starts.names), 2), np.nan)
    before = None
    for frame in source.frames(print):
        pixels = frame.pixels(small)
        if (started := np.isfinite(places[:, 0])).any():
            places[started] = step(before, pixels, places[started])
        new = (starts.in_frame(frame.number) + 0.5) * scale - 0.5
        places = np.where(np.isfinite(new), new, places)
        scorer.add(frame.number, Positions((places + 0.5) / scale - 0.5, np.zeros(len(places))))
        before = pixels
    return scorer.percents()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="starter")
    parser.add_argument("--only", nargs="+", metavar="METHOD")
    options = parser.parse_args()

    def ours(video: Path) -> dict[str, float]:
        with tempfile.TemporaryDirectory() as scratch:
            files = {"truth": video.with_suffix(".csv"), "out": Path(scratch, "tracks.csv")}
            return medosjepa.track(video, model=options.model, observer=Silent(), **files).metrics

    methods = {
        "track": ours,
        "DIS-fine": lambda video: chained(dis_step, video),
        "Lucas-Kanade": lambda video: chained(lucas_kanade_step, video),
        "hold-still": lambda video: chained(lambda *arguments: arguments[2], video),
    }
    for name in options.only or methods:
        clips = {
            path.stem: methods[name](path) for path in sorted(data_folder().glob("tracks/*.mp4"))
        }
        figures: dict[str, float] = {}
        for score in next(iter(clips.values())):
            figures |= means(score, [(clip, scores[score]) for clip, scores in clips.items()])
        report(
            name, figures | {clip: round(s["position_accuracy"], 1) for clip, s in clips.items()}
        )


if __name__ == "__main__":
    main()
