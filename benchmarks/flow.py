"""Our flow beside an untrained network's, OpenCV's and zero flow, on the same pairs in one run.

An error is the end-point error in pixels where the truth is known, as the mean of the pairs' means.
A pair's folder has two PNG files, in order by name, and a .flo file. `near` and `far` have 16 pairs
each at 224 px: a frame that is deformed by a known field, under a shaft that moves by itself. `far`
adds a camera jump of up to 32 px. KITTI has one pair, and Middlebury four. OpenCV gets grey images.
`round` has 64 such pairs of other patients' frames, in a round view with black corners.
RAFT-small is torchvision's, at 12 iterations.
"""

import argparse
import copy
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np
import torch
from measuring import FLOW_SETS, Silent, data_folder, report, run_command
from real_motion import REAL_HEIGHT, Method, jump_scores, point_scores
from torch import Tensor
from torchvision.models.optical_flow import raft_small

import medosjepa
from medosjepa.compute.augment import Frames
from medosjepa.compute.ops import in_bounds_mask, magnitude, masked_mean, pixel_grid, warp
from medosjepa.compute.rng import BatchRNG
from medosjepa.core.settings.config import QUALITIES, Quality
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.motion.files import read_flow
from medosjepa.motion.metrics import end_point_error
from medosjepa.pretraining.data.sampler import TextureSampler
from medosjepa.synthetic.layered_pairs import scene_pairs
from medosjepa.synthetic.warped_pairs import KnownPairs, known_pairs
from medosjepa.video.frames import Pixels, resize_pixels
from medosjepa.video.images import read_image, write_image
from medosjepa.video.tensors import to_pixels, to_tensor
from medosjepa.workflows.flow_model import open_flow_model

Pair = tuple[Pixels, Pixels]
CPU = torch.device("cpu")
SCORES = ("real-motion", "errors", "speed")
TIMED_SIZE = (854, 480)
REAL_VIDEOS = ("autolaparo_*", "endo*")
REAL_PAIRS_EACH = 2
GENERATED_PAIRS = 48


def as_maps(flow: np.ndarray) -> Tensor:
    return torch.from_numpy(flow).permute(2, 0, 1)[None]


