"""`instruments` and `segment --from` on real data. usage: instruments.py CHECK RUN

tips    Tips against the boxes of CholecT50. VID70 and VID74 chose the settings.
speeds  Each JIGSAWS tool's path in each second, from tracks.csv at 10 fps, correlated with the
        robot's own. RUN must be pretrained on these videos. C002, D004 and F001 chose the settings.
        The baseline is the mean DIS flow of that half of the picture, over the same seconds.
carry   A true mask of Endoscapes carried to that patient's next labelled frame, 30 s or more later,
        as the mean IoU of the six classes. Patients up to 120 chose the settings. RUN is any model.
"""

import csv
import itertools
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from measuring import Silent, data_folder, report

import medosjepa
from medosjepa.video.images import read_image
from medosjepa.video.reader import VideoFile

FPS = 10
# Of a tool's position in the kinematics. JIGSAWS's "left" tool is on the right of the picture.
COLUMNS = {"right": slice(38, 41), "left": slice(57, 60)}
ROBOT_RATE = 30


def tips(model: str, out: Path) -> None:
    root = data_folder() / "cholect50"
    for name, numbers in (("held out", (68, 73, 75)), ("chose the settings", (70, 74))):
        videos = [root / "videos" / f"VID{number}" for number in numbers]
        options = {"out": out / name, "overlay": False, "observer": Silent()}
        result = medosjepa.instruments(videos, model=model, truth=root, **options)
        report(name, result.metrics | result.baselines)


def half_flows(video: Path) -> dict[str, np.ndarray]:
    """The sum, in each second, of the mean length of the flow in each half of the picture."""
    dis = cv2.DISOpticalFlow.create(cv2.DISOpticalFlow_PRESET_MEDIUM)
    frames = VideoFile(video).sampled(FPS, print)
    greys = ((int(f.time), cv2.cvtColor(f.pixels((320, 240)), cv2.COLOR_RGB2GRAY)) for f in frames)
    rows = []
    for (second, first), (_, later) in itertools.pairwise(greys):
        lengths = np.linalg.norm(dis.calc(first, later, None), axis=2)
        rows.append((second, lengths[:, :160].mean(), lengths[:, 160:].mean()))
    seconds, left, right = np.transpose(rows)
    return {
        "left": np.bincount(seconds.astype(int), left),
        "right": np.bincount(seconds.astype(int), right),
    }


def tip_speeds(result: object, hand: str, seconds: int) -> np.ndarray:
    """Pixels a frame in each second, or NaN if the hand was seen in under half of it."""
    own = {row["instrument"] for row in result.instruments if row["hand"] == hand}
    with result.videos[0].tracks.open(encoding="utf-8-sig") as file:
        names = ("instrument", "time", "tip_x", "tip_y")
        rows = np.array([[row[name] for name in names] for row in csv.DictReader(file)], float)
    speeds, counts = np.full(seconds, np.nan), np.full(seconds, FPS / 2 - 1)
    for instrument in own:
        track = rows[rows[:, 0] == instrument]
        steps = np.diff(track, axis=0)
        follows = steps[:, 1] < 1.5 / FPS
        second = track[:-1, 1][follows].astype(int)
        count = np.bincount(second, minlength=seconds)[:seconds]
        path = np.bincount(second, np.hypot(*steps[follows, 2:].T), seconds)[:seconds]
        speeds = np.where(count > counts, path / count.clip(1), speeds)
        counts = np.maximum(count, counts)
    return speeds


def speeds(model: str, out: Path) -> None:
    root = data_folder() / "jigsaws" / "Knot_Tying"
    groups: dict[str, list] = {"held out": [], "chose the settings": []}
    for path in sorted(root.glob("kinematics/AllGestures/*.txt")):
        video = min(root.glob(f"video/{path.stem}*"))
        options = {"out": out / path.stem, "overlay": False, "observer": Silent()}
        result = medosjepa.instruments(video, model=model, fps=FPS, **options)
        robot, flows = np.loadtxt(path)[:: ROBOT_RATE // FPS], half_flows(video)
        for hand, columns in COLUMNS.items():
            steps = np.linalg.norm(np.diff(robot[:, columns], axis=0), axis=1)
            truth = steps[: len(steps) // FPS * FPS].reshape(-1, FPS).sum(1)
            ours = tip_speeds(result, hand, len(truth))
            seen = np.isfinite(ours)
            found = (ours[seen], flows[hand][: len(truth)][seen])
            row = [*np.corrcoef([truth[seen], *found])[0, 1:], seen.mean()]
            is_seen = path.stem[-4:] in ("C002", "D004", "F001")
            groups["chose the settings" if is_seen else "held out"].append(row)
    for name, rows in groups.items():
        figures = [*np.mean(rows, 0), np.min(rows, 0)[0]]
        keys = ("correlation", "half_flow", "seconds_seen", "least_correlation")
        report(name, dict(zip(keys, np.round(figures, 3).tolist(), strict=True)))


def carry(model: str, _: Path) -> None:
    root = data_folder() / "endoscapes"
    names = sorted(tuple(map(int, path.stem.split("_"))) for path in root.glob("masks/*.png"))
    counts = {"carried": np.zeros((7, 256)), "left in place": np.zeros((7, 256))}
    for pair in itertools.pairwise(names):
        stems = [f"{patient}_{frame}" for patient, frame in pair]
        first, truth = (cv2.imread(str(root / "masks" / f"{stem}.png"), 0) for stem in stems)
        if not 120 < pair[0][0] == pair[1][0] or not np.ptp(first):
            continue
        frames = [read_image(next(root.glob(f"images/{stem}.*"))) for stem in stems]
        carried = medosjepa.segment(frames, from_mask=first, model=model, observer=Silent())
        for name, mask in zip(counts, (carried.masks[1], first), strict=True):
            np.add.at(counts[name], (truth[truth < 7], mask[truth < 7]), 1)
    for name, each in counts.items():
        ious = 100 * each.diagonal() / (each.sum(1) + each.sum(0)[:7] - each.diagonal())
        report(name, {"miou": round(ious[1:].mean(), 1), "classes": ious.round(1).tolist()})


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        {"tips": tips, "speeds": speeds, "carry": carry}[sys.argv[1]](sys.argv[2], Path(scratch))
