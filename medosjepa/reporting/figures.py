"""A timeline and label efficiency: figures that stand alone, and so hold users' names."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from medosjepa.core.text import printable
from medosjepa.evaluation.run_table import TableRow, with_caveats
from medosjepa.inference.segments import Segment, clock_text, seconds_by_step
from medosjepa.reporting.charts import class_colours
from medosjepa.reporting.tables import TRIVIAL
from medosjepa.video.drawings import marked_as_drawn

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# A name with dollar signs must not be read as a formula. Journals ask for TrueType fonts in a PDF.
_STYLE = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42, "font.size": 9}
_PANELS_IN_A_ROW = 2
_MAX_TIMELINE_INCHES = 30


def _render(draw: Callable[["Figure"], None], inches: tuple[float, float], kind: str) -> bytes:
    """The figure that `draw` fills, as a file of this kind: "png" or "pdf"."""
    from matplotlib import rc_context  # slow to import, and most commands draw nothing
    from matplotlib.figure import Figure

    content = io.BytesIO()
    with rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(inches, dpi=150, layout="constrained")
        draw(figure)
        figure.savefig(content, format=kind)
    return marked_as_drawn(content.getvalue())


def _shortened(name: str, length: int) -> str:
    name = printable(name)
    return name if len(name) <= length else f"{name[: length - 1]}…"


def timeline(video: str, segments: Sequence[Segment], steps: Sequence[str]) -> bytes:
    """A PNG of one video's predicted steps: all on one ribbon, and then each on its own line."""
    colours = dict(zip(steps, class_colours(len(steps)), strict=True))
    seconds = seconds_by_step(segments, steps)
    shown = list(dict.fromkeys(segment.step for segment in segments))  # in order of appearance
    unit, unit_seconds = ("minutes", 60) if segments[-1].end > 300 else ("seconds", 1)

    def draw(figure: "Figure") -> None:
        axes = figure.add_subplot()
        for line, step in enumerate(shown, 1):
            own = [each for each in segments if each.step == step]
            spans = [(s.start / unit_seconds, (s.end - s.start) / unit_seconds) for s in own]
            for top in (-0.6, line - 0.35):
                axes.broken_barh(spans, (top, 0.7), facecolors=colours[step], antialiased=False)
        labels = [f"{_shortened(step, 40)}  {clock_text(seconds[step])}" for step in shown]
        axes.set_yticks(range(1, len(shown) + 1), labels)
        axes.set_xlim(segments[0].start / unit_seconds, segments[-1].end / unit_seconds)
        axes.set(ylim=(len(shown) + 0.6, -0.8), xlabel=unit, axisbelow=True)
        axes.set_title(f"{_shortened(video, 60)}: predicted steps", loc="left")
        axes.tick_params("y", length=0)
        axes.spines[["top", "left", "right"]].set_visible(False)
        axes.grid(axis="x", alpha=0.25)

    return _render(draw, (9, min(1.1 + 0.28 * len(shown), _MAX_TIMELINE_INCHES)), "png")


def label_efficiency(rows: Sequence[TableRow], keys: Sequence[str], kind: str) -> bytes:
    """Each score against the number of training videos, with a line for each name of `rows`."""
    columns = min(len(keys), _PANELS_IN_A_ROW)
    grid_rows = math.ceil(len(keys) / columns)
    names = list(dict.fromkeys(row.name for row in rows))
    marked = [
        with_caveats(name, [each for row in rows if row.name == name for each in row.caveats])
        for name in names
    ]

    def draw(figure: "Figure") -> None:
        for position, key in enumerate(keys, 1):
            axes = figure.add_subplot(grid_rows, columns, position)
            lines = _draw_score(axes, rows, names, key)
        # Matplotlib would leave out a label that starts with an underscore.
        labels = [" " + textwrap.fill(name, 40) for name in (*marked, TRIVIAL)]
        figure.legend(lines, labels, loc="outside lower center", ncols=columns, frameon=False)

    legend_inches = 0.25 * math.ceil((len(names) + 1) / columns)
    return _render(draw, (0.6 + 3.4 * columns, 2.7 * grid_rows + legend_inches), kind)


def _draw_score(axes: "Axes", rows: Sequence[TableRow], names: list[str], key: str) -> list:
    """One panel of `label_efficiency`. It gives each name's line, and then the trivial answer's."""
    trivial = {row.train_videos: row.best_baseline(key) for row in reversed(rows)}
    sizes = sorted(trivial)
    logarithmic = sizes[-1] >= 8 * sizes[0]
    lines: list = []
    for number, (name, colour) in enumerate(zip(names, class_colours(len(names)), strict=True)):
        own = [row for row in rows if row.name == name and key in row.metrics]
        # The lines are moved a little apart, so that no error bar hides another.
        shift = 0.04 * (number - (len(names) - 1) / 2) / len(names)
        counts = np.array([row.train_videos for row in own])
        lines.append(
            axes.errorbar(
                counts * (1 + 3 * shift) if logarithmic else counts + shift * np.ptp(sizes),
                [row.metrics[key] for row in own],
                [row.spread.get(key, math.nan) for row in own],
                color=colour,
                marker="os^Dv"[number % 5],
                markersize=4,
                capsize=3,
            )
        )
    values = [math.nan if (value := trivial[size]) is None else value for size in sizes]
    lines += axes.plot(sizes, values, "--", color="grey")
    if logarithmic:
        axes.set_xscale("log")
    axes.set_xticks(sizes, map(str, sizes))
    axes.minorticks_off()
    axes.set(xlabel="labelled training videos", ylabel=key)
    axes.grid(alpha=0.25)
    return lines
