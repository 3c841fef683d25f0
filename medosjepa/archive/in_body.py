"""Finding the stretches of a training copy in which the scope is inside the body.

Tissue is red, orange or pink. The theatre, the drapes, gauze and the inside of a port are not.
"""

from collections.abc import Sequence

import numpy as np

from medosjepa.archive.sketch import COLOUR_BINS, COLOURS_FILE
from medosjepa.archive.store import PreparedCopy
from medosjepa.core.indices import run_bounds

_TISSUE_HUES = [7, 0, 1]  # of the eight: magenta, red and orange
# Shares of the picture's middle. Smoke or a specimen bag leaves about half of it to tissue.
_OUTSIDE_BELOW = 0.3
_INSIDE_ABOVE = 0.6
_MIN_INSIDE_SHARE = 0.1  # of a case. One with less is not of tissue, as on a training bench


def _tissue_shares(copy: PreparedCopy) -> np.ndarray:
    """(N,), for each row of the copy's colours."""
    histograms = copy.load_array(COLOURS_FILE)["histogram"].reshape(-1, *COLOUR_BINS)
    return np.square(histograms[:, _TISSUE_HUES, 1:] / np.float32(255)).sum((1, 2, 3))


def in_body_rows(parts: Sequence[PreparedCopy]) -> list[np.ndarray]:
    """For each part of a case, (K, 2) stretches: their first rows, and one past their last.

    A case that hardly shows tissue is kept whole, as is one whose copies have no colours.
    """
    if all((copy.folder / COLOURS_FILE).exists() for copy in parts):
        shares = list(map(_tissue_shares, parts))
        if np.mean(np.concatenate(shares) > _INSIDE_ABOVE) >= _MIN_INSIDE_SHARE:
            return list(map(_stretches, parts, shares))
    return [np.array([[0, copy.summary.frames]]) for copy in parts]


def _stretches(copy: PreparedCopy, tissue: np.ndarray) -> np.ndarray:
    colours = copy.load_array(COLOURS_FILE)
    # Colours are sampled once a second, and the scope may leave at any time in between.
    is_inside = tissue >= _OUTSIDE_BELOW
    starts, ends = run_bounds(is_inside)
    is_kept = is_inside[starts]
    starts, ends = starts[is_kept], ends[is_kept]
    last_rows = np.where(ends == len(colours), copy.summary.frames - 1, colours["row"][ends - 1])
    return np.stack([colours["row"][starts], last_rows + 1], 1)
