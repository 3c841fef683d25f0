"""A figure of one video's steps over time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from medosjepa.core.text import clock_text
from medosjepa.prediction.segments import Segment, seconds_by_step
from medosjepa.reporting.charts import class_colours
from medosjepa.reporting.figures import render_figure, shortened

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_TIMELINE_INCHES = 30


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
        labels = [f"{shortened(step, 40)}  {clock_text(seconds[step])}" for step in shown]
        axes.set_yticks(range(1, len(shown) + 1), labels)
        axes.set_xlim(segments[0].start / unit_seconds, segments[-1].end / unit_seconds)
        axes.set(ylim=(len(shown) + 0.6, -0.8), xlabel=unit, axisbelow=True)
        axes.set_title(f"{shortened(video, 60)}: predicted steps", loc="left")
        axes.tick_params("y", length=0)
        axes.spines[["top", "left", "right"]].set_visible(False)
        axes.grid(axis="x", alpha=0.25)

    return render_figure(draw, (9, min(1.1 + 0.28 * len(shown), _MAX_TIMELINE_INCHES)), "png")
