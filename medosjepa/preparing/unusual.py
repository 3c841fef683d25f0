"""The stretches of an archive whose colours are least like the rest, such as out-of-body footage.

A second's score is its colour histogram's distance to a near neighbour among a sample of the whole
archive (Ramaswamy et al., SIGMOD 2000). The neighbour is not the nearest, because every operation
has some footage from outside the body, and that would be its own match.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from medosjepa.archive.sketch import COLOURS_FILE
from medosjepa.archive.store import PreparedCopy

_REFERENCES = 512  # histograms in the sample
_NEIGHBOUR = 0.15  # the neighbour's rank, as a share of the sample; commoner colours pass as usual
# A score is a Hellinger distance, from 0 to 1. An unusual one is above _MIN_SCORE, and above
# _MIN_RATIO times the sample's median.
_MIN_SCORE = 0.6
_MIN_RATIO = 1.4
_MAX_BREAK = 3  # samples; stretches with no more between them are joined
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True, slots=True)
class Stretch:
    video: int  # an index into the copies
    start: float  # seconds; the stretch reaches to the usual samples on either side
    end: float
    frames: tuple[int, int]  # the same two ends, as frame numbers
    score: float  # the highest in it
    row: int  # where that is, in the copy's frame table


def unusual_stretches(copies: Sequence[PreparedCopy]) -> list[Stretch]:
    """The most unusual first. A copy from an earlier release has no colours, and is passed over."""
    videos = [index for index, copy in enumerate(copies) if (copy.folder / COLOURS_FILE).exists()]
    if not videos:
        return []
    references = _sample([copies[video] for video in videos])
    threshold = max(_MIN_SCORE, _MIN_RATIO * float(np.median(_scores(references, references))))
    stretches = []
    for video in videos:
        colours = copies[video].load_array(COLOURS_FILE)
        scores = _scores(colours["histogram"], references)
        unusual = np.flatnonzero(scores > threshold)
        if not len(unusual):
            continue
        table = copies[video].table()
        # The samples' rows of the frame table, between its first row and its last.
        samples = table[np.concatenate([[0], colours["row"], [-1]])]
        for run in np.split(unusual, np.flatnonzero(np.diff(unusual) > _MAX_BREAK + 1) + 1):
            peak = run[scores[run].argmax()]
            ends = samples[[run[0], run[-1] + 2]]
            start, end = ends["time"].tolist()
            frames = tuple(ends["number"].tolist())
            row = int(colours["row"][peak])
            stretches.append(Stretch(video, start, end, frames, float(scores[peak]), row))
    return sorted(stretches, key=lambda stretch: -stretch.score)


def _sample(copies: Sequence[PreparedCopy]) -> np.ndarray:
    """(N, bins), histograms that lie evenly over the copies' footage."""
    ends = np.cumsum([copy.summary.frames / copy.summary.fps for copy in copies])
    starts = np.append(0, ends[:-1])
    positions = (np.arange(_REFERENCES) + 0.5) * ends[-1] / _REFERENCES
    owners = np.searchsorted(ends, positions)
    samples = []
    for index in np.unique(owners):
        histograms = copies[index].load_array(COLOURS_FILE)["histogram"]
        shares = (positions[owners == index] - starts[index]) / (ends[index] - starts[index])
        samples.append(histograms[np.rint(shares * (len(histograms) - 1)).astype(int)])
    return np.concatenate(samples)


def _scores(histograms: np.ndarray, references: np.ndarray) -> np.ndarray:
    """(N,) Hellinger distances of (N, bins) histograms, each to its neighbour."""
    rank = int(_NEIGHBOUR * len(references))
    unit = references.T / np.float32(255**2)
    scores = []
    for start in range(0, len(histograms), _ROWS_AT_ONCE):
        squares = 1 - histograms[start : start + _ROWS_AT_ONCE].astype(np.float32) @ unit
        scores.append(np.sqrt(np.partition(squares, rank)[:, rank].clip(0)))
    return np.concatenate(scores)
