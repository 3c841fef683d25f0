"""The heads' targets at an episode's samples, and the model's vocabulary of classes and inputs."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from medosjepa.core.constants import MOVEMENT, WAYPOINT_SECONDS
from medosjepa.core.errors import UserError
from medosjepa.core.keys import class_key
from medosjepa.core.settings.finetuning import FinetuneConfig
from medosjepa.core.settings.medos import Head, Vocabulary
from medosjepa.datasets.episode import Dataset, Episode, TimeSeries
from medosjepa.datasets.inputs import categories_of, signal_categories
from medosjepa.video.images import ImageSequence

_MAX_CLASSES = 1000  # in one label column; with more, it is unlikely to hold class names


@dataclass(frozen=True)
class Labels:
    """The targets of N samples. A missing label is "" among names and NaN among numbers."""

    # A stored fine-tuning run resumes only if these arrays, in this order, have the same bytes.
    step: np.ndarray  # (N,) class keys
    action: np.ndarray  # (N,) class keys or, if multi-label, (N, actions) of 0 and 1
    risk: np.ndarray  # (N,) from 0 to 1
    boxes: np.ndarray  # (N, max_boxes, 4): left, top, width and height as fractions of the image
    waypoints: np.ndarray  # (N, 3, 6) in mm and radians
    moves: np.ndarray  # (N, tools * MOVEMENT): a_t, the robot's movement up to the next sample

    def known(self, head: Head) -> np.ndarray:
        """An (N,) mask of the samples that have a target for this head."""
        values = getattr(self, {"heatmap": "boxes", "world": "moves"}.get(head, head))
        if values.dtype.kind == "U":
            return values != ""
        return np.isfinite(values).any(tuple(range(1, values.ndim)))

    def annotated(self) -> np.ndarray:
        """An (N,) mask of the samples with a manual label. The robot's log does not count."""
        return (
            self.known("step") | self.known("action") | self.known("risk") | self.known("heatmap")
        )

    def thinned(self, fraction: float, rng: np.random.Generator) -> "Labels":
        """A copy in which only a random fraction of the annotated samples keep their labels.

        With one seed the subsets are nested: a larger fraction keeps all that a smaller one keeps.
        """
        annotated = rng.permutation(np.flatnonzero(self.annotated()))
        dropped = annotated[int(np.ceil(fraction * len(annotated))) :]
        kept = {name: getattr(self, name).copy() for name in ("step", "action", "risk", "boxes")}
        for values in kept.values():
            values[dropped] = "" if values.dtype.kind == "U" else np.nan
        return replace(self, **kept)


def labels_at(
    episode: Episode, dataset: Dataset, clock: np.ndarray, has_next: np.ndarray
) -> Labels:
    """An episode's targets at its samples.

    Args:
        episode: One of the dataset's episodes.
        dataset: Gives the action classes and the number of tools, which all episodes have alike.
        clock: (N,) seconds, from `Signals.clock`.
        has_next: (N,) bool, whether the next sample follows without a gap. If not, a_t is NaN.
    """
    count = len(clock)

    def keys(series: TimeSeries | None) -> np.ndarray:
        names = series.at(clock, None) if series else [None] * count
        return np.array([class_key(name or "") for name in names])

    def numbers(series: TimeSeries | None, *shape: int) -> np.ndarray:
        return series.at(clock, np.nan) if series else np.full((count, *shape), np.nan)

    robot = episode.signals.robot
    waypoints = np.full((count, len(WAYPOINT_SECONDS), 6), np.nan)
    moves = np.full((count, _tool_count(dataset.episodes) * MOVEMENT), np.nan)
    if robot:
        waypoints = robot.waypoints(clock)
        moves[:-1] = robot.movement(clock[:-1], clock[1:]).reshape(count - 1, moves.shape[1])
        moves[~has_next] = np.nan
    if dataset.action_classes:
        action = numbers(episode.action, len(dataset.action_classes))
    else:
        action = keys(episode.action)
    return Labels(
        step=keys(episode.step),
        action=action,
        risk=numbers(episode.risk),
        boxes=numbers(episode.boxes, 1, 4),
        waypoints=waypoints,
        moves=moves,
    )


