"""Nearest neighbours among stored embeddings, and their grouping into moments."""

import numpy as np

from medosjepa.embeddings.npz_arrays import DiskArray

_SAMPLED_ROWS = 50_000  # from which each dimension's mean and spread are estimated
_MIN_ROWS = 10  # with fewer, nothing is standardised
_MIN_RELATIVE_SPREAD = 0.01  # so that a dimension which hardly varies does not magnify rounding


class Similarity:
    """The cosine between embeddings, each dimension standardised over the archive.

    Frames of surgery share most of their embedding, so their plain cosines are all near 1, and a
    few large dimensions decide the order.

    Args:
        embeddings: (rows, width).
    """

    def __init__(self, embeddings: DiskArray) -> None:
        rows, width = embeddings.shape
        self._embeddings = embeddings
        count = 0
        sums = np.zeros((2, width))  # of the values, and of their squares
        for block in embeddings.blocks(step=max(rows // _SAMPLED_ROWS, 1)):
            finite = block[np.isfinite(block).all(1)].astype(np.float64)
            count += len(finite)
            sums += finite.sum(0), np.square(finite).sum(0)
        mean, mean_square = sums / max(count, 1)
        spread = np.sqrt((mean_square - mean**2).clip(0))
        # People often scale their rows to length 1, and a query must then be scaled alike.
        self._has_unit_rows = abs(mean_square.sum() - 1) < 0.01
        if count < _MIN_ROWS or spread.mean() < 1e-5 * np.abs(mean).mean() or not spread.any():
            mean = np.zeros(width)
            spread = np.ones(width)
        self._mean = mean.astype(np.float32)
        self._scale = (1 / spread.clip(_MIN_RELATIVE_SPREAD * spread.mean())).astype(np.float32)

    def to_row(self, query: np.ndarray, index: int) -> float:
        """The similarity of a (width,) embedding to one stored row, from -1 to 1."""
        return float(self._cosines(self._embeddings.row(index)[None], self._direction(query))[0])

    def to_all(self, query: np.ndarray) -> np.ndarray:
        """(rows,) similarities of a (width,) embedding. A row that is not finite gets NaN."""
        direction = self._direction(query)
        return np.concatenate([self._cosines(b, direction) for b in self._embeddings.blocks()])

    def _direction(self, query: np.ndarray) -> np.ndarray:
        query = query.astype(np.float32)
        if self._has_unit_rows:
            query /= max(np.linalg.norm(query), 1e-12)
        standardised = (query - self._mean) * self._scale
        return standardised / max(np.linalg.norm(standardised), 1e-12)

    def _cosines(self, rows: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """(n,) from (n, width) rows, which are overwritten."""
        rows = rows.astype(np.float32, copy=False)
        rows -= self._mean
        rows *= self._scale
        with np.errstate(invalid="ignore"):
            lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows)).clip(1e-12)
            return (rows @ direction / lengths).clip(-1, 1)


def best_moments(
    similarities: np.ndarray, sources: np.ndarray, times: np.ndarray, gap: float, count: int
) -> list[int]:
    """The rows that beat all others of their source within `gap` seconds, best first.

    This is non-maximum suppression in time, in which a suppressed row still suppresses worse ones.
    So the slopes around a peak give no further moments, however long they are.

    Args:
        similarities: (rows,). A row with NaN is left out.
        sources: (rows,), a number for each row's source.
        times: (rows,), seconds. The rows may be in any order.
        count: The most moments to give.
    """
    by_time = np.lexsort((times, sources))
    sources = sources[by_time]
    times = times[by_time]
    best_first = np.argsort(-similarities[by_time], kind="stable")  # NaN comes last
    ranks = np.empty(len(times), np.int32)
    ranks[best_first] = np.arange(len(times), dtype=np.int32)
    is_beaten = np.zeros(len(times), bool)
    moments: list[int] = []
    for row in best_first[: np.isfinite(similarities).sum()]:
        if is_beaten[row]:
            continue
        first, end = (np.searchsorted(sources, sources[row], side) for side in ("left", "right"))
        own = times[first:end]
        near = slice(
            first + np.searchsorted(own, times[row] - gap, "left"),
            first + np.searchsorted(own, times[row] + gap, "right"),
        )
        is_beaten[near] = True
        if ranks[near].min() == ranks[row]:
            moments.append(int(by_time[row]))
            if len(moments) == count:
                break
    return moments
