"""Comparing the labels' span with their video's, which shows most mistakes about a unit of time.

Labels that fit the video only in another unit are refused, with the flag that names that unit.
Labels that just stop early are real, and get a warning.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.settings.reading import ReadingConfig
from medosjepa.datasets.episode import Warn, row_error
from medosjepa.video.decoding.header import numbers_and_times
from medosjepa.video.frames import NoVideo, Source, UnreadableSource
from medosjepa.video.images import ImageSequence

Shape = Literal["changes", "intervals", "log"]
# By the labels' shape, the share of the video that they must reach to fit it, and to pass without
# a warning. The last of a list of changes holds to the end, so it may well come early.
_FITS: dict[Shape, float] = {"changes": 0.25, "intervals": 0.4, "log": 0.8}
_PASSES: dict[Shape, float] = {"changes": 0.1, "intervals": 0.55, "log": 0.55}
_HINTED = 0.25  # a guess under which they reach this share is worth a hint
_WHOLE = 0.95  # with this share, they end with the video
# Labels that fit only when stretched by this factor are almost surely in another unit.
_GROSS_FACTOR = 20
_RATES = (25, 30, 50, 60, 24, 1, 10, 5, 15, 20, 2, 3, 4, 120, 240)  # the likeliest first
# These containers state their length. For others it is an estimate from the bit rate.
_STATE_THEIR_LENGTH = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
_SHORTEST_CHECKED = 5  # seconds; in a shorter video, any unit nearly fits


@dataclass(frozen=True)
class Span:
    """How far one file's labels for one video reach, in seconds as they were read."""

    file: Path
    row: int | str  # the place of the last label
    source: Source
    first: float
    last: float  # the latest time that a label names
    reach: float  # the latest time that any row names
    # How the times are written: in a unit as --time-unit spells it, as a bare "number", as a bare
    # "decimal" that could be m.ss, as a bare "clock" such as 1:15, as "h:mm:00" or "hh:mm:ss", or
    # "exact" by a tool.
    written: str
    fps: float | None  # at which frames were counted, if they were
    shape: Shape
    # If the rows are in order but for times that drop: the first such row, and the last row's
    # time if each drop is a lost hour.
    wrap: tuple[int | str, float] | None = None
    units: frozenset[str] = frozenset()  # those that were applied to its times


@dataclass(frozen=True)
class _Guess:
    """Another reading, which stretches the labels against the video by `factor`."""

    factor: float
    cause: str
    flag: str  # that chooses this reading
    denial: str  # the flag that confirms the present one
    is_denied: bool  # whether a flag of the user's already settles this


def first_time(source: Source) -> float:
    """The time of frame 0, in seconds. In a video, the picture may start after the sound."""
    if isinstance(source, ImageSequence | NoVideo):
        return 0
    with suppress(UnreadableSource):  # whoever decodes the video reports that
        return next(numbers_and_times(source), (0, 0))[1]
    return 0


def video_seconds(source: Source, last_label: float = 0) -> float:
    """The time at which a video ends. Its header gives that, unless it is absent or in doubt.

    Args:
        last_label: A time in seconds. An estimated length that is far from it is in doubt.
    """
    if isinstance(source, NoVideo):
        return source.seconds
    if isinstance(source, ImageSequence):
        return (source.numbers[-1] + _picture_step(source)) / source.fps
    seconds = (source.expected_frames() or 0) / source.frame_rate()
    is_estimate = not source.name.lower().endswith(_STATE_THEIR_LENGTH)
    if not seconds or (is_estimate and last_label and not last_label <= seconds < 2 * last_label):
        return max(numbers_and_times(source), default=(0, 0))[1] + 1 / source.frame_rate()
    return seconds


def check_spans(spans: list[Span], reading: ReadingConfig, warn: Warn) -> None:
    """Refuses labels that are misread, and warns of those that stop early.

    Args:
        spans: Those of one file, which has one unit for all its videos.
    """
    measured = []
    for span in (span for span in spans if not isinstance(span.source, NoVideo)):
        with suppress(UnreadableSource):  # whoever decodes the video reports that, if it is used
            measured.append((span, video_seconds(span.source, span.last)))
    # One video that a reading would overrun rules it out for the whole file.
    ruled_out = {
        guess.flag
        for span, length in measured
        for guess in _guesses(span, reading)
        if span.last * guess.factor > _with_slack(length, guess)
    }
    for span, length in measured:
        if span.wrap and span.wrap[1] <= length and not reading.time_unit:
            raise row_error(
                span.file,
                span.wrap[0],
                "this time is before the one above it, in a video of over an hour. A spreadsheet's "
                "mm:ss format drops the hours. Save the times as h:mm:ss or, if the rows are only "
                "out of order, give --time-unit mm:ss.",
            )
        shares = _shares(span, length, reading)
        if span.last > 1.1 * length + 2:
            raise _overrun(span, length, [guess for guess in shares if shares[guess] >= _HINTED])
        if not 0 < span.reach < _PASSES[span.shape] * length or length < _SHORTEST_CHECKED:
            continue
        reach = f"{span.reach:.0f}" if span.reach >= 100 else f"{span.reach:.3g}"
        problem = (
            f"The labels of {span.file} stop at {reach} s, and {span.source.name} lasts "
            f"{length:.0f} s."
        )
        shares = {guess: share for guess, share in shares.items() if not guess.is_denied}
        gross = [guess for guess in shares if guess.factor >= _GROSS_FACTOR]
        # Nobody labels a hundredth of a video, so such labels need not reach far in any unit.
        needed = 0.05 if span.reach < 0.01 * length else _FITS[span.shape]
        firm = [guess for guess in gross if shares[guess] >= needed and guess.flag not in ruled_out]
        if firm:
            denials = " ".join(dict.fromkeys(guess.denial for guess in firm))
            raise UserError(f"{problem} {_advice(firm)} If they really stop there, give {denials}.")
        hints = [g for g in shares if shares[g] >= (_HINTED if g in gross else _WHOLE)]
        # Frames may be counted at any rate, so for those the lack of a hint proves nothing.
        if hints or span.written == "frames" or span.reach < _HINTED * length:
            warn(f"{problem} {_advice(hints)}".strip())


