"""The sections of a fine-tuning report that break the test scores down by class and by video."""

from collections.abc import Sequence

import numpy as np

from medosjepa.datasets.episode import class_indices
from medosjepa.evaluation.by_class import (
    PARTS_OF_A_TRIPLET,
    Confusion,
    class_names,
    confusions,
    scores_by_class,
)
from medosjepa.evaluation.leakage import LEAK_MARK
from medosjepa.evaluation.phase_metrics import RELAXED_SECONDS, ByClass
from medosjepa.evaluation.scoring import (
    CLASS_SCORE_PREFIXES,
    MODEL,
    ScoredVideo,
    Scores,
    baselines_in,
    scores_of,
)
from medosjepa.reporting import charts
from medosjepa.reporting.page import Cell, Page

_MAX_RIBBONS = 50  # test videos that are drawn for each head
_MAX_CONFUSED_CLASSES = 40  # a larger matrix cannot be read on a page
_COLUMNS = {"precision": "precision", "recall": "recall", "f1": "F1", "jaccard": "Jaccard"}


def scores_by_video(videos: Sequence[ScoredVideo]) -> dict[str, Scores]:
    """The model's scores on each video. One that several seeds were tested on gets their mean."""
    names = dict.fromkeys(video.name for video in videos)
    return {name: scores_of(MODEL, [v for v in videos if v.name == name]) for name in names}


def marked(heading: str, videos: Sequence[ScoredVideo]) -> str:
    """The heading of scores on these videos, which says so if the model had seen any of them."""
    return f"{heading} ({LEAK_MARK})" if any(video.leak for video in videos) else heading


def add_test_scores(page: Page, tested: Sequence[ScoredVideo]) -> None:
    """Adds one model's scores beside the baselines', and then their breakdown."""
    names = ", ".join(video.name for video in tested)
    page.section("Test scores", f"On {names}, beside the baselines.")
    baselines = {name: scores_of(name, tested) for name in baselines_in(tested)}
    page.scores({marked(MODEL, tested): scores_of(MODEL, tested)} | baselines)
    add_test_videos(page, tested)


def add_test_videos(page: Page, videos: Sequence[ScoredVideo]) -> None:
    """Adds each video's and each class's scores, confusion matrices and ribbon plots."""
    by_video = {
        marked(name, [video for video in videos if video.name == name]): scores
        for name, scores in scores_by_video(videos).items()
    }
    page.scores(by_video, "By video")
    by_class = scores_by_class(videos)
    for head, confusion in confusions(videos).items():
        _add_class_scores(page, head, confusion, by_class)
        if len(confusion.classes) <= _MAX_CONFUSED_CLASSES:
            page.text(
                "The confusion matrix: the percent of each row's labelled samples that were taken "
                "for the class with the column's number."
            )
            counts = np.array(confusion.counts)
            page.matrix(confusion.classes, 100 * counts / counts.sum(1, keepdims=True).clip(1))
        _add_ribbons(page, head, [video for video in videos if head in video.predicted_classes])
    _add_average_precisions(page, by_class, videos)


def _add_class_scores(
    page: Page, head: str, confusion: Confusion, by_class: dict[str, ByClass]
) -> None:
    prefix = CLASS_SCORE_PREFIXES[head]

    def rows(keys: list[str]) -> list[list[Cell]]:
        return [
            [name, sum(counts), *(by_class[f"{prefix}_{key}"].get(name) for key in keys)]
            for name, counts in zip(confusion.classes, confusion.counts, strict=True)
        ]

    page.section(
        f"Scores by {head}",
        "In percent, for each test video that shows the class, and then averaged over those. "
        "Samples are counted once for each seed.",
    )
    headings = [head, "labelled samples", *_COLUMNS.values()]
    page.table([*headings, "AP"], rows([*_COLUMNS, "ap"]))
    if head == "step":
        caption = f"With boundaries relaxed by {RELAXED_SECONDS} s"
        page.table(headings, rows([f"{key}_relaxed" for key in _COLUMNS]), caption)


def _add_average_precisions(
    page: Page, by_class: dict[str, ByClass], videos: Sequence[ScoredVideo]
) -> None:
    """Adds a table for each AP of multi-label actions, beside the "majority" baseline's."""
    keys = [key for key in by_class if key.startswith("ap_")]
    if not keys:
        return
    page.section(
        "Average precision by class",
        "In percent, averaged over the test videos that show the class. A constant answer "
        "scores the share of frames that show it.",
    )
    constant = scores_by_class(videos, "majority")
    for key in keys:
        rows = [(name, ap, constant[key][name]) for name, ap in sorted(by_class[key].items())]
        kind = ", ".join(PARTS_OF_A_TRIPLET[letter] for letter in key.removeprefix("ap_"))
        page.table([kind, key, "constant answer"], rows, "" if key == "ap_i" else f"By {kind}")


def ribbon_plot(video: ScoredVideo, head: str, names: Sequence[str]) -> bytes:
    """A PNG of one video's labels above the model's answers, coloured in the order of `names`."""
    colours = charts.class_colours(len(names))
    rows = {
        caption: [colours[index] if index >= 0 else None for index in class_indices(keys, names)]
        for caption, keys in zip(
            ("labelled", "predicted"), video.predicted_classes[head], strict=True
        )
    }
    return charts.ribbons(video.times, 1 / video.vocabulary.sample_rate, rows)


def _add_ribbons(page: Page, head: str, videos: Sequence[ScoredVideo]) -> None:
    names = list(class_names(head, videos).values())
    first_seed: dict[str, ScoredVideo] = {}
    for video in videos:
        first_seed.setdefault(video.name, video)
    whose = "the model's" if len(first_seed) == len(videos) else "the first seed's"
    page.section(
        f"{head.capitalize()}s over time",
        f"Each test video's labels above {whose} answers. White has no label or no frame.",
    )
    page.key(dict(zip(names, charts.class_colours(len(names)), strict=True)))
    for video in list(first_seed.values())[:_MAX_RIBBONS]:
        accuracy = video.scores[MODEL].get(f"{head}_accuracy")
        page.text(video.name if accuracy is None else f"{video.name}: {accuracy:.1f}% right")
        page.image(ribbon_plot(video, head, names), video.name)
    if len(first_seed) > _MAX_RIBBONS:
        page.text(f"{len(first_seed) - _MAX_RIBBONS} more test videos are not drawn.")
