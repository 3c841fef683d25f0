"""`medosjepa table`: its options, and its tables in the terminal."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from typer import Argument, Option

from .. import options
from ..forwarding import run_workflow
from ..tables import new_table

if TYPE_CHECKING:
    from medosjepa.comparing.tables import TableResult


def table(
    runs: Annotated[list[Path], Argument(help="Folders that finetune wrote, the reference first.")],
    out: Annotated[
        Path | None,
        Option(help="A folder (runs/table), or one .csv, .md, .tex, .png or .pdf file."),
    ] = None,
    scores: Annotated[
        list[str] | None, Option(metavar="KEY,KEY", help="The columns. By default the main scores.")
    ] = None,
    spread: Annotated[
        str | None,
        Option(help="seeds, folds or videos. By default the first that a run has several of."),
    ] = None,
    predictions: Annotated[
        list[Path] | None,
        Option(help="Another tool's file or folder, to score on the first run's test labels."),
    ] = None,
    columns: options.Columns = None,
    time_unit: options.TimeUnit = None,
    label_fps: options.LabelFps = None,
    as_json: options.Json = False,
) -> None:
    """Set fine-tuning runs side by side, as CSV, Markdown and LaTeX, and plot label efficiency.

    Each row is named by its backbone, and by the settings or stored format in
    which the runs differ. If they differ in their number of training videos,
    label-efficiency.png and .pdf plot the scores against it.

    --predictions takes one file for each test video, with steps, single actions
    or risk. A sample without an answer counts as wrong, and scores that need
    each class's probability are left out.
    """
    run_workflow("table", locals(), _show)


def _show(result: "TableResult", console: Console) -> None:
    from medosjepa.comparing.tables import grids

    for grid in grids(result.rows, result.scores):
        console.print(grid.caption)
        widths = [max(map(len, column)) + 2 for column in zip(*grid.rows, strict=True)]
        count = grid.text_columns
        # The scores are split over as many tables as the terminal's width needs.
        at_once = max((console.width - sum(widths[:count])) // max(widths[count:]), 1)
        for start in range(count, len(widths), at_once):
            headings, *rows = (row[:count] + row[start : start + at_once] for row in grid.rows)
            shown = new_table(*headings)
            for column in shown.columns[count:]:
                column.no_wrap = True
            for row in rows:
                shown.add_row(*row)
            console.print(shown)
    console.print(f"Wrote {', '.join(map(str, result.files))}")
