"""The forecasts' targets at each sample: the next step, and the times to all that lies ahead."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from medosjepa.core.constants import STEP_CHANGE_CAP
from medosjepa.core.settings.medos import Forecast, Vocabulary
from medosjepa.datasets.episode import class_indices

END = "(END)"  # the next step after an operation's last one. No class key has capital letters
_MAX_GAP_SECONDS = 30  # with a longer gap between two steps, the time of the change is unknown
# Labels reach their video's end if they stop within this many seconds of it, or this share.
_END_SECONDS = 60
_END_SHARE = 0.1
_LATE = 0.8  # a step closes operations if, on average, it lies this far through its videos


@dataclass(frozen=True)
class ForecastTargets:
    """The targets of N samples. An unknown one is "" among names and NaN among numbers."""

    next_step: np.ndarray  # (N,) class keys, or END
    step_change: np.ndarray  # (N,) minutes until the step ends, up to STEP_CHANGE_CAP
    remaining: np.ndarray  # (N,) minutes until the operation ends


def closing_steps(videos: Sequence[np.ndarray]) -> tuple[str, ...]:
    """The steps with which operations end: they end half of the videos, or come late in them.

    A video that ends in any other step was cut off, and a video of one step is a clip.

    Args:
        videos: the (N,) step keys of each training video, with "" where there is no label.
    """
    labelled = [steps[steps != ""] for steps in videos]
    whole = [steps for steps in labelled if len(set(steps)) > 1]
    endings = Counter(str(steps[-1]) for steps in whole)
    places = defaultdict(list)
    for steps in whole:
        for key in set(steps):
            places[key].append(np.flatnonzero(steps == key).mean() / len(steps))
    # If most videos are one-step clips, the others are probably clips too.
    if 2 * len(whole) < len([steps for steps in labelled if steps.size]):
        return ()
    return tuple(
        sorted(
            str(key)
            for key, each in places.items()
            if 2 * endings[key] > len(whole) or np.mean(each) >= _LATE
        )
    )


def forecast_targets(
    times: np.ndarray, steps: np.ndarray, vocabulary: Vocabulary
) -> ForecastTargets:
    """One video's targets.

    Args:
        times: (N,) seconds.
        steps: (N,) class keys, with "" where there is no label.
    """
    next_step = np.full(len(times), "", object)
    step_change = np.full(len(times), np.nan)
    remaining = np.full(len(times), np.nan)
    rows = np.flatnonzero(steps != "")
    if not len(rows):
        return ForecastTargets(next_step, step_change, remaining)
    period = 1 / vocabulary.sample_rate
    segments = np.split(rows, np.flatnonzero(steps[rows][1:] != steps[rows][:-1]) + 1)
    end = times[rows[-1]] + period
    reaches_end = (
        len(segments) > 1
        and steps[rows[-1]] in vocabulary.closing_steps
        and times[-1] - end <= max(_END_SECONDS, _END_SHARE * times[-1])
    )
    if reaches_end:
        remaining[rows] = (end - times[rows]) / 60
    for segment, following in zip(segments, [*segments[1:], None], strict=True):
        until = times[segment[-1]] + period
        is_timed = reaches_end
        if following is not None:
            next_step[segment] = steps[following[0]]
            is_timed = times[following[0]] - until <= _MAX_GAP_SECONDS
            until = times[following[0]] if is_timed else until
        elif reaches_end:
            next_step[segment] = END
        minutes = ((until - times[segment]) / 60).clip(max=STEP_CHANGE_CAP)
        # Where the change was not seen, it is known only that it lies beyond the cap.
        step_change[segment] = np.where(is_timed | (minutes == STEP_CHANGE_CAP), minutes, np.nan)
    return ForecastTargets(next_step, step_change, remaining)


def minutes_until(times: np.ndarray, present: np.ndarray, reaches_end: bool) -> np.ndarray:
    """(N, E) minutes until each thing is next present: infinite beyond the cap, NaN if unknown.

    Args:
        present: (N, E) of 0 and 1, with NaN where there is no label.
        reaches_end: Whether the labels go on to the operation's end, after which nothing comes.
    """
    waits = np.full(present.shape, np.nan)
    for column, wait in zip(present.T, waits.T, strict=True):
        known = np.flatnonzero(np.isfinite(column))
        # Nothing is known of what happens in a long gap between labels.
        runs = np.split(known, np.flatnonzero(np.diff(times[known]) > _MAX_GAP_SECONDS) + 1)
        for rows in filter(len, runs):
            starts = np.append(times[rows][column[rows] > 0], np.inf)
            minutes = (starts[np.searchsorted(starts, times[rows])] - times[rows]) / 60
            is_seen = (times[rows[-1]] - times[rows] >= 60 * STEP_CHANGE_CAP) | np.isfinite(minutes)
            is_seen |= reaches_end and rows is runs[-1]
            minutes[minutes >= STEP_CHANGE_CAP] = np.inf
            wait[rows[is_seen]] = minutes[is_seen]
    return waits


def next_step_indices(keys: np.ndarray, steps: Sequence[str]) -> np.ndarray:
    """`class_indices` of (N,) next steps, with one more class for END."""
    return np.where(keys == END, len(steps), class_indices(keys, steps))


def possible_forecasts(targets: Sequence[ForecastTargets]) -> tuple[Forecast, ...]:
    """The forecasts that the training videos' targets can teach."""
    if not any((each.next_step != "").any() for each in targets):
        return ()
    has_end = any(np.isfinite(each.remaining).any() for each in targets)
    return ("next_step", "step_change", "remaining") if has_end else ("next_step", "step_change")
