"""Scores beside their baselines."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.table import Table


def new_table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(first, overflow="fold")
    for heading in others:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def score_table(
    metrics: Mapping[str, Any],
    baselines: Mapping[str, Mapping[str, Any]],
    spread: Mapping[str, Any] | None = None,
) -> Table:
    columns = {"model": metrics, **({"+/-": spread} if spread else {}), **baselines}
    table = new_table("score", *(name.replace("_", "\n") for name in columns))
    for key in metrics:
        table.add_row(key, *(score_text(scores.get(key)) for scores in columns.values()))
    return table


def score_text(value: float | list[float] | None) -> str:
    if isinstance(value, list):
        return "\n".join(map(score_text, value))
    return "" if value is None else f"{value:.{1 if abs(value) >= 10 else 2}f}"
