"""The time of each command and of its Python call, on a small and a large input.

usage: commands.py RUN [NAME...] [--against CHECKOUT]

RUN is an adapted DINOv2-S with a segmenter. The small video is 2 s of 640x360, and the large one
32 s. The small pictures are 64x64, and the large ones 854x480. A command's time includes its start,
and a call's does not. Nothing is cached. A peer is a plain script, in a process of its own.
CHECKOUT is another version of the package, whose commands are timed too. It must be able to open
RUN, and it makes the model for `predict`. Use a quiet machine.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from measuring import DINOV2, Silent, data_folder, report

import medosjepa
from medosjepa.video.frames import resize_pixels
from medosjepa.video.images import write_image
from medosjepa.video.writer import write_video

CLIPS = ("video43_0147", "video47_1131")
SIZES = {"small": (50, (64, 64)), "large": (800, (854, 480))}  # frames, and a picture's size
IMPORT_TORCH = "import torch"
TRANSFORMERS_LOOP = """
import sys, cv2, numpy as np, torch, transformers
model, video = transformers.AutoModel.from_pretrained(sys.argv[1]), cv2.VideoCapture(sys.argv[2])
frames, rows = [], []
for number in range(int(video.get(cv2.CAP_PROP_FRAME_COUNT))):
    frame = video.read()[1]
    if number % 5 == 0:
        frames.append(cv2.resize(frame, (224, 224), interpolation=cv2.INTER_AREA)[..., ::-1])
for batch in torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2).split(32):
    with torch.no_grad():
        rows.append(model((batch / 255 - 0.45) / 0.225).last_hidden_state[:, 0].numpy())
np.savez("peer.npz", np.concatenate(rows))
"""
DIS_ALONG = """
import sys, cv2
dis, video, before = cv2.DISOpticalFlow.create(2), cv2.VideoCapture(sys.argv[1]), None
while (frame := video.read()[1]) is not None:
    grey = cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY)
    before = grey if before is None else (dis.calc(before, grey, None), grey)[1]
"""


class Case(NamedTuple):
    inputs: list[str]
    flags: dict[str, Any]
    peer: list[str] | None = None  # a script, and its arguments
    suffix: str = ""  # of `out`


def cases(run: str, size: str) -> dict[str, Case]:
    video, tuned = f"{size}/case0.mp4", "small-tuned"
    scored = {"model": run, "test": "case1"}
    return {
        "flow": Case([f"{size}-0.png", f"{size}-1.png"], {}, [IMPORT_TORCH], ".png"),
        "encode": Case(
            [video], {"model": DINOV2, "fps": 5}, [TRANSFORMERS_LOOP, DINOV2, video], ".npz"
        ),
        "predict": Case([video], {"model": tuned}, suffix=".csv"),
        "probe": Case([size], scored),
        "finetune": Case([size], scored | {"steps": 1}),  # that is, its features
        "segment": Case([video], {"model": run, "fps": 5}),
        "instruments": Case([video], {"model": run, "fps": 5}),
        "track": Case([video], {}, [DIS_ALONG, video], ".csv"),
        "prepare": Case([size], {}),
        "labels": Case([size], {}, suffix=".csv"),
        "export": Case([run if size == "large" else "starter"], {}),
        "table": Case([tuned], {}),
    }


def make_inputs(run: str, checkout: str) -> None:
    for index, name in enumerate(CLIPS):
        with medosjepa.open_video(data_folder() / "archive" / f"{name}.mp4") as video:
            frames = [video[number] for number in range(len(video))]
        for size, (count, _) in SIZES.items():
            Path(size).mkdir(exist_ok=True)
            write_video(Path(size, f"case{index}.mp4"), frames[:count], 25)
            Path(size, f"case{index}.csv").write_text(f"time,step\n0,first\n{count // 50},second\n")
    for size, (_, picture) in SIZES.items():
        for index in range(2):
            write_image(Path(f"{size}-{index}.png"), resize_pixels(frames[3 * index], picture))
    flags = ["--model", run, "--test", "case1", "--steps", 1, "--out", "small-tuned"]
    python("-m", "medosjepa", "finetune", "small", *flags, checkout=checkout)


def seconds(work: Callable[[], object]) -> float:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["MEDOSJEPA_CACHE"] = cache
        started = time.perf_counter()
        work()
        return round(time.perf_counter() - started, 2)


def python(*arguments: object, checkout: str = "") -> None:
    environment = os.environ | ({"PYTHONPATH": checkout} if checkout else {})
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True, env=environment)


def timed(name: str, case: Case, outs: Iterator[str], against: str | None) -> dict[str, float]:
    def command(checkout: str = "") -> None:
        flags = [each for key, value in case.flags.items() for each in (f"--{key}", value)]
        out = next(outs) + case.suffix
        python("-m", "medosjepa", name, *case.inputs, *flags, "--out", out, checkout=checkout)

    function = getattr(medosjepa, name)
    options = case.flags | {"out": next(outs) + case.suffix, "observer": Silent()}
    arms = {"command": command, "call": partial(function, *case.inputs, **options)}
    if case.peer:
        arms["peer"] = partial(python, "-c", *case.peer)
    if against:
        arms["other_checkout"] = partial(command, against)
    return {arm: seconds(work) for arm, work in arms.items()}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("run", type=os.path.abspath)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--against", type=os.path.abspath)
    options = parser.parse_args()
    outs = (f"out{number}" for number in itertools.count())
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        make_inputs(options.run, options.against or "")
        for size in SIZES:
            for name, case in cases(options.run, size).items():
                if name in options.names or not options.names:
                    report(f"{name}, {size}", timed(name, case, outs, options.against))


if __name__ == "__main__":
    main()
