"""Blank videos with label files, and the labels that the product reads from them."""

import csv
import itertools
import tempfile
from fractions import Fraction
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

import medosjepa
from medosjepa.datasets.readers.episode_csv import episode_of
from medosjepa.datasets.readers.label_files import open_label_file
from medosjepa.video.images import ImageSequence


@cache
def _blank_video(seconds, fps, suffix):
    import av

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"blank{suffix}")
        with av.open(str(path), "w") as container:
            stream = container.add_stream("mpeg4", rate=fps)
            stream.codec_context.width = 32
            stream.codec_context.height = 16
            frame = av.VideoFrame.from_ndarray(np.zeros((24, 32), np.uint8), format="yuv420p")
            for number in range(int(seconds * fps)):
                frame.pts = number
                container.mux(stream.encode(frame))
            container.mux(stream.encode(None))
        return path.read_bytes()


def put(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def video(path="set/op1.mp4", seconds=10, fps=20):
    return put(path, _blank_video(seconds, fps, Path(path).suffix))


def long_video(minutes):
    """It has a frame every 20 seconds."""
    return video(seconds=60 * minutes, fps=Fraction(1, 20))


def pictures(folder, numbers, pattern="{}.png"):
    Path(folder).mkdir(parents=True)
    for number in numbers:
        Image.new("RGB", (4, 4)).save(Path(folder, pattern.format(number)))


def read_episode(path, warn):
    """The inputs and labels in one file, for a video at 10 fps."""
    labels = open_label_file(path, warn)[0].labels
    return episode_of("case", ImageSequence("case", [], [], fps=10), labels, warn)[0]


class Read:
    """What `labels` makes of a dataset. Any warning must be expected by a part of its text."""

    def __init__(self, dataset="set", warns=(), **flags):
        quiet = medosjepa.Observer()
        quiet.warn = lambda message: None
        self.result = medosjepa.labels(dataset, out="read.csv", observer=quiet, **flags)
        expected = [warns] if isinstance(warns, str) else list(warns)
        assert len(self.result.warnings) == len(expected), self.result.warnings
        assert all(map(str.__contains__, self.result.warnings, expected)), self.result.warnings
        with Path("read.csv").open(encoding="utf-8-sig", newline="") as file:
            self.rows = list(csv.DictReader(file))

    def column(self, name, video=None):
        return [row[name] for row in self.rows if video in (None, row["video"])]

    def runs(self, name="step", video=None):
        """Each run of equal labels as its length in samples and its label, such as "2 cut, 1"."""
        groups = itertools.groupby(self.column(name, video))
        return ", ".join(f"{len(list(run))} {label}".strip() for label, run in groups)
