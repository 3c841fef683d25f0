"""Tracks against true boxes: whether tips lie in them, and the field's scores of object tracking.

HOTA is by Luiten et al. (IJCV 2021), MOTA by Bernardin and Stiefelhagen (2008), and IDF1 by
Ristani et al. (2016). Videos are pooled as TrackEval pools them.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
from pycocotools.mask import iou
from scipy.optimize import linear_sum_assignment

from medosjepa.evaluation.scoring import Scores
from medosjepa.measuring.labels import Truth
from medosjepa.measuring.tables import track_columns
from medosjepa.measuring.tracks import Tracks

_MIN_IOU = 0.5 - 1e-9
_HOTA_IOUS = np.arange(1, 20) / 20 - 1e-9


class _Frame(NamedTuple):
    true: np.ndarray  # (n,), identities counted from 0
    found: np.ndarray  # (m,), likewise
    overlaps: np.ndarray  # (n, m), IoU


class BoxScorer:
    """Adds up the counts of one video after another."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._hota = np.zeros((2, len(_HOTA_IOUS)))  # the matches, and their summed association

    def add(self, tracks: Tracks, truth: Truth) -> None:
        columns = track_columns(tracks)
        tips = np.stack([columns["tip_x"], columns["tip_y"]], 1) + 0.5
        boxes = np.stack([columns[name] for name in ("box_x", "box_y", "box_w", "box_h")], 1)
        known: dict[float, int] = {}
        frames = []
        for frame in tracks.frames:
            if (true := truth(frame)) is None:
                continue
            rows = slice(*np.searchsorted(columns["frame"], frame["number"] + np.arange(2)))
            self._add_tips("", tips[rows], true.boxes)
            self._add_tips("centre_", frame["size"][None] / 2, true.boxes)
            if true.identities is not None:
                own = np.array(
                    [known.setdefault(each, len(known)) for each in true.identities], int
                )
                found = boxes[rows].astype(float)
                overlaps = np.reshape(
                    iou(true.boxes, found, [0] * len(found)), (len(own), len(found))
                )
                frames.append(_Frame(own, columns["instrument"][rows] - 1, overlaps))
        if frames:
            self._add_identities(frames, (len(known), tracks.instruments.max(initial=0)))

    def percents(self) -> tuple[Scores, dict[str, Scores]]:
        """The scores, and those of a tip in the middle of every frame."""
        counts = self._counts
        scores, centre = (
            {
                "tip_recall": 100 * counts[f"{each}hit"] / max(counts[f"{each}boxes"], 1),
                "tip_precision": 100 * counts[f"{each}inside"] / max(counts[f"{each}tips"], 1),
            }
            for each in ("", "centre_")
        )
        if counts["true"]:
            both = counts["true"] + counts["found"]
            matches, association = self._hota
            scores["hota"] = 100 * float(np.sqrt(association / (both - matches)).mean())
            errors = both - 2 * counts["matches"] + counts["switches"]
            scores["mota"] = 100 * (1 - errors / counts["true"])
            scores["idf1"] = 100 * 2 * counts["identified"] / both
        return dict(scores), {"centre": dict(centre)}

    def _add_tips(self, prefix: str, tips: np.ndarray, boxes: np.ndarray) -> None:
        offsets = tips[:, None] - boxes[:, :2]
        inside = ((offsets >= 0) & (offsets <= boxes[:, 2:])).all(2)
        counts = {
            "tips": len(tips),
            "inside": inside.any(1).sum(),
            "boxes": len(boxes),
            "hit": inside.any(0).sum(),
        }
        self._counts.update({prefix + key: int(count) for key, count in counts.items()})

    def _add_identities(self, frames: list[_Frame], shape: tuple[int, int]) -> None:
        true_lengths, found_lengths = np.zeros((shape[0], 1)), np.zeros(shape[1])
        close, shared = np.zeros((2, *shape))
        for true, found, overlaps in frames:
            true_lengths[true] += 1
            found_lengths[found] += 1
            close[np.ix_(true, found)] += overlaps >= _MIN_IOU
            rivals = overlaps.sum(0) + overlaps.sum(1, keepdims=True) - overlaps
            shared[np.ix_(true, found)] += overlaps / rivals.clip(1e-9)
        lengths = true_lengths + found_lengths
        alignment = shared / (lengths - shared).clip(1e-9)
        matched = np.zeros((len(_HOTA_IOUS), *shape))
        for true, found, overlaps in frames:
            rows, columns = linear_sum_assignment(-alignment[np.ix_(true, found)] * overlaps)
            matched[:, true[rows], found[columns]] += overlaps[rows, columns] >= _HOTA_IOUS[:, None]
        self._hota += [matched.sum((1, 2)), (matched**2 / (lengths - matched).clip(1)).sum((1, 2))]
        self._counts.update(
            true=int(true_lengths.sum()),
            found=int(found_lengths.sum()),
            identified=int(close[linear_sum_assignment(-close)].sum()),
            **_clear_counts(frames),
        )


def _clear_counts(frames: list[_Frame]) -> dict[str, int]:
    """CLEAR MOT's matches and identity switches. A match goes on while its boxes overlap."""
    latest: dict[int, int] = {}
    previous: dict[int, int] = {}
    matches = switches = 0
    for true, found, overlaps in (each for each in frames if each.overlaps.size):
        goes_on = np.array([previous.get(each, -1) for each in true])[:, None] == found
        gains = np.where(overlaps >= _MIN_IOU, overlaps + 1000 * goes_on, 0)
        pairs = zip(*linear_sum_assignment(-gains), strict=True)
        previous = {true[row]: found[column] for row, column in pairs if gains[row, column]}
        matches += len(previous)
        switches += sum(int(latest.get(each, now) != now) for each, now in previous.items())
        latest |= previous
    return {"matches": matches, "switches": switches}
