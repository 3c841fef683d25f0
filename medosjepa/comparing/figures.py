"""The label-efficiency figure: test scores against the number of training videos."""

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from medosjepa.comparing.run_table import TRIVIAL, TableRow, with_caveats
from medosjepa.core.scores import score_info
from medosjepa.reporting.charts import class_colours
from medosjepa.reporting.figures import render_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANELS_IN_A_ROW = 2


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
    return render_figure(draw, (0.6 + 3.4 * columns, 2.7 * grid_rows + legend_inches), kind)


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
    axes.set(xlabel="labelled training videos", ylabel=score_info(key).label)
    axes.grid(alpha=0.25)
    return lines