def sample_rate_of(dataset: Dataset, config: FinetuneConfig) -> float:
    """The rate in Hz at which fine-tuning samples. By default it is no more than the frames have.

    At a higher rate no sample would have a neighbour, so there would be no flow or world model.
    """
    if config.sample_rate:
        return config.sample_rate
    gaps = []
    for episode in dataset.episodes:
        if not isinstance(episode.source, ImageSequence):
            return dataset.sample_rate
        gaps.append(np.diff(episode.source.numbers).min(initial=2**62) / episode.source.fps)
    gap = float(min(gaps))
    return min(dataset.sample_rate, 1 / gap) if gap < 3600 else dataset.sample_rate


def make_vocabulary(
    dataset: Dataset, episodes: list[Episode], labels: list[Labels], config: FinetuneConfig
) -> Vocabulary:
    """The heads, classes and inputs of a model that trains on these episodes and their labels.

    Give it the training videos alone, so that no held-out label shapes the model.
    """
    heads = [head for head in Vocabulary().heads if any(each.known(head).any() for each in labels)]
    if "picture" in config.without:  # these two heads read the image's patch tokens directly
        heads = [head for head in heads if head not in ("heatmap", "world")]
    if not heads:
        remedy = "sample more often with --set sample_rate=N"
        if config.reading.signals:
            remedy = "leave a label out of --signals, which makes it an input"
        raise UserError(
            "The training videos have no label at any sampled frame. Check the label files, or "
            f"{remedy}."
        )
    context: dict[str, list[TimeSeries]] = {}
    signals: dict[str, list[TimeSeries]] = {}
    for episode in episodes:
        for name, series in episode.signals.columns.items():
            signals.setdefault(name, []).append(series)
        for name, series in episode.signals.context.items():
            context.setdefault(name, []).append(series)
    classes = class_names(dataset, episodes)
    return Vocabulary(
        heads=tuple(heads),
        sample_rate=sample_rate_of(dataset, config),
        steps=tuple(classes["step"]),
        actions=tuple(classes["action"]),
        action_groups={key: tuple(groups) for key, groups in dataset.action_groups.items()},
        vitals=tuple(sorted({name for episode in episodes for name in episode.signals.vitals})),
        context={name: categories_of(context[name]) for name in sorted(context)},
        signals={name: signal_categories(name, each) for name, each in signals.items()},
        switches=tuple(
            name
            for name, each in signals.items()
            if all({*s.values.tolist()} <= {0, 1} for s in each)
        ),
        tools=_tool_count(episodes),
        without=config.without,
    )


def class_names(dataset: Dataset, episodes: list[Episode]) -> dict[str, list[str]]:
    """The classes of "step" and of "action": those that the format fixes, or else the episodes'."""
    steps = (name for each in episodes if each.step for name in each.step.values)
    actions = (name for each in episodes if each.action for name in each.action.values)
    return {
        "step": dataset.step_classes or spelled_classes(steps),
        "action": dataset.action_classes or spelled_classes(actions),
    }


def spelled_classes(names: Iterable[str]) -> list[str]:
    """The classes among `names`, sorted by key, each in its most common spelling."""
    spellings: dict[str, str] = {}
    for name, _ in Counter(names).most_common():
        spellings.setdefault(class_key(name), name)
    if len(spellings) > _MAX_CLASSES:
        raise UserError(
            f"A label column has over {_MAX_CLASSES} classes. Check that it holds names."
        )
    return [spellings[key] for key in sorted(spellings)]


def _tool_count(episodes: list[Episode]) -> int:
    """How many tools the robot logs have, or 0 without any log. They must all agree."""
    names_by_count = {e.signals.robot.tools: e.name for e in episodes if e.signals.robot}
    if len(names_by_count) > 1:
        raise UserError(
            f"{names_by_count[1]} logs one tool and {names_by_count[2]} two. "
            "Give all the same columns."
        )
    return next(iter(names_by_count), 0)