def _overrun(span: Span, length: float, guesses: list[_Guess]) -> UserError:
    remedy = _advice(guesses) or "Check the row, the unit of time, and that the video is whole."
    if span.first > length >= span.last - span.first and span.written in ("hh:mm:ss", "h:mm:00"):
        remedy = f"If these are times of day, count them from the video's start. {remedy}"
    problem = (
        f"this label is at {span.last:.1f} s, beyond the end of {span.source.name} at "
        f"{length:.1f} s. {remedy}"
    )
    return row_error(span.file, span.row, problem)


def _advice(guesses: list[_Guess]) -> str:
    """A sentence for each guess. Those that differ only in a rate share one sentence."""
    by_flag: dict[str, list[_Guess]] = {}
    for guess in guesses:
        by_flag.setdefault(guess.flag.rstrip(" .0123456789"), []).append(guess)
    sentences = []
    for first, *others in by_flag.values():
        sentences.append(f"They fit if {first.cause}: give {first.flag}.")
        if rates := [guess.flag.split()[-1] for guess in others]:
            sentences.append(f"Check the rate, since {' or '.join(rates[:3])} would fit too.")
    return " ".join(sentences)


def _with_slack(length: float, guess: _Guess) -> float:
    """The latest time that fits the video: 2% over its length, and a second on the label clock."""
    return 1.02 * length + (guess.factor if guess.flag.startswith("--folder-fps") else 1)


def _shares(span: Span, length: float, reading: ReadingConfig) -> dict[_Guess, float]:
    """How much of the video the labels reach under each guess that keeps them within it.

    The likeliest guess is first. Labels that have ends mostly end with the video, which tells a
    rate of 25 from one of 30.
    """
    shares = {
        guess: span.reach * guess.factor / length
        for guess in _guesses(span, reading)
        if span.last * guess.factor <= _with_slack(length, guess)
    }
    has_ends = span.shape != "changes"
    return dict(sorted(shares.items(), key=lambda item: has_ends and item[1] < _WHOLE))


def _guesses(span: Span, reading: ReadingConfig) -> Iterator[_Guess]:
    """The mistakes that labels of this kind could have."""
    source = span.source
    unit_given = bool(reading.time_unit)

    def unit(factor: float, name: str, cause: str, denial: str = "s") -> _Guess:
        return _Guess(factor, cause, f"--time-unit {name}", f"--time-unit {denial}", unit_given)

    if isinstance(source, ImageSequence) and (not span.fps or reading.label_fps):
        step = _picture_step(source)
        # Pictures 0, 25, 50... were taken from a video whose rate divides their step.
        for rate in sorted(_RATES, key=lambda rate: step % rate != 0 or rate < _GROSS_FACTOR):
            cause = f"the pictures are numbered by the frames of a video at {rate} fps"
            denial = f"--folder-fps {source.fps:g}"
            flag = f"--folder-fps {rate}"
            yield _Guess(rate / source.fps, cause, flag, denial, bool(reading.folder_fps))
    if span.fps and (span.written != "exact" or isinstance(source, ImageSequence)):
        is_denied = bool(reading.label_fps) or reading.time_unit == "frames"
        for rate in dict.fromkeys([1, *_RATES]):
            cause = f"their numbers count {f'frames at {rate} fps' if rate > 1 else 'seconds'}"
            flag = f"--label-fps {rate}"
            yield _Guess(span.fps / rate, cause, flag, "--time-unit frames", is_denied)
        if isinstance(source, ImageSequence) and (step := _picture_step(source)) > 1:
            flag = f"--label-fps {source.fps / step:.6g}"
            cause = "their numbers count the pictures, whatever those are named"
            yield _Guess(span.fps * step / source.fps, cause, flag, "--time-unit frames", is_denied)
    if span.written in ("number", "decimal", "s"):
        yield unit(86_400, "days", "their times are a spreadsheet's fractions of a day")
        yield unit(3600, "h", "their times are hours")
        yield unit(1e-3, "ms", "their times are milliseconds")
    if span.written == "decimal":
        yield unit(60, "m.ss", "a time such as 1.30 is 1 minute and 30 seconds")
    if span.written in ("number", "decimal"):
        yield unit(60, "min", "their times are minutes")
        if source.frame_rate() > 1:
            yield unit(1 / source.frame_rate(), "frames", "their numbers count frames")
        else:
            for rate in _RATES[:5]:
                cause = f"their numbers count frames at {rate} fps"
                yield unit(1 / rate, f"frames --label-fps {rate}", cause)
    if span.written == "clock":
        yield unit(60, "h:mm", "their times are hours and minutes, h:mm", "mm:ss")
    if span.written == "h:mm:00":
        yield unit(1 / 60, "mm:ss:00", "a spreadsheet took minutes and seconds for h:mm")


def _picture_step(source: ImageSequence) -> int:
    """The usual difference between the numbers of neighbouring pictures."""
    return math.floor(np.median(np.diff(source.numbers))) if len(source.numbers) > 1 else 1
