"""Frame pairs per CPU-second from the training copies, beside decord seeking in the sources.

Training copies give 342 pairs a CPU-second, and seeking in 1080p sources 9.5.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch
from measuring import data_folder, report

import medosjepa
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.pretraining.data.sampler import ClipSampler
from medosjepa.pretraining.data.timelines import Timelines

CPU_SECONDS = 10


def pairs_per_cpu_second(read: Callable[[int], int]) -> float:
    """`read` returns how many pairs it got. The decoder's own threads are counted too."""
    started = time.process_time()
    pairs = 0
    number = 0
    while (spent := time.process_time() - started) < CPU_SECONDS:
        pairs += read(number)
        number += 1
    return round(pairs / spent, 1)


def seeking_in(sources: list[Path]) -> Callable[[int], int]:
    import decord

    rng = np.random.default_rng(0)
    readers = [decord.VideoReader(str(path), num_threads=1) for path in sources]

    def read(number: int) -> int:
        reader = readers[number % len(readers)]
        first = int(rng.integers(len(reader) - 2))
        reader.get_batch([first, first + 2]).asnumpy()
        reader.seek(0)  # otherwise decord would decode ahead, which would count against it
        return 1

    return read


def main() -> None:
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    sources = sorted((data_folder() / "videos").glob("autolaparo_*"))
    with tempfile.TemporaryDirectory() as scratch:
        copies = [video.copy for video in medosjepa.prepare(sources, out=scratch).videos]
        sampler = ClipSampler(Timelines.of(copies, {}), PretrainConfig())

        def one_pair(number: int) -> int:
            copy = copies[number % len(copies)]
            first = number * 37 % (copy.summary.frames - 2)
            return len(copy.read(0, [first, first + 2])) // 2

        figures = {
            "ours": pairs_per_cpu_second(lambda number: int(sampler[number].pairs.sum())),
            "copies, one pair a read": pairs_per_cpu_second(one_pair),
            "decord in the 1080p sources": pairs_per_cpu_second(seeking_in(sources)),
        }
    report("pairs per CPU-second", figures)


if __name__ == "__main__":
    main()
