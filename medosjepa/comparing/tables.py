"""What `table` returns and writes: its cells, as Markdown, LaTeX and CSV, and its figure."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from medosjepa.comparing.figures import label_efficiency
from medosjepa.comparing.run_scores import Difference
from medosjepa.comparing.run_table import TRIVIAL, TableRow
from medosjepa.core.errors import UserError
from medosjepa.core.scores import format_score
from medosjepa.core.storage.csv_files import csv_bytes
from medosjepa.core.storage.outputs import UNEDITED, check_outputs, is_unedited, write_editable

_TABLES = ("table.csv", "table.md", "table.tex")
_CURVES = ("label-efficiency.png", "label-efficiency.pdf")
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At a row's start, these two would be taken for an option of the line break before them.
    "[": "{[}",
    "*": "{*}",
}


@dataclass(frozen=True)
class TableResult:
    out: Path
    files: list[Path]
    scores: list[str]  # the columns' keys
    rows: list[TableRow]
    warnings: list[str]


@dataclass(frozen=True)
class Grid:
    """One table's cells. The first row has the headings."""

    caption: str
    text_columns: int  # the columns after these hold numbers, one column a score
    rows: list[list[str]]


def grids(rows: Sequence[TableRow], keys: Sequence[str]) -> list[Grid]:
    """The table of scores and, if any runs are paired, that of their differences."""
    scores = [["backbone", "videos", "over", *keys]]
    for size, group in itertools.groupby(rows, lambda row: row.train_videos):
        first, *others = group
        for row in (first, *others):
            cells = [_score(key, row.metrics.get(key), row.spread.get(key)) for key in keys]
            scores.append([row.label, str(size), row.spread_over, *cells])
        scores.append([TRIVIAL, str(size), "", *(_score(k, first.best_baseline(k)) for k in keys)])
    tables = [
        _grid("Test scores, by the number of training videos", "± their standard deviation", scores)
    ]
    by_run = {row.run: row for row in rows}
    differences = [["backbone", "videos", "minus", "over", *keys]]
    for row in rows:
        if row.against and row.differences:
            other = by_run[row.against]
            same_size = other.train_videos == row.train_videos
            minus = other.label if same_size else f"{other.label}, {other.train_videos} video(s)"
            cells = [_difference(key, row.differences.get(key)) for key in keys]
            differences.append([row.label, str(row.train_videos), minus, row.interval_over, *cells])
    if len(differences) > 1:
        tables.append(_grid("Paired differences", "with their 95% interval", differences))
    return tables


def _grid(caption: str, variation: str, rows: list[list[str]]) -> Grid:
    """A table whose column "over" moves into the caption, unless the rows differ in it."""
    column = rows[0].index("over")
    overs = {row[column] for row in rows[1:]} - {""}
    if len(overs) > 1:
        return Grid(f"{caption}, {variation}.", column + 1, rows)
    caption += f", {variation} over {overs.pop()}." if overs else "."
    return Grid(caption, column, [row[:column] + row[column + 1 :] for row in rows])


def _score(key: str, mean: float | None, spread: float | None = None) -> str:
    return " ± ".join(format_score(key, value) for value in (mean, spread) if value is not None)


def _difference(key: str, difference: Difference | None) -> str:
    if difference is None:
        return ""
    text = format_score(key, difference.value, "+")
    if difference.low is None or difference.high is None:
        return text
    return f"{text} [{format_score(key, difference.low)}, {format_score(key, difference.high)}]"


def markdown(rows: Sequence[TableRow], keys: Sequence[str]) -> bytes:
    def escaped(text: str) -> str:  # an underscore inside a word means nothing to Markdown
        return re.sub(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    lines = []
    for grid in grids(rows, keys):
        count = grid.text_columns
        cells = [[*map(escaped, row[:count]), *row[count:]] for row in grid.rows]
        cells.insert(1, ["---"] * count + ["---:"] * len(keys))
        lines += [grid.caption, "", *(f"| {' | '.join(row)} |" for row in cells), ""]
    return "\n".join(lines).encode()


def latex(rows: Sequence[TableRow], keys: Sequence[str]) -> bytes:
    """A `tabular` for each table, which needs no package."""

    def escaped(text: str) -> str:  # TeX would also join two hyphens into a dash
        return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))

    def formula(text: str) -> str:
        return text and "$" + text.replace("±", r"\pm").replace(" [", r"\ [") + "$"

    lines = []
    for grid in grids(rows, keys):
        count = grid.text_columns
        headings, *body = grid.rows
        cells = [[*map(escaped, row[:count]), *map(formula, row[count:])] for row in body]
        lines += [
            f"% {grid.caption}",
            rf"\begin{{tabular}}{{{'l' * count}{'r' * len(keys)}}}",
            r"\hline",
            " & ".join(map(escaped, headings)) + r" \\",
            r"\hline",
            *(" & ".join(row) + r" \\" for row in cells),
            r"\hline",
            r"\end{tabular}",
            "",
        ]
    return "\n".join(lines).encode()


def csv(rows: Sequence[TableRow], keys: Sequence[str]) -> bytes:
    """A row for each run, with every number in a cell of its own."""
    folders = {row.run: row.folder for row in rows}
    columns: dict[str, list] = {
        "run": [row.folder for row in rows],
        "name": [row.name for row in rows],
        "caveats": ["; ".join(row.caveats) for row in rows],
        "backbone": [row.backbone for row in rows],
        "train_videos": [row.train_videos for row in rows],
        "spread_over": [row.spread_over for row in rows],
        "against": [folders[row.against] if row.against else "" for row in rows],
        "interval_over": [row.interval_over for row in rows],
    }
    for key in keys:
        differences = [row.differences.get(key) for row in rows]
        numbers: dict[str, list] = {
            key: [row.metrics.get(key) for row in rows],
            f"{key}_spread": [row.spread.get(key) for row in rows],
            f"{key}_trivial": [row.best_baseline(key) for row in rows],
            f"{key}_difference": [each and each.value for each in differences],
            f"{key}_low": [each and each.low for each in differences],
            f"{key}_high": [each and each.high for each in differences],
        }
        for heading, values in numbers.items():
            columns[heading] = [round(v, 6) if isinstance(v, float) else None for v in values]
    return csv_bytes(columns)


_WRITERS: dict[str, Callable[[Sequence[TableRow], Sequence[str]], bytes]] = {
    ".csv": csv,
    ".md": markdown,
    ".tex": latex,
    ".png": partial(label_efficiency, kind="png"),
    ".pdf": partial(label_efficiency, kind="pdf"),
}


def write_tables(
    out: Path, rows: Sequence[TableRow], keys: Sequence[str], warn: Callable[[str], None]
) -> list[Path]:
    """Writes the one file that `out` names, or else every kind into it as a folder."""
    if out.suffix.lower() in _WRITERS:
        files = [out]
    elif out.suffix[1:].isalpha() and not out.is_dir():
        raise UserError(f"Cannot write {out}. Name a folder, or a {', '.join(_WRITERS)} file.")
    else:
        has_curve = rows[0].train_videos != rows[-1].train_videos
        files = [out / name for name in (_TABLES + _CURVES if has_curve else _TABLES)]
    check_outputs(files, [], lambda _: None, UNEDITED)
    for path in files:
        write_editable(path, _WRITERS[path.suffix.lower()](rows, keys), warn)
    for path in {out / name for name in _CURVES} - {*files}:
        if is_unedited(path):  # an earlier table's, of other runs
            path.unlink()
    return files
