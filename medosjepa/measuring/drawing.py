"""Drawing instruments' tracks: over their video, and as the figures of the report."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import cv2
import numpy as np

from medosjepa.archive.concealing import Conceal
from medosjepa.measuring.metrics import IDLE_SPEED, RATE
from medosjepa.measuring.tables import HANDS, Measured, track_columns
from medosjepa.measuring.tracks import Tracks
from medosjepa.reporting.charts import class_colours
from medosjepa.reporting.figures import render_figure, shortened
from medosjepa.tracking.trails import TRAIL_SECONDS, colour_of
from medosjepa.video.frames import Frame, Pixels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_HEIGHT = 720  # pixels of an overlay
_HEAT_CELLS = 36  # down the picture
_TRAIL_SAMPLES = 60 * RATE  # a longer trail is a tangle
_MAX_POINTS = 2000  # of a curve of speed
_HAND_COLOURS = {"left": "#1f77b4", "right": "#ff7f0e"}


def drawn_frames(
    frames: Iterable[Frame], tracks: Tracks, conceal: Conceal
) -> Iterator[tuple[float, Pixels]]:
    """Each frame's time, and its pixels with each instrument's box, number, tip and trail."""
    width, height = tracks.frames["size"][0] / max(tracks.frames["size"][0, 1] / _MAX_HEIGHT, 1)
    size = (max(round(width), 2), max(round(height), 2))
    line = max(round(height / 300), 1)
    for frame, row in zip(frames, tracks.frames, strict=False):
        earliest = tracks.frames["time"].searchsorted(row["time"] - TRAIL_SECONDS)
        first = tracks.frames["number"][earliest] if row["follows"] else row["number"]
        recent = track_columns(
            tracks, slice(*tracks.seen["number"].searchsorted([first, row["number"] + 1]))
        )
        scale = np.divide(size, row["size"])
        tips = np.rint(np.stack([recent["tip_x"], recent["tip_y"]], 1) * scale).astype(np.int32)
        canvas = conceal(frame.pixels(size), frame.time, frame.number).copy()
        for index in np.flatnonzero(recent["frame"] == row["number"]):
            number = int(recent["instrument"][index])
            colour = colour_of(number - 1)
            box = np.array([recent[name][index] for name in ("box_x", "box_y", "box_w", "box_h")])
            trail = tips[recent["instrument"] == number]
            cv2.rectangle(canvas, np.rint(box * np.tile(scale, 2)).astype(int).tolist(), colour)
            cv2.polylines(canvas, [trail], False, colour, line, cv2.LINE_AA)
            cv2.circle(canvas, tips[index].tolist(), 4 * line, colour, cv2.FILLED, cv2.LINE_AA)
            place = (tips[index] + (7 * line, -7 * line)).tolist()
            cv2.putText(canvas, str(number), place, 0, 0.5 * line, colour, line, cv2.LINE_AA)
        yield frame.time, canvas


def video_figure(tracks: Tracks, measured: Measured) -> bytes:
    """A PNG of the tips' trails, their heat map and a timeline. It shows nothing of the footage."""

    def draw(figure: "Figure") -> None:
        layout = [["trails", "heat"], ["time", "time"]] if measured.hands else [["trails", "heat"]]
        axes = figure.subplot_mosaic(layout, height_ratios=[1.5, 1][: len(layout)])  # type: ignore[arg-type]
        _draw_places(axes["trails"], axes["heat"], tracks)
        if measured.hands:
            _draw_timeline(axes["time"], measured)

    return render_figure(draw, (7.2, 4.4 if measured.hands else 2.6), "png")


def _draw_places(trails: "Axes", heat: "Axes", tracks: Tracks) -> None:
    width, height = tracks.frames["size"][0]
    aspect = width / height
    tips = tracks.seen["tip"]
    times = tracks.frames["time"][tracks.frames["number"].searchsorted(tracks.seen["number"])]
    title = "Tips"
    if tracks.stretches:
        minutes = (np.nan_to_num(times) // 60).astype(int)
        busiest = np.bincount(minutes - minutes.min()).argmax() + minutes.min()
        is_long = np.ptp(times) > 120
        title = f"Trails in minute {busiest + 1}" if is_long else "Trails"
        for number, span, _ in tracks.stretches:
            own = slice(*times.searchsorted([span[0], np.nextafter(span[-1], np.inf)]))
            trail = tips[own][
                (tracks.instruments[own] == number) & ((minutes[own] == busiest) | (not is_long))
            ]
            if len(trail):
                trails.plot(
                    trail.real, trail.imag, color=np.divide(colour_of(number - 1), 255), lw=0.7
                )
    else:
        trails.plot(tips.real, tips.imag, ".", color=np.divide(colour_of(0), 255), ms=2)
    bins = (_HEAT_CELLS, max(round(_HEAT_CELLS * aspect), 1))
    counts = np.histogram2d(tips.imag, tips.real, bins, [(0, 1), (0, aspect)])[0]
    blurred = cv2.GaussianBlur(counts, (0, 0), 1)
    heat.imshow(np.sqrt(blurred), "magma", extent=(0, aspect, 1, 0), interpolation="bilinear")
    for axes, text in ((trails, title), (heat, "Where the tips were")):
        axes.set(xlim=(0, aspect), ylim=(1, 0), aspect=1, xticks=[], yticks=[], facecolor="#1c2530")
        axes.set_title(text, fontsize=9)


def _draw_timeline(axes: "Axes", measured: Measured) -> None:
    """Each hand's speed, the left's upwards and the right's downwards, over the phases."""
    ticks = np.concatenate(
        [*(each["tick"] for each in measured.samples.values()), *measured.phases.values()]
    )
    unit, per_unit = ("minutes", 60 * RATE) if np.ptp(ticks) > 300 * RATE else ("seconds", RATE)
    edges = np.arange(ticks.min(), ticks.max() + 2, np.ptp(ticks) // _MAX_POINTS + 1)
    for hand, sign in zip(HANDS, (1, -1), strict=True):
        samples = measured.samples[hand]
        counts = np.histogram(samples["tick"], edges)[0]
        speeds = np.histogram(samples["tick"], edges, weights=samples["speed"])[0] / counts.clip(1)
        shown = np.where(counts, sign * speeds.clip(IDLE_SPEED / 2), np.nan)
        axes.fill_between(
            edges[:-1] / per_unit,
            shown,
            color=_HAND_COLOURS[hand],
            lw=0,
            label=f"{hand} hand",
            zorder=2,
        )
    colours = class_colours(len(measured.phases) + 2)[2:]
    for (phase, own), colour in zip(measured.phases.items(), colours, strict=True):
        runs = np.split(own, np.flatnonzero(np.diff(own) > 1) + 1)
        spans = [(run[0] / per_unit, len(run) / per_unit) for run in runs]
        axes.broken_barh(
            spans,
            (0, 1),
            transform=axes.get_xaxis_transform(),
            color=colour,
            alpha=0.25,
            lw=0,
            label=" " + shortened(phase, 28),
        )
    axes.yaxis.set_major_formatter(lambda speed, _: f"{abs(speed):.2g}")
    axes.set(xlim=edges[[0, -1]] / per_unit, xlabel=unit, ylabel="heights a second")
    axes.legend(
        fontsize=6,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        ncols=1 + len(colours) // 12,
    )
