"""Finding the stretches of a training copy in which the scope is inside the body.

Tissue is red, orange or pink. The theatre, the drapes, gauze and the inside of a port are not.
"""

import numpy as np

from medosjepa.archive.sketch import COLOUR_BINS, COLOURS_FILE
from medosjepa.archive.store import PreparedCopy
from medosjepa.core.indices import run_bounds

_TISSUE_HUES = [7, 0, 1]  # of the eight: magenta, red and orange
# Shares of the picture's middle. Smoke or a specimen bag leaves about half of it to tissue.
_OUTSIDE_BELOW = 0.3
_INSIDE_ABOVE = 0.6
_MIN_INSIDE_SHARE = 0.1  # of a recording. One with less is not of tissue, as on a training bench


def in_body_rows(copy: PreparedCopy) -> np.ndarray:
    """(K, 2) stretches of the frame table: each one's first row, and one past its last.

    A recording that hardly shows tissue is kept whole, as is a copy that has no colours.
    """
    whole = np.array([[0, copy.summary.frames]])
    if not (copy.folder / COLOURS_FILE).exists():
        return whole
    colours = copy.load_array(COLOURS_FILE)
    roots = colours["histogram"].reshape(-1, *COLOUR_BINS)[:, _TISSUE_HUES, 1:] / np.float32(255)
    tissue = np.square(roots).sum((1, 2, 3))
    if np.mean(tissue > _INSIDE_ABOVE) < _MIN_INSIDE_SHARE:
        return whole
    # Colours are sampled once a second, and the scope may leave at any time in between.
    is_inside = tissue >= _OUTSIDE_BELOW
    starts, ends = (bounds[is_inside[run_bounds(is_inside)[0]]] for bounds in run_bounds(is_inside))
    last_rows = np.where(ends == len(colours), copy.summary.frames - 1, colours["row"][ends - 1])
    return np.stack([colours["row"][starts], last_rows + 1], 1)
