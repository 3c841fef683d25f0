"""A video's predictions, as arrays and as a CSV file. docs/files.md lists the columns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from medosjepa.core.settings.medos import Vocabulary
from medosjepa.core.storage.csv_files import csv_file
from medosjepa.core.storage.outputs import csv_guard
from medosjepa.datasets.forecasts import END

# The `Answers` of medos/answers.py, with each sample's "frame" number and "time" in seconds.
Predictions = dict[str, np.ndarray]
_AXES = ("x", "y", "z", "rx", "ry", "rz")
_OUR_HEADER = (
    r"frame,time(,risk|.*(step:|until:|action:|heatmap_x|salience_x|waypoint1_x|surprise).*)"
)
PREDICTIONS_CSV = csv_guard(_OUR_HEADER, "predictions")


def concatenate_predictions(parts: Iterable[Predictions]) -> Predictions:
    """The predictions of successive chunks, joined along their rows."""
    listed = list(parts)
    return {name: np.concatenate([part[name] for part in listed]) for name in listed[0]}


def active_actions(probs: np.ndarray, vocabulary: Vocabulary) -> list[str]:
    """The names of one sample's predicted actions.

    Args:
        probs: (actions,), probabilities.

    Returns:
        The likeliest action. If the actions are multi-label, all that reach 0.5, likeliest first,
        or ["none"].
    """
    if not vocabulary.action_groups:
        return [vocabulary.actions[probs.argmax()]]
    return [vocabulary.actions[i] for i in np.argsort(-probs) if probs[i] >= 0.5] or ["none"]


@contextmanager
def predictions_csv(
    path: Path, vocabulary: Vocabulary
) -> Iterator[Callable[[Predictions, Mapping[str, Sequence]], None]]:
    """A CSV writer for predictions. The file appears only when the block ends without an error.

    Yields:
        A function that appends rows, given predictions and any extra columns by name.
    """
    with csv_file(path) as add_rows:
        yield lambda predictions, extra_columns: add_rows(
            {**_columns(predictions, vocabulary), **extra_columns}
        )


def _columns(predictions: Predictions, vocabulary: Vocabulary) -> dict[str, Iterable]:
    """The CSV file's columns by their headers, in the file's order."""
    columns: dict[str, Iterable] = {
        "frame": predictions["frame"],
        "time": predictions["time"].round(3).tolist(),
    }
    if "step" in predictions:
        columns["step"] = [vocabulary.steps[index] for index in predictions["step"].argmax(1)]
    if "action" in predictions:
        columns["action"] = [
            " | ".join(active_actions(probs, vocabulary)) for probs in predictions["action"]
        ]
    if "risk" in predictions:
        columns["risk"] = predictions["risk"]
    if "peak" in predictions:
        names = (
            ("heatmap_x", "heatmap_y") if "heatmap" in predictions else ("salience_x", "salience_y")
        )
        columns.update(zip(names, predictions["peak"].T, strict=True))
    if "next_step" in predictions:
        steps = (*vocabulary.steps, END)
        columns["next_step"] = [steps[index] for index in predictions["next_step"].argmax(1)]
    if "step_change" in predictions:
        columns["step_change_minutes"] = predictions["step_change"]
    if "remaining" in predictions:
        columns["remaining_minutes"] = predictions["remaining"]
    if "remaining_low" in predictions:
        columns |= {
            f"remaining_minutes_{end}": predictions[f"remaining_{end}"] for end in ("low", "high")
        }
    if "surprise" in predictions:
        columns["surprise"] = predictions["surprise"]
    if "waypoints" in predictions:
        waypoints = predictions["waypoints"]
        for horizon, axis in np.ndindex(waypoints.shape[1:]):
            columns[f"waypoint{horizon + 1}_{_AXES[axis]}"] = waypoints[:, horizon, axis]
    for head, classes in (("step", vocabulary.steps), ("action", vocabulary.actions)):
        if head in predictions:
            for name, probs in zip(classes, predictions[head].T, strict=True):
                columns[f"{head}:{name}"] = probs
    for kind in ("until", "until_low", "until_high") if "until" in predictions else ():
        for name, minutes in zip(vocabulary.anticipated, predictions[kind].T, strict=True):
            columns[f"{kind}:{name}"] = minutes
    return columns
