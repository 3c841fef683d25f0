"""The report of `instruments`."""

import math
from collections.abc import Sequence

from medosjepa.measuring.tables import Row
from medosjepa.reporting.page import Cell, Page

MAX_FIGURES = 40  # videos; the tables have them all
_MAX_ROWS = 200
# The measures' columns, each with its heading and its decimals.
_SHOWN = {
    "time_in_view_s": ("in view, s", 1),
    "path_length_heights": ("path, heights", 2),
    "mean_speed_heights_per_s": ("speed, heights/s", 3),
    "idle_share": ("idle share", 2),
    "movements": ("movements", 0),
    "spectral_arc_length": ("SPARC", 2),
    "log_dimensionless_jerk": ("log jerk", 1),
    "working_area_square_heights": ("area, heights²", 3),
    "bimanual_correlation": ("hands' correlation", 2),
    "both_moving_share": ("both moving", 2),
}


def add_introduction(page: Page) -> None:
    page.text(
        "A model found these instruments. Lengths are in heights of the picture, with the camera's "
        "motion taken out. They are not millimetres: they grow as the scope comes closer, and miss "
        "motion along its axis. Smoothness is averaged over movements, and lower is rougher. A "
        "hand is the side of the picture that an instrument comes from."
    )


def add_measures(page: Page, rows: Sequence[Row], keys: Sequence[str], folded_as: str = "") -> None:
    """A table of the rows' measures, after their cells of `keys`."""
    if not rows:
        return
    headings = [*keys, *(heading for heading, _ in _SHOWN.values())]
    page.table(
        headings,
        [[*(row[key] for key in keys), *_cells(row)] for row in rows[:_MAX_ROWS]],
        folded_as,
    )
    if len(rows) > _MAX_ROWS:
        page.text(f"These are the first {_MAX_ROWS} of {len(rows)} rows. The CSV files have all.")


def _cells(row: Row) -> list[Cell]:
    return [
        "" if math.isnan(row[key]) else f"{row[key]:.{decimals}f}"
        for key, (_, decimals) in _SHOWN.items()
    ]
