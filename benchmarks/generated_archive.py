"""Archives of tiny generated videos, and the cost of a command on them, for benchmarks of scale."""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from medosjepa.video.writer import write_video

SIDE = 64  # of every frame, in pixels
FPS = 2
CLIP_FRAMES = 12
OPEN_FILES = 1024  # the usual limit of a login shell
_VIDEOS_A_FOLDER = 100
_SHOT_FRAMES = 64  # a video pans over one texture for so long, and then cuts to another


def write_generated_video(path: Path, seed: int, frames: int = CLIP_FRAMES) -> None:
    """A video that pans over smooth random textures. Each seed gives other ones."""

    def pan():
        rng = np.random.default_rng(seed)
        for number in range(frames):
            offset = number % _SHOT_FRAMES
            if offset == 0:
                colours = rng.integers(40, 220, (8, 16, 3), np.uint8)
                texture = cv2.resize(colours, (SIDE + _SHOT_FRAMES, SIDE))
            yield texture[:, offset : offset + SIDE]

    path.parent.mkdir(parents=True, exist_ok=True)
    write_video(path, pan(), FPS, {"preset": "ultrafast", "x264-params": "threads=1"})


def generated_archive(scratch: Path, count: int) -> Path:
    """A folder of `count` different videos of six seconds, named like day003/case00312.mp4.

    The archives in one `scratch` share their videos by hard links, so each is encoded only once.
    """
    archive = scratch / f"archive-{count}"
    for number in range(count):
        name = f"day{number // _VIDEOS_A_FOLDER:03d}/case{number:05d}.mp4"
        original = scratch / "generated" / name
        if not original.exists():
            write_generated_video(original, number)
        if not (archive / name).exists():
            (archive / name).parent.mkdir(parents=True, exist_ok=True)
            (archive / name).hardlink_to(original)
    return archive


def long_video(scratch: Path, hours: float) -> Path:
    """A folder that holds one video of this length."""
    path = scratch / f"archive-{hours:g}h/operation.mp4"
    if not path.exists():
        write_generated_video(path, 10**6, round(3600 * hours * FPS))
    return path.parent


def measured_command(*arguments: object) -> tuple[dict[str, Any], dict[str, float]]:
    """Run a command under the limit of `OPEN_FILES`.

    Returns:
        Its JSON, and its cost: `cpu_seconds` with its workers', and the `peak_mb` of its largest
        process.
    """

    def limit_open_files() -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))

    command = [sys.executable, "-m", "medosjepa", *map(str, arguments), "--json"]
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, stdout=output, preexec_fn=limit_open_files)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        result = json.load(output)
    cpu_seconds = round(usage.ru_utime + usage.ru_stime, 2)
    return result, {"cpu_seconds": cpu_seconds, "peak_mb": round(usage.ru_maxrss / 1024)}
