"""A video's predicted steps as segments of time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from medosjepa.core.indices import run_bounds
from medosjepa.core.storage.csv_files import csv_bytes
from medosjepa.datasets.kinematics import TIME_TOLERANCE


@dataclass(frozen=True)
class Segment:
    """A stretch in which one step is the likeliest, from `start` to just before `end`."""

    start: float  # seconds, to the millisecond
    end: float
    step: str
    confidence: float  # the step's mean probability


def step_segments(
    times: np.ndarray,
    likeliest: np.ndarray,
    confidence: np.ndarray,
    steps: Sequence[str],
    rate: float,
    duration: float,
) -> list[Segment]:
    """Join successive samples with the same step.

    A sample holds until the next. Where more than one in a row is missing, a gap is left.

    Args:
        times: (N,) seconds, increasing.
        likeliest: (N,) indices into `steps`.
        confidence: (N,) the probabilities of those steps.
        rate: Samples a second that were asked for. A slow source gives fewer.
        duration: Where the video ends, in seconds. It is ignored if a sample lies beyond it.
    """
    gaps = np.diff(times)
    usual_gap = max(1 / rate, np.median(gaps)) if len(gaps) else 1 / rate
    is_followed = np.append(gaps <= 2 * usual_gap + TIME_TOLERANCE, False)
    ends = np.where(is_followed, np.roll(times, -1), times + usual_gap)
    if duration > times[-1] + TIME_TOLERANCE:
        ends[-1] = min(ends[-1], duration)
    gaps_before = np.append(0, np.cumsum(~is_followed[:-1]))  # so that a gap starts a new run
    return [
        Segment(
            start=round(float(times[first]), 3),
            end=round(float(ends[stop - 1]), 3),
            step=steps[likeliest[first]],
            confidence=round(float(confidence[first:stop].mean()), 4),
        )
        for first, stop in zip(*run_bounds(likeliest + len(steps) * gaps_before), strict=True)
    ]


def seconds_by_step(segments: Sequence[Segment], steps: Sequence[str]) -> dict[str, float]:
    """The time that is spent in each of `steps`."""
    seconds = dict.fromkeys(steps, 0.0)
    for segment in segments:
        seconds[segment.step] += segment.end - segment.start
    return seconds


def segments_csv(segments: Sequence[Segment]) -> bytes:
    headings = ("start", "end", "step", "confidence")
    return csv_bytes({name: [getattr(each, name) for each in segments] for name in headings})
