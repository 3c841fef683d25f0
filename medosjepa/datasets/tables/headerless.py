"""Tables without a header, such as Audacity's and ELAN's, whose cells show what they hold."""

from pathlib import Path

import numpy as np

from medosjepa.core.errors import UserError
from medosjepa.core.keys import column_name
from medosjepa.datasets.episode import NotLabels
from medosjepa.datasets.tables.csv_table import SEPARATORS, first_lines, parse_csv, split_line
from medosjepa.datasets.tables.headings import EDGES, PLAIN_EDGES, STATUSES, VIDEO, is_label_heading
from medosjepa.datasets.tables.layout import TIME_ROLES, Layout
from medosjepa.datasets.tables.reshaping import is_picture
from medosjepa.datasets.tables.table import Table, count_filled, is_time


def read_headerless(path: Path, text: str, layout: Layout) -> Table:
    """The table in `text`, under headings that the layout gives or that its cells suggest."""
    refusal = (
        f"{path} has no header row with time or frame, and a column such as step. Add one, or name "
        "the columns by heading or by position, as in --columns start=Onset,step=3."
    )
    last_line = text.rstrip(f" \r\n{SEPARATORS}").rpartition("\n")[2]
    # A comma comes last, since it may be a decimal mark beside any other separator.
    separator = next((s for s in "\t;,| " if len(split_line(last_line, s)) > 1), None)
    last_cells = split_line(last_line, separator or ",")
    position = next((i for i, cell in enumerate(last_cells) if _is_time(cell)), None)
    if not separator or position is None:
        raise NotLabels(refusal)
    lines = [split_line(line, separator) for line in first_lines(text)]
    is_data = [len(cells) > max(position, 1) and _is_time(cells[position]) for cells in lines]
    if not any(is_data):
        raise NotLabels(refusal)
    above = is_data.index(True)
    # A first row whose time is mistyped must be reported, and not passed over as a title.
    while (
        above and len(lines[above - 1]) == len(last_cells) and any(map(_is_time, lines[above - 1]))
    ):
        above -= 1
    width = max(map(len, [*lines[above:], last_cells]))
    names = [f"column {number + 1}" for number in range(width)]
    if layout.headings:
        names[: len(layout.headings)] = layout.headings
    elif not layout.columns.keys() & {*TIME_ROLES}:
        # A full line above the data is a header in words that we do not know, not a title.
        for cells in lines[:above]:
            if count_filled(cells) >= count_filled(lines[above]):
                if _is_wide(cells, lines[above], layout):
                    refusal = (
                        f"{path} seems to have a row for each video and a column for each step's "
                        "time. Give each step a row, under video, start, step and perhaps end."
                    )
                raise NotLabels(f"{refusal} Its columns are: {', '.join(cells[:30])}.")
        table = parse_csv(path, text, separator, above, names)
        if not (guessed := _guess_headings(table)):
            raise NotLabels(refusal)
        if _holds_durations(table, guessed):
            guessed[guessed.index("end")] = "duration"
        names = guessed
    return parse_csv(path, text, separator, above, names)


def _is_time(cell: str) -> bool:
    return is_time(cell) or is_picture(cell)


def _is_status(values: set[str]) -> bool:
    has_both = len(set(map(EDGES.get, values))) == 2
    return values <= STATUSES.keys() or (values <= PLAIN_EDGES.keys() and has_both)


def _is_wide(header: list[str], row: list[str], layout: Layout) -> bool:
    """Whether a row is a video's name and then several times."""
    names_video = column_name(header[0]) in VIDEO or layout.is_video(row[0])
    times = len(list(filter(is_time, row[1:])))
    return names_video and times > 1 and (times > 3 or times == count_filled(row[1:]))


def _holds_durations(table: Table, names: list[str]) -> bool:
    """Whether the second of two columns of times, guessed to be "end", leads to the next start."""
    if not {"start", "end"} <= {*names} or "duration" in names:
        return False
    place = {name: number for number, name in enumerate(names, 1)}
    start, second = (table.seconds(table.positions[str(place[n])]) for n in ("start", "end"))
    as_ends, as_durations = (
        np.isin(ends[ends > start].round(2), start.round(2)).sum()
        for ends in (second, start + second)
    )
    if as_durations <= max(as_ends, 1) or 2 * as_durations < len(start) or (start == second).all():
        return False
    if (second <= start).any():  # they cannot be ends
        return True
    video = f",video={place['video']}" if "video" in place else ""
    flag = f"--columns start={place['start']},duration={place['end']},step={place['label']}{video}"
    raise UserError(
        f"{table.path} has no header, and its column {place['end']} may hold durations or ends. "
        f"Add a header, or give {flag}, or the same with end for duration."
    )


def _guess_headings(table: Table) -> list[str] | None:
    """Headings for: a tier or a video, a start, an end and a duration, and last a label."""
    filled = [name for name, cells in table.columns.items() if any(cells)]
    firsts = {name: next(filter(None, table.columns[name])) for name in filled}
    times = [name for name in filled if _is_time(firsts[name])]
    texts = [name for name in filled if name not in times]
    if not texts:  # the classes are numbers
        texts = [times.pop()]
    statuses = [name for name in texts[1:] if _is_status(table.values(name))][:1]
    texts = [name for name in texts if name not in statuses]
    # ELAN can write each time in two ways, side by side.
    times = [name for name in times if (":" in firsts[name]) == (":" in firsts[times[0]])]
    before = (
        [name for name in texts if filled.index(name) < filled.index(times[0])] if times else []
    )
    after = [name for name in texts if name not in before]
    if not 1 <= len(times) <= 3 or len(after) > 1 or len(before) > (2 if after else 1):
        return None
    if len(times) == 3:
        start, end, duration = map(table.seconds, times)
        if not np.allclose(end - start, duration, atol=0.01):
            return None
    start_heading = "frame" if is_picture(firsts[times[0]]) else "start"
    names = dict(zip(times, [start_heading, "end", "duration"], strict=False))
    names[(after or before)[-1]] = "label"
    names |= dict.fromkeys(statuses, "status")
    if before and after:
        is_tier = any(is_label_heading(column_name(cell)) for cell in table.values(before[0]))
        # ELAN puts a participant, who is often nobody, between the tier and the times.
        is_elans = list(table.columns).index(times[0]) == 2
        names[before[0]] = "tier" if is_tier or is_elans else "video"
    return [names.get(name, f"unnamed {number}") for number, name in enumerate(table.columns, 1)]
