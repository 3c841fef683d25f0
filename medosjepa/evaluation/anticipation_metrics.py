"""Scores of what is seen coming: the starts of steps and instruments, and adverse events.

A video may have few of those or none, so each score pools its counts over the videos.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from scipy.special import expit, logit

from medosjepa.core.constants import RISK_SECONDS
from medosjepa.core.indices import run_bounds
from medosjepa.core.scores import HORIZONS
from medosjepa.evaluation.pooled import Pooled

_RISK_RESOLUTION = 50  # levels in one unit of the log-odds
_RECALL = 0.5  # of the events, at which false alarms are counted


def wait_counts(predicted: np.ndarray, truth: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    """From (N, E) minutes until each of `names` begins. The truth is NaN where it is unknown."""
    counts: dict[str, float] = {}
    for horizon in HORIZONS:
        errors = abs(predicted.clip(max=horizon) - truth.clip(max=horizon))
        parts = {
            "in": (truth > 0) & (truth < horizon),
            "out": truth >= horizon,
            "early": (truth > 0) & (truth < 0.1 * horizon),
        }
        for part, inside in parts.items():
            sums = zip(names, inside.sum(0), np.where(inside, errors, 0).sum(0), strict=True)
            for name, samples, total in sums:
                counts[f"{horizon} {part} samples {name}"] = int(samples)
                counts[f"{horizon} {part} error {name}"] = round(float(total), 4)
    return {key: count for key, count in counts.items() if count > 0}


def wait_scores(prefix: str, counts: Mapping[str, float]) -> dict[str, Pooled]:
    """The scores of Rivoir et al. (MICCAI 2020), in minutes, at each horizon.

    Each is a mean over the classes that are ever waited for, which leaves the first step out.
    """

    def error(horizon: int, parts: tuple[str, ...], counts: Counter[str]) -> float:
        start = f"{horizon} {parts[0]} samples "
        names = [key.removeprefix(start) for key in counts if key.startswith(start)]
        means = [
            np.mean(
                [
                    counts[f"{horizon} {part} error {name}"] / samples
                    for part in parts
                    if (samples := counts[f"{horizon} {part} samples {name}"])
                ]
            )
            for name in names
        ]
        return float(np.mean(means)) if means else np.nan

    kinds = {"wmae": ("in", "out"), "inmae": ("in",), "emae": ("early",)}
    return {
        f"{prefix}_{kind}_{horizon}": Pooled.of(partial(error, horizon, parts), Counter(counts))
        for kind, parts in kinds.items()
        for horizon in HORIZONS
    }


def risk_counts(risks: np.ndarray, truth: np.ndarray, times: np.ndarray | None) -> Counter[str]:
    """From (N,) probabilities, their labels, which are positive from 0.5, and their seconds.

    An event is a run of positive labels. A false alarm is a minute in which the risk reaches the
    threshold while no event is coming.
    """
    levels = (
        _RISK_RESOLUTION * logit(np.nan_to_num(risks).astype(float).clip(1e-6, 1 - 1e-6))
    ).round()
    is_positive = truth >= 0.5
    kinds = {"positive": levels[is_positive], "negative": levels[~is_positive]}
    if times is not None:
        starts, _ = run_bounds(is_positive)
        kinds["event"] = np.maximum.reduceat(levels, starts)[is_positive[starts]]
        starts, _ = run_bounds(times // RISK_SECONDS)
        kinds["minute"] = np.maximum.reduceat(np.where(is_positive, -1e4, levels), starts)
    return Counter(f"{kind} {level:.0f}" for kind, each in kinds.items() for level in each.tolist())


def risk_scores(counts: Mapping[str, float]) -> dict[str, Pooled]:
    from sklearn.metrics import (  # here, as it is slow to import
        average_precision_score,
        roc_auc_score,
    )

    formulas: dict[str, Callable[[Counter[str]], float]] = {
        "risk_auroc": partial(_ranking, roc_auc_score),
        "risk_ap": partial(_ranking, average_precision_score),
        "risk_ece": _risk_calibration,
        "risk_false_alarms": _false_alarms,
    }
    return {key: Pooled.of(formula, Counter(counts)) for key, formula in formulas.items()}


# By the score whose counts are saved with a run: what gives all of its family from those.
POOLED: dict[str, Callable[[Mapping[str, float]], dict[str, Pooled]]] = {
    "anticipation_wmae_5": partial(wait_scores, "anticipation"),
    "instrument_anticipation_wmae_5": partial(wait_scores, "instrument_anticipation"),
    "risk_false_alarms": risk_scores,
}


def _by_level(counts: Counter[str], *kinds: str) -> np.ndarray:
    """Rows of the levels, from the highest, and then of each kind's counts at those."""
    table: dict[float, list[float]] = defaultdict(lambda: [0.0] * len(kinds))
    for key, count in counts.items():
        kind, level = key.split()
        if kind in kinds:
            table[float(level)][kinds.index(kind)] += count
    rows = [[level, *table[level]] for level in sorted(table, reverse=True)]
    return np.reshape(rows, (-1, len(kinds) + 1)).T


def _ranking(score: Callable[..., float], counts: Counter[str]) -> float:
    levels, *weights = _by_level(counts, "negative", "positive")
    if not all(each.any() for each in weights):
        return np.nan
    truth = np.repeat([0, 1], len(levels))
    return float(score(truth, np.tile(levels, 2), sample_weight=np.concatenate(weights)))


def _risk_calibration(counts: Counter[str]) -> float:
    """The expected calibration error, over ten bins of equal count, as nearly all risks are low."""
    levels, negative, positive = _by_level(counts, "negative", "positive")
    samples = negative + positive
    bins = (10 * (samples.cumsum() - samples) / samples.sum()).astype(int)
    gaps = np.bincount(bins, positive - samples * expit(levels / _RISK_RESOLUTION))
    return float(abs(gaps).sum() / samples.sum())


def _false_alarms(counts: Counter[str]) -> float:
    _, events, minutes = _by_level(counts, "event", "minute")
    if not events.any():
        return np.nan
    threshold = np.argmax(events.cumsum() >= _RECALL * events.sum())
    return float(minutes[: threshold + 1].sum() / minutes.sum() * 3600 / RISK_SECONDS)
