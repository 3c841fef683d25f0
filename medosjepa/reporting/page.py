"""The report's page: one HTML file that works offline.

All text is escaped here, and absolute paths are cut down to their last name.
"""

import base64
import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

import cv2
import numpy as np

from medosjepa.core.scores import SCORES, format_score
from medosjepa.core.storage.files import write_atomically
from medosjepa.reporting.paths import without_folders
from medosjepa.video.frames import Pixels

REPORT_FILE = "report.html"
_SHADE = (1.5, 0.9, 0.5)  # of a matrix's cell: red, green and blue are 255 minus this a percent
Cell = str | float | list[float] | None
Scores = Mapping[str, Cell]  # by key

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2530; background: #fff;
       max-width: 1080px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h2 { margin-top: 1.8em; border-bottom: 1px solid #d5dae0 }
img { max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: .8em 0;
        display: block; overflow-x: auto; overflow-wrap: normal }
th, td { padding: .2em .8em; text-align: right; border-bottom: 1px solid #e6e9ed }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
summary { cursor: pointer; margin: .5em 0 }
.warning { background: #fff4d6; border-left: 4px solid #d99a00; padding: .5em .8em }
.row { display: flex; gap: 8px; margin: 8px 0 }
figure { margin: 0; flex: 0 1 168px } figure img { width: 100%; display: block }
figcaption { font-size: 12px; color: #55606c }
.key { margin-right: 1.2em; display: inline-block }
.key i { display: inline-block; width: .9em; height: .9em; margin-right: .3em }
</style>
"""


def _shown(text: str) -> str:
    return escape(without_folders(text))


def _cell_text(value: Cell, key: str = "") -> str:
    """A cell's text, blank for NaN and None. Floats are rounded as the score `key`, or percent."""
    if isinstance(value, list):
        return " / ".join(_cell_text(each, key) for each in value)
    if isinstance(value, float):
        return "" if math.isnan(value) else format_score(key, value)
    return "" if value is None else str(value)


def _table_html(lines: Iterable[str]) -> str:
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _image_html(content: bytes, kind: str, description: str) -> str:
    encoded = base64.b64encode(content).decode()
    return f'<img alt="{_shown(description)}" src="data:image/{kind};base64,{encoded}">'


class Page:
    """A report under construction. Each method but `content` and `save` appends to its end."""

    def __init__(self, title: str, warnings: Iterable[str]) -> None:
        self._parts = [_HEAD, f"<title>{_shown(title)}</title>", f"<h1>{_shown(title)}</h1>"]
        for warning in warnings:
            self.warning(warning)

    def warning(self, text: str) -> None:
        self._parts.append(f'<p class="warning">{_shown(text)}</p>')

    def links(self, files: Mapping[str, str]) -> None:
        """Links to other pages in the same folder, from their titles to their files' names."""
        self._parts += (
            f'<p><a href="{escape(name)}">{_shown(title)}</a></p>' for title, name in files.items()
        )

    def section(self, heading: str, explanation: str) -> None:
        self._parts.append(f"<h2>{_shown(heading)}</h2>")
        self.text(explanation)

    def text(self, text: str) -> None:
        self._parts.append(f"<p>{_shown(text)}</p>")

    def table(
        self, headings: Sequence[str], rows: Iterable[Sequence[Cell]], folded_as: str = ""
    ) -> None:
        """A table. With `folded_as`, it is hidden behind that caption until clicked."""
        lines = ["".join(f"<th>{_shown(heading)}</th>" for heading in headings)]
        lines += ("".join(f"<td>{_shown(_cell_text(cell))}</td>" for cell in row) for row in rows)
        table = _table_html(lines)
        if folded_as:
            table = f"<details><summary>{_shown(folded_as)}</summary>{table}</details>"
        self._parts.append(table)

    def scores(
        self,
        columns: Mapping[str, Scores] | Sequence[tuple[str, Scores]],
        folded_as: str = "",
        keys: Sequence[str] = (),
    ) -> None:
        """A table with a column for each named set of scores, and a row for each key.

        Give the columns as pairs if two may have one name. By default every key is shown.
        """
        pairs = columns.items() if isinstance(columns, Mapping) else columns
        names, sets = zip(*pairs, strict=True)
        keys = keys or list(dict.fromkeys(key for scores in sets for key in scores))
        rows = ([key, *(_cell_text(scores.get(key), key) for scores in sets)] for key in keys)
        self.table(["score", *names], rows, folded_as)
        if not folded_as:
            labels = ([key, SCORES[key].label] for key in keys if key in SCORES)
            self.table(["score", "meaning"], labels, "What the scores are")

    def matrix(self, names: Sequence[str], percents: np.ndarray) -> None:
        """A square table of percentages, shaded by value. Its columns go by their rows' numbers."""
        lines = ["<th></th>" + "".join(f"<th>{n}</th>" for n in range(1, len(names) + 1))]
        for number, (name, row) in enumerate(zip(names, percents, strict=True), 1):
            shades = (bytes(round(255 - value * fall) for fall in _SHADE).hex() for value in row)
            cells = (
                f'<td style="background: #{shade}">{value:.0f}</td>'
                for shade, value in zip(shades, row, strict=True)
            )
            lines.append(f"<td>{number}. {_shown(name)}</td>{''.join(cells)}")
        self._parts.append(_table_html(lines))

    def image(self, png: bytes, description: str) -> None:
        self._parts.append(f"<p>{_image_html(png, 'png', description)}</p>")

    def frames(self, row: Iterable[tuple[Pixels | bytes, str]]) -> None:
        """A row of thumbnails, as RGB or as JPEG files, each with its caption."""
        self._parts.append('<div class="row">')
        for pixels, caption in row:
            if not isinstance(pixels, bytes):
                pixels = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].tobytes()
            image = _image_html(pixels, "jpeg", caption or "frame")
            figcaption = f"<figcaption>{_shown(caption)}</figcaption>"
            self._parts.append(f"<figure>{image}{figcaption}</figure>")
        self._parts.append("</div>")

    def key(self, colours: Mapping[str, str]) -> None:
        """A legend, from names to CSS colours."""
        entries = (
            f'<span class="key"><i style="background: {escape(colour)}"></i>{_shown(name)}</span>'
            for name, colour in colours.items()
        )
        self._parts.append(f"<p>{''.join(entries)}</p>")

    def content(self) -> bytes:
        # The page may quote a file's name, which need not be valid Unicode.
        return "\n".join(self._parts).encode(errors="replace")

    def save(self, folder: Path, name: str = REPORT_FILE) -> None:
        write_atomically(folder / name, self.content())
