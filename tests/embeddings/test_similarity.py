import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from medosjepa.embeddings.similarity import Similarity, best_moments
from medosjepa.embeddings.store import open_embeddings


def saved(embedding, save=np.savez):
    numbers = np.arange(len(embedding))
    save("a.npz", embedding=embedding, source=["a"] * len(numbers), frame=numbers, time=numbers)
    return open_embeddings(Path("a.npz"))


def test_it_is_the_cosine_of_standardised_rows_across_blocks(monkeypatch):
    monkeypatch.setattr("medosjepa.embeddings.npz_arrays.BLOCK_BYTES", 200)
    rows = np.random.default_rng(0).normal(5, [1, 2, 3, 9], (101, 4))
    standardised = (rows - rows.mean(0)) / rows.std(0)
    standardised /= np.linalg.norm(standardised, axis=1, keepdims=True)
    with saved(rows) as stored:
        found = Similarity(stored.arrays["embedding"]).to_all(rows[7])
    np.testing.assert_allclose(found, standardised @ standardised[7], atol=1e-5)


@pytest.mark.parametrize("count", [1, 50])
def test_rows_that_do_not_vary_still_match_themselves(count):
    row = np.array([0.1, 0.7, -0.3], np.float32)
    with saved(np.tile(row, (count, 1))) as stored:
        np.testing.assert_allclose(Similarity(stored.arrays["embedding"]).to_all(row), 1, atol=1e-5)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_the_rows_are_never_in_memory_together(save, monkeypatch):
    monkeypatch.setattr("medosjepa.embeddings.npz_arrays.BLOCK_BYTES", 100_000)
    rows = np.tile(np.eye(256, dtype=np.float32), (40, 1))
    opening = saved(rows, save)
    tracemalloc.start()
    with opening as stored:
        found = Similarity(stored.arrays["embedding"]).to_all(rows[3])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.flatnonzero(found > 0.99).tolist() == list(range(3, len(rows), 256))
    assert peak < rows.nbytes / 5


@pytest.mark.parametrize("gap", [0, 3, 20])
def test_moments_are_the_rows_that_beat_all_their_neighbours(gap):
    rng = np.random.default_rng(gap)
    scores, sources, times = rng.random(300), rng.integers(0, 3, 300), rng.uniform(0, 200, 300)
    scores[::7] = np.nan
    near = (sources == sources[:, None]) & (np.abs(times - times[:, None]) <= gap)
    peaks = np.flatnonzero(~(near & (scores > scores[:, None])).any(1) & np.isfinite(scores))
    expected = sorted(peaks, key=lambda row: -scores[row])
    assert best_moments(scores, sources, times, gap, 1000) == expected
    assert best_moments(scores, sources, times, gap, 2) == expected[:2]


def test_a_long_slope_or_a_frozen_picture_is_one_moment():
    times = np.arange(100.0)
    sources = np.zeros(100, int)
    assert best_moments(-np.abs(times - 40), sources, times, 5, 10) == [40]
    assert best_moments(np.ones(100), sources, times, 5, 10) == [0]
