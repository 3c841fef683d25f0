"""How fast sources are read: `prepare` beside ffmpeg, `encode` beside a plain loop, many videos.

usage: reading.py [prepare] [encode] [archive] [--rounds N] [--seconds S]

Needs ffmpeg on the PATH. A ratio is our speed over the other arm's, by the clock and by CPU time.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from measuring import Silent, data_folder, report, run_command

import medosjepa
from medosjepa.archive.parts import ENCODER_OPTIONS
from medosjepa.archive.transcode import SHORT_SIDE
from medosjepa.core.cpus import core_count
from medosjepa.video.writer import repeatable, write_video

Arms = dict[str, Callable[[], object]]


def ffmpeg(*arguments: object) -> None:
    subprocess.run(["ffmpeg", "-nostdin", "-v", "error", "-y", *map(str, arguments)], check=True)


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds by the clock, and CPU-seconds of this process and its children."""
    started = time.monotonic()
    spent = sum(os.times()[:4])
    work()
    return time.monotonic() - started, sum(os.times()[:4]) - spent


def compare(name: str, arms: Arms, rounds: int) -> None:
    """Time the arms in turn, and report each one's median relative to the first's."""
    timings: dict[str, list[tuple[float, float]]] = {arm: [] for arm in arms}
    for _ in range(rounds):
        for arm, work in arms.items():
            timings[arm].append(seconds := timed(work))
            print(f"{name}, {arm}: {seconds[0]:.2f} s, {seconds[1]:.2f} CPU-s", file=sys.stderr)
    ours, *others = arms
    wall, cpu = ({a: statistics.median(t[i] for t in timings[a]) for a in arms} for i in (0, 1))
    figures = {
        "seconds": {arm: round(wall[arm], 2) for arm in arms},
        "ratios": {arm: round(wall[arm] / wall[ours], 2) for arm in others},
        "cpu_ratios": {arm: round(cpu[arm] / cpu[ours], 2) for arm in others},
    }
    report(name, figures)


def looped(clip: Path, path: Path, seconds: float) -> Path:
    ffmpeg("-stream_loop", -1, "-i", clip, "-an", "-c", "copy", "-t", seconds, path)
    return path


def copying_arms(sources: list[Path], scratch: Path, is_1080p: bool = True) -> Arms:
    """All are whole commands. ffmpeg scales and encodes, and looks for no border, blank or cut.

    On 1080p we skip some deblocking, so a third arm tells ffmpeg to do the same.
    """

    def ours() -> None:
        shutil.rmtree(scratch / "prepared", ignore_errors=True)
        command = ["-m", "medosjepa", "prepare", *sources, "--out", scratch / "prepared"]
        subprocess.run([sys.executable, *command], check=True, capture_output=True)

    def copy(flags: list[str], number: int, source: Path) -> None:
        alone = len(sources) == 1  # then ffmpeg spreads over the cores by itself
        threads = [] if alone else ["-threads", 1, "-filter_threads", 1]
        encoder = repeatable(ENCODER_OPTIONS)
        options = [argument for key, value in encoder.items() for argument in (f"-{key}", value)]
        options = [
            argument.replace("threads=1", "threads=0") if alone else argument
            for argument in options
        ]
        scale = ["-vf", f"scale=-2:{SHORT_SIDE}:flags=area", "-an", "-c:v", "libx264"]
        ffmpeg(*threads, *flags, "-i", source, *scale, *options, scratch / f"copy{number}.mp4")

    def theirs(*flags: str) -> None:
        with ThreadPoolExecutor(core_count()) as pool:
            list(pool.map(partial(copy, list(flags)), range(len(sources)), sources))

    arms: Arms = {"ours": ours, "ffmpeg": theirs}
    if is_1080p:
        arms["ffmpeg, less deblocking"] = partial(theirs, "-skip_loop_filter", "noref")
    return arms


def measure_prepare(scratch: Path, seconds: float, rounds: int) -> None:
    clips = sorted((data_folder() / "videos").glob("autolaparo_*"))
    long = looped(clips[0], scratch / "long.mp4", seconds * core_count())
    compare("prepare one long 1080p video", copying_arms([long], scratch), rounds)
    # Their lengths differ, or they would be copied once, as duplicates.
    many = [
        looped(clips[n % len(clips)], scratch / f"short{n}.mp4", seconds / 4 + n / 10)
        for n in range(4 * core_count())
    ]
    compare("prepare many 1080p videos", copying_arms(many, scratch), rounds)
    small = sorted((data_folder() / "videos/cholec").glob("*.mp4"))
    compare("prepare many 256 px clips", copying_arms(small, scratch, is_1080p=False), rounds)


