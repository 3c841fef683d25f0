"""Our flow beside OpenCV's and zero flow, on the same pairs in one run."""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import get_args

import cv2
import numpy as np
import torch
from measuring import FLOW_SETS, data_folder, report, run_command
from torch import Tensor

import medosjepa
from medosjepa.config import PretrainConfig, Quality
from medosjepa.data.frames import Pixels, resize_pixels
from medosjepa.data.layered_scenes import ScenePairs, scene_pairs
from medosjepa.data.pictures import read_picture
from medosjepa.data.randomness import Dice
from medosjepa.data.sampling import TextureSampler
from medosjepa.data.tensors import to_pixels, to_tensor
from medosjepa.io.flow_files import read_flow
from medosjepa.io.flow_pictures import write_picture
from medosjepa.losses import masked_mean
from medosjepa.metrics import end_point_error
from medosjepa.ops import lands_inside, length, warp

Method = Callable[[Pixels, Pixels], Tensor]  # gives (1, 2, H, W)
Pair = tuple[Pixels, Pixels]
CPU, TIMED_SIZE = torch.device("cpu"), (854, 480)
REAL_VIDEOS, REAL_PAIRS_EACH, REAL_HEIGHT = ("autolaparo_*", "endo*"), 2, 360
GENERATED_PAIRS = 48


def as_maps(flow: np.ndarray) -> Tensor:
    return torch.from_numpy(flow).permute(2, 0, 1)[None]


def on_grey(calculate: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Method:
    return lambda *pair: as_maps(calculate(*(cv2.cvtColor(p, cv2.COLOR_RGB2GRAY) for p in pair)))


def dis(finest_scale: int | None) -> Method:
    def calculate(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        # A new one for each pair: it changes its own settings to suit a small picture.
        solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
        if finest_scale is not None:
            solver.setFinestScale(finest_scale)
        return solver.calc(first, second, None)

    return on_grey(calculate)


def methods(model: str) -> dict[str, Method]:
    network = medosjepa.load(model)

    def ours(quality: Quality, part: str = "final") -> Method:
        return lambda *pair: getattr(
            network.estimate_flow(*to_tensor(pair, CPU).split(1), quality), part
        )

    return {
        **{quality: ours(quality) for quality in get_args(Quality)},
        "patch-grid": ours("fast", "patch_grid"),
        "zero": lambda first, _: torch.zeros(1, 2, *first.shape[:2]),
        "Farneback": on_grey(
            lambda *pair: cv2.calcOpticalFlowFarneback(*pair, None, 0.5, 4, 15, 3, 5, 1.2, 0)
        ),
        "DIS-medium": dis(None),
        "DIS-fine": dis(0),
    }


def known_error(method: Method, pattern: str) -> float:
    errors = []
    for folder in sorted((data_folder() / "flow").glob(pattern)):
        (truth_file,) = [*folder.glob("*.flo"), *folder.glob("flow_gt.png")]
        pair = [read_picture(path) for path in sorted(folder.glob("*.png")) if path != truth_file]
        truth = as_maps(read_flow(truth_file))
        errors.append(end_point_error(method(*pair), truth, truth.isfinite().all(1, keepdim=True)))
    return round(float(np.mean(errors)), 3)


def generated_pairs() -> ScenePairs:
    """The set that designs are chosen on. Training never sees its textures."""
    sheets = TextureSampler(PretrainConfig()).held_out(GENERATED_PAIRS).frames[:, 0] / 255
    orders = (sheets.roll(shift, 0) for shift in itertools.count())
    return scene_pairs(Dice(CPU, 0, 0, 1), lambda: next(orders), GENERATED_PAIRS, 224, 0.15)


def generated_error(method: Method, scenes: ScenePairs) -> float:
    flows = torch.cat(list(map(method, to_pixels(scenes.first), to_pixels(scenes.second))))
    return round(end_point_error(flows, scenes.flow, lands_inside(scenes.flow)), 3)


def real_pairs() -> Iterator[Pair]:
    for pattern in REAL_VIDEOS:
        for path in sorted((data_folder() / "videos").glob(pattern)):
            with medosjepa.open_video(path) as video:
                height, width = video[0].shape[:2]
                size = round(width * REAL_HEIGHT / height), REAL_HEIGHT
                for index in np.linspace(0, len(video) - 2, REAL_PAIRS_EACH).astype(int):
                    yield resize_pixels(video[index], size), resize_pixels(video[index + 1], size)


def real_errors(method: Method, pairs: list[Pair]) -> dict[str, float]:
    """Real frames have no truth. Read the two together: zero flow is perfectly consistent."""
    rows = []
    for pair in pairs:
        forward, backward = method(*pair), method(*reversed(pair))
        first, second = to_tensor(pair, CPU).split(1)
        differences = 255 * (first - warp(second, forward)).abs().mean(1, keepdim=True)
        gaps, inside = length(forward + warp(backward, forward)), lands_inside(forward)
        rows.append([masked_mean(errors, inside).item() for errors in (differences, gaps)])
    photometric, forward_backward = np.mean(rows, 0).round(3).tolist()
    return {"photometric": photometric, "forward_backward": forward_backward}


def seconds(method: Method, pair: Pair) -> float:
    first, second = (resize_pixels(picture, TIMED_SIZE) for picture in pair)
    times = []
    for _ in range(3):
        started = time.perf_counter()
        method(first, second)
        times.append(time.perf_counter() - started)
    return round(float(np.median(times)), 3)


def full_hd_memory(model: str, pair: Pair) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{name}.png") for name in ("a", "b", "flow")]
        for path, picture in zip(paths, pair, strict=False):
            write_picture(path, resize_pixels(picture, (1920, 1080)))
        return run_command("flow", *paths[:2], "--out", paths[2], "--model", model)["peak_gb"]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="starter")
    parser.add_argument("--only", nargs="+", metavar="METHOD", help="Such as standard DIS-fine.")
    options, pairs, scenes = parser.parse_args(), list(real_pairs()), generated_pairs()
    sets = FLOW_SETS | {"kitti": "kitti"}
    for name, method in methods(options.model).items():
        if options.only and name not in options.only:
            continue
        figures = {label: known_error(method, pattern) for label, pattern in sets.items()}
        figures["generated"] = generated_error(method, scenes)
        report(name, figures | real_errors(method, pairs) | {"seconds": seconds(method, pairs[0])})
    if not options.only:
        report("1920x1080", {"peak_gb": full_hd_memory(options.model, pairs[0])})


if __name__ == "__main__":
    main()