def on_grey(calculate: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Method:
    return lambda *pair: as_maps(calculate(*(cv2.cvtColor(p, cv2.COLOR_RGB2GRAY) for p in pair)))


def dis(finest_scale: int | None) -> Method:
    def calculate(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        # A new one for each pair: it changes its own settings to suit a small image.
        solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
        if finest_scale is not None:
            solver.setFinestScale(finest_scale)
        return solver.calc(first, second, None)

    return on_grey(calculate)


def methods(model: str) -> dict[str, Method]:
    network = open_flow_model(model, CPU, Silent())
    torch.manual_seed(0)
    untrained = medosjepa.MCJEPA(network.config.model_copy(update={"flow_width": 64})).eval()
    new_heads = copy.deepcopy(untrained)
    new_heads.encoder = network.encoder

    def ours(quality: Quality, of: medosjepa.MCJEPA = network) -> Method:
        return lambda *pair: of.flow(*to_tensor(pair, CPU).split(1), quality)

    return {
        **{quality: ours(quality) for quality in QUALITIES},
        "patch-grid": lambda *pair: (
            network.estimate_flow(*to_tensor(pair, CPU).split(1)).patch_grid
        ),
        "untrained-heads": ours("standard", of=new_heads),
        "untrained": ours("standard", of=untrained),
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
        pair = [read_image(path) for path in sorted(folder.glob("*.png")) if path != truth_file]
        truth = as_maps(read_flow(truth_file))
        errors.append(end_point_error(method(*pair), truth, truth.isfinite().all(1, keepdim=True)))
    return round(float(np.mean(errors)), 3)


def generated_pairs() -> KnownPairs:
    """The validation set for design choices. Training never sees its textures."""
    textures = TextureSampler(PretrainConfig()).held_out(GENERATED_PAIRS).frames[:, 0] / 255
    orders = (textures.roll(shift, 0) for shift in itertools.count())
    return scene_pairs(
        BatchRNG(CPU, 0, 0, 1), lambda: next(orders), GENERATED_PAIRS, 224, 0.15, 0.5
    )


def round_view_pairs() -> KnownPairs:
    generator = np.random.default_rng(0)
    paths = generator.choice(sorted(data_folder().glob("endoscapes/images/*.jpg")), 64, False)
    frames = to_tensor([resize_pixels(read_image(path), (224, 224)) for path in paths], CPU)
    radii = torch.tensor(generator.uniform(112, 150, (64, 1, 1, 1))).float()
    frames = frames * (magnitude(pixel_grid(224, 224, CPU) - 112) < radii)
    frames = torch.nn.functional.pad(frames, [24] * 4, mode="reflect")
    below, above = (Frames(each, torch.ones_like(each[:, :1])) for each in (frames, frames.flip(0)))
    return known_pairs(BatchRNG(CPU, 0), below, above, 224, 0.15)


def generated_error(method: Method, scenes: KnownPairs) -> float:
    flows = torch.cat(list(map(method, to_pixels(scenes.first), to_pixels(scenes.second))))
    return round(end_point_error(flows, scenes.flow, in_bounds_mask(scenes.flow)), 3)


def real_pairs() -> Iterator[Pair]:
    for pattern in REAL_VIDEOS:
        for path in sorted((data_folder() / "videos").glob(pattern)):
            with medosjepa.open_video(path) as video:
                height, width = video[0].shape[:2]
                size = round(width * REAL_HEIGHT / height), REAL_HEIGHT
                for index in np.linspace(0, len(video) - 2, REAL_PAIRS_EACH).astype(int):
                    yield resize_pixels(video[index], size), resize_pixels(video[index + 1], size)


def real_errors(method: Method, pairs: list[Pair]) -> dict[str, float]:
    """Photometric and forward-backward errors, for real frames, which have no ground truth.

    Read the two together, because zero flow is perfectly consistent.
    """
    rows = []
    for pair in pairs:
        forward = method(*pair)
        backward = method(*reversed(pair))
        first, second = to_tensor(pair, CPU).split(1)
        differences = 255 * (first - warp(second, forward)).abs().mean(1, keepdim=True)
        gaps = magnitude(forward + warp(backward, forward))
        inside = in_bounds_mask(forward)
        rows.append([masked_mean(errors, inside).item() for errors in (differences, gaps)])
    photometric, forward_backward = np.mean(rows, 0).round(3).tolist()
    return {"photometric": photometric, "forward_backward": forward_backward}


def median_seconds(timed: dict[str, Method], pair: Pair) -> dict[str, float]:
    """The methods take turns, so that a busy moment slows them alike."""
    first, second = (resize_pixels(image, TIMED_SIZE) for image in pair)
    times: dict[str, list[float]] = {name: [] for name in timed}
    for _, (name, method) in itertools.product(range(9), timed.items()):
        started = time.perf_counter()
        method(first, second)
        times[name].append(time.perf_counter() - started)
    return {name: round(float(np.median(each)), 3) for name, each in times.items()}


def raft() -> Method:
    """RAFT-small at 12 iterations, for its time alone: its weights are random."""
    network = raft_small().eval()

    def calculate(*pair: Pixels) -> Tensor:
        images = to_tensor(pair, CPU)
        images = torch.nn.functional.pad(images, [0, -images.shape[3] % 8])
        return network(*images.split(1), num_flow_updates=12)[-1]

    return calculate


def full_hd_memory(model: str, pair: Pair) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{name}.png") for name in ("a", "b", "flow")]
        for path, image in zip(paths, pair, strict=False):
            write_image(path, resize_pixels(image, (1920, 1080)))
        return run_command("flow", *paths[:2], "--out", paths[2], "--model", model)["peak_gb"]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="starter")
    parser.add_argument("--only", nargs="+", metavar="METHOD", help="Such as standard DIS-fine.")
    parser.add_argument("--scores", nargs="+", choices=SCORES, default=SCORES)
    options = parser.parse_args()
    chosen = methods(options.model)
    if options.only:
        chosen = {name: method for name, method in chosen.items() if name in options.only}
    pairs = list(real_pairs())
    if "real-motion" in options.scores:
        for name, method in chosen.items():
            report(name, point_scores(method) | jump_scores(method))
    if "errors" in options.scores:
        made = {"generated": generated_pairs(), "round": round_view_pairs()}
        sets = FLOW_SETS | {"kitti": "kitti"}
        for name, method in chosen.items():
            figures = {label: known_error(method, pattern) for label, pattern in sets.items()}
            figures |= {label: generated_error(method, each) for label, each in made.items()}
            report(name, figures | real_errors(method, pairs))
    if "speed" in options.scores:
        timed = chosen | {"RAFT-small": raft()}
        report("seconds", median_seconds(timed, pairs[0]))
        report("1920x1080", {"peak_gb": full_hd_memory(options.model, pairs[0])})


if __name__ == "__main__":
    main()