def plain_encode(video: Path, vit: Callable, size: int, decode_only: bool) -> np.ndarray:
    """With `decode_only`, skipped frames are not converted to BGR."""
    import torch

    capture = cv2.VideoCapture(str(video))
    rows = []
    number = 0
    step = round(capture.get(cv2.CAP_PROP_FPS))
    while capture.grab():
        if number % step == 0 or not decode_only:
            frame = capture.retrieve()[1]
        if number % step == 0:
            rgb = cv2.cvtColor(cv2.resize(frame, (size, size)), cv2.COLOR_BGR2RGB)
            with torch.no_grad():
                rows.append(vit(torch.from_numpy(rgb).permute(2, 0, 1)[None] / 255)[:, 0].numpy())
        number += 1
    return np.concatenate(rows)


def encode_afresh(video: Path, model: Path, out: Path) -> None:
    out.unlink(missing_ok=True)  # its rows would be reused
    medosjepa.encode(video, model=model, out=out, fps=1, device="cpu")


def measure_encode(scratch: Path, seconds: float, rounds: int) -> None:
    """In one process, so that neither arm pays for importing torch. Ours also loads the model."""
    clip = data_folder() / "videos/autolaparo_up.mp4"
    model = medosjepa.pretrain(
        clip, out=scratch / "run", preset="tiny", steps=1, device="cpu", observer=Silent()
    ).model
    network = medosjepa.load(model)
    vit = network.encoder.cls
    size = network.config.image_size
    clips = {"as published": clip}
    for name, b_frames in (("GOP 250", 3), ("GOP 250 without B-frames", 0)):
        clips[name] = scratch / f"b{b_frames}.mp4"
        shape = ["-g", 250, "-sc_threshold", 0, "-bf", b_frames, "-b:v", "8M"]
        ffmpeg("-i", clip, "-an", "-c:v", "libx264", "-preset", "veryfast", *shape, clips[name])
    for name, source in clips.items():
        video = looped(source, scratch / "video.mp4", seconds)
        arms: Arms = {
            "ours": partial(encode_afresh, video, model, scratch / "embeddings.npz"),
            "read": partial(plain_encode, video, vit, size, decode_only=False),
            "grab": partial(plain_encode, video, vit, size, decode_only=True),
        }
        compare(f"encode 1080p at 1 fps, {name}", arms, rounds)


def short_run(videos: Path, out: Path) -> dict[str, float]:
    shutil.rmtree(out, ignore_errors=True)
    flags = ["--preset", "mini", "--steps", 16, "--set", "log_every=1", "--device", "cpu"]
    run = run_command("pretrain", videos, "--out", out, *flags)
    rows = (out / "metrics.jsonl").read_text().splitlines()
    seconds = [json.loads(row)["seconds"] for row in rows]
    return {
        "step_seconds": float(np.median(np.diff(seconds))),
        "other_seconds": 60 * run["wall_minutes"] - seconds[-1],
        "peak_gb": run["peak_gb"],
    }


def measure_archive(scratch: Path, rounds: int) -> None:
    """`pretrain` on 100 and on 1,000 tiny videos, which have been prepared before."""
    rng = np.random.default_rng(0)
    for number in range(1000):
        texture = cv2.resize(rng.integers(40, 220, (8, 12, 3), np.uint8), (96, 64))
        folder = scratch / "archive" / ("first" if number < 100 else "rest")
        folder.mkdir(parents=True, exist_ok=True)
        write_video(folder / f"{number}.mp4", [texture[:, n : n + 64] for n in range(12)], 25)
    medosjepa.prepare(scratch / "archive")

    opened: list[str] = []
    # Python's own opens. FFmpeg's are not seen, but a source is always hashed before it is decoded.
    sys.addaudithook(lambda event, details: event == "open" and opened.append(str(details[0])))
    seconds, _ = timed(lambda: medosjepa.prepare(scratch / "archive"))
    sources = sum(path.startswith(str(scratch / "archive")) for path in opened)
    report("second prepare of 1,000", {"seconds": round(seconds, 2), "sources_opened": sources})

    archives = {"1,000 videos": scratch / "archive", "100 videos": scratch / "archive/first"}
    turns = [
        {name: short_run(path, scratch / "run") for name, path in archives.items()}
        for _ in range(rounds)
    ]
    for name, first in turns[0].items():
        report(name, {k: round(statistics.median(t[name][k] for t in turns), 2) for k in first})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checks", nargs="*", help="prepare, encode or archive; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=60, help="of video; for prepare, a core")
    options = parser.parse_args()
    os.environ["MEDOSJEPA_TEST_DATA"] = str(data_folder().absolute())
    checks = {
        "prepare": partial(measure_prepare, seconds=options.seconds),
        "encode": partial(measure_encode, seconds=options.seconds),
        "archive": measure_archive,
    }
    if unknown := set(options.checks) - set(checks):
        parser.error(f"unknown check {unknown.pop()}")
    report("machine", {"cores": core_count()})
    for name in options.checks or checks:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            os.environ["MEDOSJEPA_CACHE"] = str(Path(scratch, "cache"))
            checks[name](Path(scratch), rounds=options.rounds)


if __name__ == "__main__":
    main()
