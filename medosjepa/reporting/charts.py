"""The report's training curves and label ribbons, as PNG.

Users' names are not drawn: they go in the HTML, which can show any alphabet.
"""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLUMNS = 3  # panels in a row
_MAX_POINTS = 400  # of one curve
_WIDTH_INCHES = 10.8
_DOTS_PER_INCH = 100


@dataclass(frozen=True)
class Panel:
    """One plot, with a curve for each of its keys that the log has."""

    title: str
    keys: Sequence[str]
    logarithmic: bool = False  # takes effect if the values span over a factor of ten


def _figure(height_inches: float) -> "Figure":
    from matplotlib.figure import Figure  # slow to import, and most commands draw nothing

    return Figure((_WIDTH_INCHES, height_inches), _DOTS_PER_INCH)


def _png(figure: "Figure") -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png", metadata={"Software": None})
    return content.getvalue()


def _series(rows: Sequence[Mapping[str, Any]], key: str) -> np.ndarray:
    """(points, 2): the steps and values of one key. A long run's are averaged in groups."""
    points = np.array([(row["step"], row[key]) for row in rows if row.get(key) is not None])
    if len(points) <= _MAX_POINTS:
        return points
    return np.array([group.mean(0) for group in np.array_split(points, _MAX_POINTS)])


def curves(rows: Sequence[Mapping[str, Any]], panels: Sequence[Panel]) -> bytes | None:
    """A grid of plots of the log's rows by step, or None if it has no values for any panel yet."""
    plots = []
    for panel in panels:
        series = {key: _series(rows, key) for key in panel.keys}
        lines = {key: points for key, points in series.items() if len(points)}
        if lines:
            plots.append((panel, lines))
    if not plots:
        return None
    grid_rows = math.ceil(len(plots) / _COLUMNS)
    figure = _figure(2.9 * grid_rows)
    figure.subplots_adjust(
        left=0.06,
        bottom=0.16 / grid_rows,
        right=0.985,
        top=1 - 0.1 / grid_rows,
        wspace=0.24,
        hspace=0.42,
    )
    for position, (panel, lines) in enumerate(plots, 1):
        _draw_panel(figure.add_subplot(grid_rows, _COLUMNS, position), panel, lines)
    return _png(figure)


def _draw_panel(axes: "Axes", panel: Panel, lines: dict[str, np.ndarray]) -> None:
    for key, points in lines.items():
        axes.plot(*points.T, label=key, marker="." if len(points) < 30 else "", linewidth=1.3)
    values = np.concatenate(list(lines.values()))[:, 1]
    positive = values[values > 0]
    if panel.logarithmic and len(positive) and positive.max() > 10 * positive.min():
        axes.set_yscale("log", nonpositive="mask")
        axes.minorticks_off()
    elif values.min() >= 0:
        axes.set_ylim(0, 1.08 * values.max() or 1)
    axes.set_title(panel.title, fontsize=10, y=1.0)
    axes.set_xlabel("step", fontsize=8)
    axes.locator_params("x", nbins=5, integer=True)
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.25)
    if len(panel.keys) > 1:
        axes.legend(fontsize=7, framealpha=0.6)


def class_colours(count: int) -> list[str]:
    """A hex colour for each of `count` classes, with neighbouring classes easy to tell apart."""
    from matplotlib import colormaps
    from matplotlib.colors import to_hex

    if count > 20:  # golden-ratio steps spread any number of colours over the map
        return [to_hex(colormaps["turbo"](index * 0.382 % 1)) for index in range(count)]
    # tab20 alternates dark and light shades. The ten dark ones are used first.
    return [to_hex(colormaps["tab20"](2 * index % 20 + index // 10)) for index in range(count)]


def ribbons(times: np.ndarray, interval: float, rows: Mapping[str, Sequence[str | None]]) -> bytes:
    """A ribbon plot: bands of colour over one video's time. A gap in the samples stays white.

    Args:
        times: (N,) seconds, increasing.
        interval: The usual time between samples, in seconds.
        rows: For each band's caption, a colour for each sample, or None for white.
    """
    figure = _figure(0.5 + 0.3 * len(rows))
    axes = figure.add_axes((0.075, 0.42 / figure.get_figheight(), 0.91, 0.56))
    unit = "minutes" if times[-1] - times[0] > 300 else "seconds"
    unit_seconds = 60 if unit == "minutes" else 1
    # A sample is drawn up to the next one, unless samples are missing for a visible stretch.
    gaps = np.diff(times, append=times[-1] + interval)
    max_gap = max(1.5 * interval, np.ptp(times) / 200)
    ends = times + np.where(gaps > max_gap, interval, gaps)
    for band, colours in enumerate(rows.values()):
        shown = [index for index, colour in enumerate(colours) if colour is not None]
        spans = [(times[i] / unit_seconds, (ends[i] - times[i]) / unit_seconds) for i in shown]
        faces = [str(colours[i]) for i in shown]
        axes.broken_barh(spans, (band - 0.42, 0.84), facecolors=faces, antialiased=False)
    axes.set_yticks(range(len(rows)), list(rows), fontsize=9)
    axes.set(xlim=(times[0] / unit_seconds, ends[-1] / unit_seconds), ylim=(len(rows) - 0.5, -0.5))
    axes.tick_params("x", labelsize=8)
    axes.set_xlabel(unit, fontsize=8, labelpad=1)
    return _png(figure)
