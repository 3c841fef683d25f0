"""Choosing an episode's samples: evenly spaced frames, or frames with a lone label.

A lone label holds for a single frame, with unlabelled time around it.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np

from medosjepa.datasets.episode import Episode, TimeSeries
from medosjepa.datasets.kinematics import TIME_TOLERANCE
from medosjepa.datasets.spans import first_time
from medosjepa.video.frames import Frame, sample_interval, subsample

FRAME_LABEL_SECONDS = 0.25  # a label that holds no longer than this is one frame's
_FEW_LABELS = 5  # fewer lone labels than this always count as scattered


def lone_labels(episode: Episode) -> np.ndarray:
    """(M,) the times of the lone labels, in order, in seconds by `Signals.clock`.

    There are none if all lie on whole seconds, since evenly spaced samples then meet them.
    """
    longest = max(FRAME_LABEL_SECONDS, 1 / episode.source.frame_rate())
    starts = [_lone_starts(series, longest) for series in episode.label_series().values()]
    clock = np.unique(np.concatenate([[], *starts]))
    if not clock.size:
        return clock
    times = clock + first_time(episode.source) if episode.signals.frame_rate else clock
    return clock[:0] if np.allclose(times, times.round(), 0, TIME_TOLERANCE / 2) else clock


def episode_samples(frames: Iterable[Frame], episode: Episode, rate: float) -> Iterator[Frame]:
    """The samples among all of an episode's frames, at `rate` a second.

    They are those of `subsample`, but a frame with a lone label replaces the nearest sample. If
    lone labels are denser than the samples, only the one nearest to each sample is kept.
    """
    lone = lone_labels(episode)
    if not lone.size:
        yield from subsample(frames, rate)
        return

    def candidates() -> Iterator[tuple[int, float, Frame]]:
        """Each candidate: its sample's index, its offset from that in seconds, and the frame."""
        last_interval = -1
        labels_passed = 0
        for frame in frames:
            interval = sample_interval(frame.time, rate)
            clock = episode.signals.clock(np.array(frame.number), np.array(frame.time))
            reached = int(np.searchsorted(lone, clock + TIME_TOLERANCE, side="right"))
            if reached > labels_passed:
                nearest = sample_interval(frame.time + 0.5 / rate, rate)
                yield nearest, abs(frame.time - nearest / rate), frame
            elif interval > last_interval:
                yield interval, np.inf, frame
            labels_passed, last_interval = reached, max(interval, last_interval)

    are_scattered = len(lone) < _FEW_LABELS or np.median(np.diff(lone)) * rate > 0.9
    for _, group in groupby(candidates(), key=lambda each: each[0]):
        if are_scattered:
            rivals = list(group)
            yield from [frame for _, offset, frame in rivals if offset < np.inf] or [rivals[0][2]]
        else:
            yield min(group, key=lambda each: each[1])[2]


def _lone_starts(series: TimeSeries, longest: float) -> np.ndarray:
    """The starts of labels of up to `longest` seconds, in labelled stretches of under a second."""
    begins = np.append(True, series.start[1:] > series.end[:-1] + TIME_TOLERANCE)
    lengths = series.end[np.roll(begins, -1)] - series.start[begins]
    is_alone = (lengths < 1 - TIME_TOLERANCE)[begins.cumsum() - 1]
    is_frame = series.end - series.start <= longest + TIME_TOLERANCE
    return series.start[is_alone & is_frame]
