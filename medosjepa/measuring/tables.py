"""The tables of `instruments`: the tracks, MOT's lines, and the measures by instrument and hand."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from medosjepa.measuring.labels import Phases
from medosjepa.measuring.metrics import RATE, SAMPLE, measures, one_at_a_time, samples_of
from medosjepa.measuring.sighting import SIDES
from medosjepa.measuring.tracks import Tracks
from medosjepa.segmenter.masks import MAX_GAP

Row = dict[str, Any]
HANDS = ("left", "right")
WHOLE_VIDEO = "all"  # in the column `phase`
_MEASURES = list(measures(np.zeros(1, SAMPLE), np.zeros(0, SAMPLE)))
INSTRUMENT_COLUMNS = [
    "video",
    "phase",
    "instrument",
    "hand",
    "entry_side",
    "first_time",
    "last_time",
    *_MEASURES,
]
HAND_COLUMNS = ["video", "phase", "hand", "instruments", *_MEASURES]


class Measured(NamedTuple):
    instruments: list[Row]
    hands: list[Row]
    samples: dict[str, np.ndarray]  # each hand's, of SAMPLE
    phases: dict[str, np.ndarray]  # the ticks of each


def track_columns(tracks: Tracks, rows: slice = slice(None)) -> dict[str, np.ndarray]:
    """The columns of tracks.csv. The middle of the top left pixel is at 0, 0."""
    seen = tracks.seen[rows]
    frames = tracks.frames[np.searchsorted(tracks.frames["number"], seen["number"])]
    size = frames["size"]
    tips = np.stack([seen["tip"].real, seen["tip"].imag], 1) * size[:, 1:] - 0.5
    tips = tips.clip(0, size - 1).round(1)
    boxes = (seen["box"] * np.tile(size, 2)).round().astype(int)
    # The steady tip may lie just outside this frame's mask.
    corners = np.minimum(boxes[:, :2], np.floor(tips)).astype(int)
    extents = np.maximum(boxes[:, :2] + boxes[:, 2:], np.ceil(tips) + 1).astype(int) - corners
    return {
        "frame": seen["number"],
        "time": frames["time"].round(3),
        "instrument": tracks.instruments[rows],
        "tip_x": tips[:, 0],
        "tip_y": tips[:, 1],
        "box_x": corners[:, 0],
        "box_y": corners[:, 1],
        "box_w": extents[:, 0],
        "box_h": extents[:, 1],
        "entry_side": np.array(SIDES)[seen["side"]],
        "confidence": seen["confidence"].astype(float).round(3),
    }


def mot_lines(columns: dict[str, np.ndarray], first_frame: int) -> Iterator[str]:
    """MOTChallenge's text format, whose frames and pixels count from 1."""
    names = ("frame", "instrument", "box_x", "box_y", "box_w", "box_h", "confidence")
    for frame, instrument, x, y, *rest in zip(*(columns[n].tolist() for n in names), strict=True):
        cells = (frame - first_frame + 1, instrument, x + 1, y + 1, *rest, -1, -1, -1)
        yield ",".join(map(str, cells)) + "\n"


def measure(video: str, tracks: Tracks, phases: Phases | None) -> Measured:
    """The measures over the whole video, and then in each phase."""
    samples = samples_of(tracks.stretches)
    own_samples = _groups(samples, samples["instrument"])
    sightings = _groups(tracks.seen, tracks.instruments)
    # The hand is the side of the picture that an instrument points away from.
    hand_of = {
        number: "left"
        if np.mean(sightings[number]["tip"] - sightings[number]["entry"]).real > 0
        else "right"
        for number in own_samples
    }
    by_hand = {
        hand: one_at_a_time(
            samples[np.isin(samples["instrument"], [n for n in hand_of if hand_of[n] == hand])]
        )
        for hand in HANDS
    }
    other = dict(zip(HANDS, [by_hand[hand] for hand in HANDS[::-1]], strict=True))
    phase_ticks = _phase_ticks(tracks, phases) if phases else {}
    instruments, hands = [], []
    for phase, ticks in [(WHOLE_VIDEO, None), *phase_ticks.items()]:
        for number, own in own_samples.items():
            if len(own := _within(own, ticks)):
                side = SIDES[np.bincount(sightings[number]["side"]).argmax()]
                first, last = (own["tick"][[0, -1]] / RATE).tolist()
                values = measures(own, other[hand_of[number]]).values()
                cells = (video, phase, number, hand_of[number], side, first, last, *values)
                instruments.append(dict(zip(INSTRUMENT_COLUMNS, cells, strict=True)))
        for hand in HANDS:
            if len(own := _within(by_hand[hand], ticks)):
                count = len(np.unique(own["instrument"]))
                cells = (video, phase, hand, count, *measures(own, other[hand]).values())
                hands.append(dict(zip(HAND_COLUMNS, cells, strict=True)))
    return Measured(instruments, hands, by_hand, phase_ticks)


def _groups(rows: np.ndarray, keys: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(keys, kind="stable")
    names, starts = np.unique(keys[order], return_index=True)
    return dict(zip(names.tolist(), np.split(rows[order], starts[1:]), strict=False))


def _within(samples: np.ndarray, ticks: np.ndarray | None) -> np.ndarray:
    return samples if ticks is None else samples[np.isin(samples["tick"], ticks)]


def _phase_ticks(tracks: Tracks, phases: Phases) -> dict[str, np.ndarray]:
    """The ticks of each phase, in the order in which the phases begin."""
    frames = tracks.frames[np.isfinite(tracks.frames["time"])]
    if not len(frames):
        return {}
    ticks = np.arange(int(RATE * frames["time"][0]), int(RATE * (frames["time"][-1] + MAX_GAP)) + 1)
    names = phases(np.interp(ticks / RATE, frames["time"], frames["number"]), ticks / RATE)
    return {name: ticks[names == name] for name in dict.fromkeys(names) if name}
