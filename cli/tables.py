"""Terminal tables of scores and their baselines."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.table import Table

from medosjepa.core.scores import format_score


def new_table(first: str, *others: str) -> Table:
    """An empty table with these headings. All columns but the first are aligned right."""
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
    """A row for each metric, with the model's score, its spread if any, and each baseline's."""
    columns = {"model": metrics, **({"+/-": spread} if spread else {}), **baselines}
    table = new_table("score", *(name.replace("_", "\n") for name in columns))
    for key in metrics:
        table.add_row(key, *(score_text(scores.get(key), key) for scores in columns.values()))
    return table


def without_class_scores(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """The scores but for those that `mask_class_table` shows."""
    return {key: value for key, value in metrics.items() if not key.startswith(("iou_", "dice_"))}


def mask_class_table(metrics: Mapping[str, Any]) -> Table:
    """A row for each class of masks, with its IoU and its Dice."""
    table = new_table("class", "iou", "dice")
    for name in (key.removeprefix("iou_") for key in metrics if key.startswith("iou_")):
        table.add_row(name, score_text(metrics[f"iou_{name}"]), score_text(metrics[f"dice_{name}"]))
    return table


def score_text(value: float | list[float] | None, key: str = "") -> str:
    """A cell, rounded as the score `key` or else as percent. A list takes a line for each value."""
    if value is None:
        return ""
    if isinstance(value, list):
        return "\n".join(format_score(key, each) for each in value)
    return format_score(key, value)
