"""Measures of an instrument's motion. docs/files.md defines them.

Lengths are in heights of the picture. Every path is first resampled to one rate and low-passed, so
that no measure depends on the video's frame rate.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.signal import butter, sosfiltfilt

from medosjepa.measuring.tracks import Stretch

RATE = 20  # samples a second
# Below this speed an instrument is idle. In a view 10 cm high it is the usual 5 mm a second.
IDLE_SPEED = 0.05  # heights a second
SAMPLE = np.dtype([("tick", "i8"), ("instrument", "i4"), ("place", "c8"), ("speed", "f4")])
_LOW_PASS = butter(4, 2.0, fs=RATE, output="sos")  # 2 Hz, under which willed motion lies
_MOVEMENT_SPEED = 2 * IDLE_SPEED  # which a movement must reach
_MIN_MOVEMENT = RATE // 4  # samples
_MIN_TOGETHER = 2 * RATE  # samples of both hands, for their correlation
_AREA_WINDOW = 60 * RATE  # samples. Over longer, the camera's errors add up


def samples_of(stretches: Sequence[Stretch]) -> np.ndarray:
    """The paths as rows of SAMPLE. A tick is 1 / RATE seconds."""
    parts = [np.empty(0, SAMPLE)]
    for instrument, times, places in stretches:
        interval = np.ptp(times) / (len(times) - 1)
        ticks = np.arange(*np.ceil(RATE * np.array([times[0], times[-1] + interval]) - 1e-6))
        if len(ticks) < 2:
            continue
        # A frame stands for the middle of the time for which it is shown.
        spline = make_interp_spline(times + interval / 2, places, min(len(times) - 1, 3))
        path = spline((ticks + 0.5) / RATE)
        path = sosfiltfilt(_LOW_PASS, path, padlen=min(len(path) - 1, RATE))
        part = np.empty(len(ticks), SAMPLE)
        part["tick"], part["instrument"], part["place"] = ticks, instrument, path
        part["speed"] = RATE * abs(np.gradient(path))
        parts.append(part)
    return np.concatenate(parts)


def one_at_a_time(samples: np.ndarray) -> np.ndarray:
    """A hand's samples in order. Of instruments in view together, it holds the longest seen."""
    lengths = np.bincount(samples["instrument"])[samples["instrument"]]
    ordered = samples[np.lexsort((-lengths, samples["tick"]))]
    return ordered[np.unique(ordered["tick"], return_index=True)[1]]


def measures(samples: np.ndarray, other_hand: np.ndarray) -> dict[str, float]:
    """The measures of samples that are in order and not empty. One that is undefined is NaN."""
    speeds = samples["speed"].astype(float)
    ends = (np.diff(samples["tick"]) != 1) | (np.diff(samples["instrument"]) != 0)
    moves = [move for run in np.split(speeds, np.flatnonzero(ends) + 1) for move in movements(run)]
    _, own, others = np.intersect1d(samples["tick"], other_hand["tick"], return_indices=True)
    together = np.stack([speeds[own], other_hand["speed"][others]])
    is_moving = together >= IDLE_SPEED
    have_both_moved = len(own) >= _MIN_TOGETHER and is_moving.any(1).all()
    return {
        "time_in_view_s": len(samples) / RATE,
        "path_length_heights": float(speeds.sum() / RATE),
        "mean_speed_heights_per_s": float(speeds.mean()),
        "idle_share": float(np.mean(speeds < IDLE_SPEED)),
        "movements": len(moves),
        "spectral_arc_length": _mean([spectral_arc_length(move) for move in moves]),
        "log_dimensionless_jerk": _mean([log_dimensionless_jerk(move) for move in moves]),
        "working_area_square_heights": _working_area(samples),
        "bimanual_correlation": float(np.corrcoef(together)[0, 1]) if have_both_moved else math.nan,
        "both_moving_share": float(np.mean(is_moving.all(0))) if len(own) else math.nan,
    }


def movements(speeds: np.ndarray) -> list[np.ndarray]:
    """The speeds of each movement from one rest to the next, with its slow start and end."""
    found = []
    edges = np.flatnonzero(np.diff(speeds >= IDLE_SPEED, prepend=False, append=False))
    for start, end in edges.reshape(-1, 2):
        if speeds[start:end].max() < _MOVEMENT_SPEED or end - start < _MIN_MOVEMENT:
            continue
        while start > 0 and IDLE_SPEED / 5 < speeds[start] > speeds[start - 1]:
            start -= 1
        while end < len(speeds) and IDLE_SPEED / 5 < speeds[end - 1] > speeds[end]:
            end += 1
        found.append(speeds[start:end])
    return found


def spectral_arc_length(speeds: np.ndarray) -> float:
    """SPARC (Balasubramanian et al., 2015). A minimum-jerk reach has -1.4, and less is rougher."""
    spectrum = abs(np.fft.rfft(speeds, 16 * 2 ** math.ceil(math.log2(len(speeds)))))
    spectrum = spectrum / spectrum.max()
    band = spectrum[: np.flatnonzero(spectrum >= 0.05)[-1] + 1]
    return -float(np.hypot(1 / (len(band) - 1), np.diff(band)).sum())


def log_dimensionless_jerk(speeds: np.ndarray) -> float:
    """LDLJ, from the same paper. A minimum-jerk reach has -5.3, and less is rougher."""
    jerk = np.square(np.diff(speeds, 2)).sum() * len(speeds) ** 3 / speeds.max() ** 2
    return -math.log(jerk) if jerk else math.nan


def _working_area(samples: np.ndarray) -> float:
    """The area of the path's convex hull within a minute, averaged over the time in view."""
    ordered = samples[np.argsort(samples["instrument"], kind="stable")]
    total = 0.0
    for own in np.split(ordered, np.flatnonzero(np.diff(ordered["instrument"])) + 1):
        minutes = max(round(np.ptp(own["tick"]) / _AREA_WINDOW), 1)
        bounds = np.linspace(own["tick"][0], own["tick"][-1], minutes + 1)[1:-1]
        for window in filter(len, np.split(own["place"], np.searchsorted(own["tick"], bounds))):
            hull = cv2.convexHull(np.stack([window.real, window.imag], 1))
            total += len(window) * cv2.contourArea(hull)
    return total / len(samples)


def _mean(values: Sequence[float]) -> float:
    return float(np.mean(values)) if values else math.nan
